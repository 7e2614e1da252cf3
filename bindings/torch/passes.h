// Runs an operator's passes on either backend. A `Backend` is made from the inputs' device, lives
// for one call, and has the core's `context` and a `workspace` for it.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "tensor.h"

namespace warpgather::binding {

using Shape = std::span<const int64_t>;

// `allocate` runs after the core has checked the inputs, so bad ones cost no memory.
template <class Backend, class Allocate>
Allocator<std::invoke_result_t<Allocate, Shape>> allocator(const char* op, Backend& backend,
                                                           const Allocate& allocate) {
  return {.results = std::cref(allocate),
          .workspace = [op, &backend](size_t bytes) { return backend.workspace(op, bytes); }};
}

template <class Results>
Results take_results(std::optional<Results>& results) {
  if (!results)
    throw std::logic_error("warpgather: a pass returned without asking for its results");
  return std::move(*results);
}

// These find an operator's functions by the namespace of its `Inputs`.
template <class Backend, class Inputs, class Allocate>
void run_forward(const char* op, const Inputs& inputs, Device device, const Allocate& allocate) {
  Backend backend(device);
  forward(inputs, allocator(op, backend, allocate), backend.context);
}

// For one output, which takes the table's dtype.
template <class Backend, class Inputs>
Tensor run_forward(const char* op, const Inputs& inputs, const TensorView& table) {
  std::optional<Tensor> output;
  run_forward<Backend>(op, inputs, table.device, [&](Shape shape) {
    return output.emplace(allocate(op, shape, table.dtype, table.device)).mutable_data_ptr();
  });
  return take_results(output);
}

// `allocate` fills in the gradients, and returns their tensors.
template <class Backend, class Gradients, class Inputs, class Allocate>
auto run_backward(const char* op, const Inputs& inputs, Device device, const Tensor& grad_output,
                  bool repeatable, const Allocate& allocate) {
  Backend backend(device, repeatable);
  const Tensor dense_grad_output = dense(op, grad_output);
  std::optional<std::invoke_result_t<Allocate, Gradients&>> results;
  const auto allocate_gradients = [&](Shape /*shape*/) {
    Gradients gradients;
    results = allocate(gradients);
    return gradients;
  };
  backward(inputs, view_of(op, "grad_output", dense_grad_output),
           allocator(op, backend, allocate_gradients), backend.context);
  return take_results(results);
}

// Sets `data` if the result is wanted. One that is not comes back with no elements.
inline Tensor allocate_like(const char* op, const TensorView& input, bool wanted, void*& data) {
  constexpr std::array<int64_t, 1> kNothing{0};
  Tensor result = allocate(op, wanted ? input.sizes : kNothing, input.dtype, input.device);
  data = wanted ? result.mutable_data_ptr() : nullptr;
  return result;
}

}  // namespace warpgather::binding
