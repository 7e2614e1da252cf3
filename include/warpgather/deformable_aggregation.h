// Deformable aggregation. docs/reference/deformable_aggregation.md has the formula and the limits.
//
// Every function checks its arguments and throws std::invalid_argument before it writes anything.
// A failed CUDA launch throws std::runtime_error. Results are dense, row-major, written in full,
// and must not overlap an input. They have the same bits on every run.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::deformable_aggregation {

/// All are dense, and all but the weights are row-major.
struct Inputs {
  /// [batch, pixels, channels].
  TensorView features;
  /// [cameras, scales, 2] as (height, width); on the host or with the features.
  TensorView spatial_shapes;
  /// [cameras, scales], likewise; absent if the maps are packed.
  std::optional<TensorView> start_index;
  /// [batch, anchors, points, cameras, 2] as (x, y).
  TensorView locations;
  /// [batch, anchors, points, cameras, scales, groups]. Their order in memory may also be
  /// Sparse4D's, [batch, anchors, cameras, scales, points, groups].
  TensorView weights;
};

/// Each has the dtype and shape of its input. A null one is not computed.
struct Gradients {
  void* features = nullptr;
  void* locations = nullptr;
  void* weights = nullptr;
  /// The features' gradient is added to what is there, so that several calls can share it.
  bool adds_to_features = false;
};

/// Whether the weights' strides are one of the two orders.
bool can_read_weights(const TensorView& weights);

/// [batch, anchors, channels]. The output has the features' dtype.
std::array<int64_t, 3> output_shape(const Inputs& inputs);

size_t forward_workspace_bytes(const Inputs& inputs, const CpuContext& context);
size_t forward_workspace_bytes(const Inputs& inputs, const CudaContext& context);

void forward(const Inputs& inputs, void* output, Workspace workspace, const CpuContext& context);
void forward(const Inputs& inputs, void* output, Workspace workspace, const CudaContext& context);
void forward(const Inputs& inputs, const Allocator<void*>& allocator, const CpuContext& context);
void forward(const Inputs& inputs, const Allocator<void*>& allocator, const CudaContext& context);

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CpuContext& context);
size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CudaContext& context);

/// `grad_output` is dense, with the output's dtype and shape.
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CudaContext& context);

}  // namespace warpgather::deformable_aggregation
