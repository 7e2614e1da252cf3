// 2-D max pooling. docs/reference/max_pool2d.md has the formula, the rules for ties and NaN, and
// the limits.
//
// Bad arguments throw std::invalid_argument, and CUDA failures std::runtime_error. Results need no
// clearing, must not overlap the inputs, and have the same bits on every run.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::max_pool2d {

/// (height, width).
using Pair = std::array<int64_t, 2>;
/// [batch, channels, height, width], whatever the order in memory.
using Shape = std::array<int64_t, 4>;

struct Window {
  Pair kernel_size{};
  Pair stride{};
  Pair padding{0, 0};
  Pair dilation{1, 1};
  bool ceil_mode = false;
};

/// All tensors of a call are dense in one layout.
enum class Layout : uint8_t { channels_first, channels_last };

/// Affects only the speed of CUDA kernels. 0 leaves the choice to the library.
struct Launch {
  /// In a block: a multiple of 32, up to 512.
  int64_t threads = 0;
  /// The shared memory that a block aims to fill, in the channels-first layout. Up to 65536.
  int64_t tile_bytes = 0;
};

struct Inputs {
  TensorView input;
  Window window;
  Layout layout = Layout::channels_first;
  Launch launch{};
};

/// Each has the shape that `output_shape` gives.
struct Outputs {
  /// In the input's dtype.
  void* output = nullptr;
  /// Each maximum's place in its window, for `backward`: an integer of `position_bytes`, whose
  /// encoding is private. They are not kept if this is null.
  void* positions = nullptr;
  /// Each maximum's `y * width + x`. Not computed if null. They need `positions` too.
  int64_t* indices = nullptr;
};

struct BackwardInputs {
  TensorView grad_output;
  /// What `forward` kept, with the same window and layout.
  const void* positions = nullptr;
  Pair input_size{};
  Window window;
  Layout layout = Layout::channels_first;
};

/// Neither looks at strides, so they may be called before a tensor is made dense.
Shape output_shape(const Inputs& inputs);
Shape input_shape(const BackwardInputs& inputs);

/// 1, or 4 for a large window.
int64_t position_bytes(const Window& window);

size_t forward_workspace_bytes(const Inputs& inputs, const CpuContext& context);
size_t forward_workspace_bytes(const Inputs& inputs, const CudaContext& context);

void forward(const Inputs& inputs, const Outputs& outputs, Workspace workspace,
             const CpuContext& context);
void forward(const Inputs& inputs, const Outputs& outputs, Workspace workspace,
             const CudaContext& context);
void forward(const Inputs& inputs, const Allocator<Outputs>& allocator, const CpuContext& context);
void forward(const Inputs& inputs, const Allocator<Outputs>& allocator, const CudaContext& context);

size_t backward_workspace_bytes(const BackwardInputs& inputs, const CpuContext& context);
size_t backward_workspace_bytes(const BackwardInputs& inputs, const CudaContext& context);

/// `grad_input` has the dtype of `grad_output`, and the shape that `input_shape` gives.
void backward(const BackwardInputs& inputs, void* grad_input, Workspace workspace,
              const CpuContext& context);
void backward(const BackwardInputs& inputs, void* grad_input, Workspace workspace,
              const CudaContext& context);
void backward(const BackwardInputs& inputs, const Allocator<void*>& allocator,
              const CpuContext& context);
void backward(const BackwardInputs& inputs, const Allocator<void*>& allocator,
              const CudaContext& context);

}  // namespace warpgather::max_pool2d
