// Geometric kernel attention. docs/reference/geometric_kernel_attn.md has the formula and the
// limits.
//
// Every function checks its arguments and throws std::invalid_argument before it writes anything.
// A failed CUDA launch throws std::runtime_error. Results are dense, row-major, written in full,
// and must not overlap an input.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::geometric_kernel_attn {

struct Inputs {
  /// [batch, pixels, heads, channels], with any strides.
  TensorView value;
  /// [levels, 2] as (height, width); on the host or with the value.
  TensorView spatial_shapes;
  /// [levels], likewise; absent if levels are packed.
  std::optional<TensorView> level_start_index;
  /// [batch, queries, heads, levels, points, 2] as (x, y) in pixels; dense; integers or floats.
  TensorView locations;
  /// [batch, queries, heads, levels, points]; dense.
  TensorView weights;
};

/// Each has the dtype and shape of its input. A null one is not computed.
struct Gradients {
  void* value = nullptr;
  void* weights = nullptr;
};

/// [batch, queries, heads * channels]. The output has the value's dtype.
std::array<int64_t, 3> output_shape(const Inputs& inputs);

size_t forward_workspace_bytes(const Inputs& inputs, const CpuContext& context);
size_t forward_workspace_bytes(const Inputs& inputs, const CudaContext& context);

/// Gives the same bits on every run.
void forward(const Inputs& inputs, void* output, Workspace workspace, const CpuContext& context);
void forward(const Inputs& inputs, void* output, Workspace workspace, const CudaContext& context);
void forward(const Inputs& inputs, const Allocator<void*>& allocator, const CpuContext& context);
void forward(const Inputs& inputs, const Allocator<void*>& allocator, const CudaContext& context);

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CpuContext& context);
size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CudaContext& context);

/// `grad_output` is dense, with the output's dtype and shape. Gives the same bits on every run;
/// the value's gradient on CUDA is sure to only if the context asks for that.
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CudaContext& context);

}  // namespace warpgather::geometric_kernel_attn
