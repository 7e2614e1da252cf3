// Enters kernels in PyTorch's dispatcher.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include <torch/csrc/stable/library.h>

namespace warpgather::binding {

// Some versions of PyTorch turn std::invalid_argument into ValueError and some into RuntimeError.
// This makes it RuntimeError everywhere, as from PyTorch's own operators.
template <auto kKernel>
void with_runtime_errors(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    TORCH_BOX(kKernel)(stack, arguments, results);
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(error.what());
  }
}

// A forward pass has two names. `op` is what traced and exported programs store, and Python gives
// it a derivative. This one is the same kernel without that Python layer, for eager calls.
inline std::string bare_name(const char* op) {
  return std::string("_") + op + "_forward";
}

// `signature` is a schema without its name.
template <class Library>
void define_forward(Library& library, const char* op, const std::string& signature) {
  library.def((op + signature).c_str());
  library.def((bare_name(op) + signature).c_str());
}

template <auto kKernel, class Library>
void implement_forward(Library& library, const char* op) {
  library.impl(op, with_runtime_errors<kKernel>);
  library.impl(bare_name(op).c_str(), with_runtime_errors<kKernel>);
}

}  // namespace warpgather::binding
