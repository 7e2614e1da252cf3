// LSH attention. docs/reference/lsh_attention.md has the formulas and the limits.
//
// What lsh.h says of errors, strides and results holds here too, but that on CUDA the last bits of
// the query's and the key's gradients vary, unless the context asks for them to be repeatable.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "warpgather/context.h"
#include "warpgather/lsh.h"
#include "warpgather/tensor.h"

namespace warpgather::lsh_attention {

/// An axis of heads may follow the batch's: in all of query, key and value, and then in any mask.
struct Inputs {
  /// [batch, queries, channels] and [batch, keys, channels].
  TensorView query;
  TensorView key;
  /// [batch, keys, value channels].
  TensorView value;
  lsh::Masks masks;
  /// Its batch is `batch * heads`, and its width the channels' next power of two, at least 32.
  lsh::Hashing hashing;
  bool normalize = true;
  /// What `forward` kept. Only `backward` reads it, and only if `normalize` is set.
  std::optional<TensorView> sums;
};

/// Both have the shape that `output_shape` gives.
struct Outputs {
  /// In the value's dtype.
  void* output = nullptr;
  /// The output before it is normalised and rounded: float64 if the value is, or else float32.
  /// It is not kept if this is null.
  void* sums = nullptr;
};

/// Each has the dtype and shape of its input. A null one is not computed.
struct Gradients {
  void* query = nullptr;
  void* key = nullptr;
  void* value = nullptr;
};

/// The query's, with the value's channels.
std::vector<int64_t> output_shape(const Inputs& inputs);

size_t forward_workspace_bytes(const Inputs& inputs, const CpuContext& context);
size_t forward_workspace_bytes(const Inputs& inputs, const CudaContext& context);

void forward(const Inputs& inputs, const Outputs& outputs, Workspace workspace,
             const CpuContext& context);
void forward(const Inputs& inputs, const Outputs& outputs, Workspace workspace,
             const CudaContext& context);
void forward(const Inputs& inputs, const Allocator<Outputs>& allocator, const CpuContext& context);
void forward(const Inputs& inputs, const Allocator<Outputs>& allocator, const CudaContext& context);

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CpuContext& context);
size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CudaContext& context);

/// `grad_output` has the output's dtype and shape.
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CudaContext& context);

}  // namespace warpgather::lsh_attention
