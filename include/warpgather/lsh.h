// The primitives of LSH attention. docs/reference/lsh_attention.md has the formulas and the limits.
//
// Every function checks its arguments and throws std::invalid_argument before it writes anything.
// A failed CUDA launch throws std::runtime_error. Inputs may have any strides, unless they are said
// to be dense. Results are dense, row-major, written in full, and must not overlap an input. They
// have the same bits on every run.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::lsh {

struct Hashing {
  int64_t num_hashes = 0;
  int64_t code_bits = 0;
  /// Dense int32 [batch, 3, parts, width]: positive counts as +1, and the rest as -1. A part gives
  /// `width / code_bits` hashes, and there are just enough parts.
  TensorView signs;
};

/// int32 [batch, tokens], in which 0 marks a token as absent. Without a mask all are present.
struct Masks {
  std::optional<TensorView> query;
  std::optional<TensorView> key;
};

struct HashInputs {
  /// [batch, queries, width] and [batch, keys, width]. The width is a power of two.
  TensorView query;
  TensorView key;
  Masks masks;
  Hashing hashing;
};

/// [batch, queries, num_hashes] and [batch, keys, num_hashes].
struct Codes {
  int32_t* query = nullptr;
  int32_t* key = nullptr;
};

/// Of the queries' codes, and of the keys'.
std::array<std::array<int64_t, 3>, 2> output_shapes(const HashInputs& inputs);

size_t forward_workspace_bytes(const HashInputs& inputs, const CpuContext& context);
size_t forward_workspace_bytes(const HashInputs& inputs, const CudaContext& context);

void forward(const HashInputs& inputs, const Codes& codes, Workspace workspace,
             const CpuContext& context);
void forward(const HashInputs& inputs, const Codes& codes, Workspace workspace,
             const CudaContext& context);
void forward(const HashInputs& inputs, const Allocator<Codes>& allocator,
             const CpuContext& context);
void forward(const HashInputs& inputs, const Allocator<Codes>& allocator,
             const CudaContext& context);

struct CumulationInputs {
  /// int32 [batch, queries, hashes] and [batch, keys, hashes].
  TensorView query_codes;
  TensorView key_codes;
  /// [batch, keys, channels].
  TensorView value;
  /// [batch, queries, weights] and [batch, keys, weights]; both absent for the plain sum.
  std::optional<TensorView> query_weight;
  std::optional<TensorView> key_weight;
  Masks masks;
  /// A code that is negative, or not below this, collides with nothing.
  int64_t capacity = int64_t{1} << 31;
};

/// [batch, queries, channels]. The output has the value's dtype.
std::array<int64_t, 3> output_shape(const CumulationInputs& inputs);

size_t forward_workspace_bytes(const CumulationInputs& inputs, const CpuContext& context);
size_t forward_workspace_bytes(const CumulationInputs& inputs, const CudaContext& context);

void forward(const CumulationInputs& inputs, void* output, Workspace workspace,
             const CpuContext& context);
void forward(const CumulationInputs& inputs, void* output, Workspace workspace,
             const CudaContext& context);
void forward(const CumulationInputs& inputs, const Allocator<void*>& allocator,
             const CpuContext& context);
void forward(const CumulationInputs& inputs, const Allocator<void*>& allocator,
             const CudaContext& context);

}  // namespace warpgather::lsh
