// The sampling of DCNv3 and DCNv4. docs/reference/dcn.md has the formula and the limits.
//
// Every function checks its arguments and throws std::invalid_argument before it writes anything.
// A failed CUDA launch throws std::runtime_error. Results are dense, row-major, written in full,
// and must not overlap an input.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::dcn {

/// (height, width).
using Sides = std::array<int64_t, 2>;

struct Window {
  Sides kernel_size{3, 3};
  Sides stride{1, 1};
  Sides padding{0, 0};
  Sides dilation{1, 1};
  double offset_scale = 1;
  bool remove_center = false;  ///< The kernel's center is no sample.
};

struct Inputs {
  /// [batch, height, width, groups * channels]. See `can_read_input`.
  TensorView input;
  /// [batch, output height, output width, groups, points, 2] as (x, y), or with the last three
  /// axes as one. The points go column by column. See `can_read_samples`.
  TensorView offsets;
  /// [batch, output height, output width, groups, points], or with the last two axes as one.
  TensorView weights;
  Window window;
  bool softmax = false;  ///< The weights are logits, normalised over the points of a group.
};

/// Each has the dtype and shape of its input. A null one is not computed.
struct Gradients {
  void* input = nullptr;
  void* offsets = nullptr;
  void* weights = nullptr;
};

/// Whether its strides are allowed: all pixels of an image must be one stride apart.
bool can_read_input(const TensorView& input);

/// Likewise for offsets or weights: all pixels of the batch must be one stride apart, and a group's
/// numbers must be adjacent. Slices of DCNv4's packed tensor are.
bool can_read_samples(const TensorView& samples);

/// [batch, output height, output width, groups * channels]. The output has the input's dtype.
std::array<int64_t, 4> output_shape(const Inputs& inputs);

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
/// the input's gradient on CUDA is sure to only if the context asks for that.
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CpuContext& context);
void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const CudaContext& context);

}  // namespace warpgather::dcn
