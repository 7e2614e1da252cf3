// Multi-scale deformable attention. docs/reference/ms_deform_attn.md has the formula and the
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
#include <span>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::ms_deform_attn {

enum class Mode : uint8_t {
  bilinear,
  discrete,  ///< One pixel for each sample. The locations then have no gradient.
};

struct Inputs {
  TensorView value;           ///< [batch, pixels, heads, channels], with any strides.
  TensorView spatial_shapes;  ///< [levels, 2] as (height, width); on the host or with the value.
  std::optional<TensorView>
      level_start_index;  ///< [levels], likewise; absent if levels are packed.
  TensorView locations;   ///< [batch, queries, heads, levels, points, 2] as (x, y); dense.
  TensorView weights;     ///< [batch, queries, heads, levels, points]; dense.
  /// One count for each level, on the host. The samples then have one axis, of the counts' sum, in
  /// place of [levels, points].
  std::optional<std::span<const int64_t>> points_per_level = std::nullopt;
  Mode mode = Mode::bilinear;
  bool softmax = false;  ///< The weights are logits, normalised over the samples of a head.
  /// [batch, queries, levels or 1, 2 or 4]; dense; float32, or float64 beside a float64 value. The
  /// locations are then offsets from these points (x, y) or boxes (x, y, width, height), as in
  /// Deformable DETR. Only for bilinear samples, as many on each level. Offsets and weights may
  /// then also be packed: views of one dense tensor, in which each query's weights follow its
  /// offsets. Their gradients are packed likewise, and are computed together or not at all.
  std::optional<TensorView> reference_points = std::nullopt;
};

/// Each has the dtype and shape of its input. A null one is not computed.
struct Gradients {
  void* value = nullptr;
  void* locations = nullptr;
  void* weights = nullptr;
  void* reference_points = nullptr;
};

/// Whether the kernels read a value with these strides where it is, not from a copy in the
/// workspace.
bool can_read_in_place(const TensorView& value);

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

}  // namespace warpgather::ms_deform_attn
