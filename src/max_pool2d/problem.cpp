#include "max_pool2d/problem.h"

#include <algorithm>
#include <bit>
#include <sstream>
#include <string>

namespace warpgather::max_pool2d {
namespace {

// Sums of two such lengths fit in 32 bits.
constexpr int64_t kMostLength = (int64_t{1} << 30) - 1;
constexpr int64_t kShortestRow = 32;  // The CPU kernels pad rows.
constexpr int kMostPositionBits = 31;
constexpr int kThreadsAtOnce = 32;

std::string text(const Pair& pair) {
  std::ostringstream stream;
  stream << '(' << pair[0] << ", " << pair[1] << ')';
  return stream.str();
}

int tap_bits(int64_t kernel) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(kernel) - 1));
}

int position_bits(const Window& window) {
  return tap_bits(window.kernel_size[0]) + tap_bits(window.kernel_size[1]);
}

void check_window(const Checker& check, const Window& window) {
  const auto check_pair = [&](const char* name, const Pair& pair, int64_t least) {
    if (std::min(pair[0], pair[1]) < least) {
      check.fail(name, " must be at least ", least, ", but got ", text(pair));
    }
    if (std::max(pair[0], pair[1]) > kMostLength) {
      check.fail(name, " must be at most ", kMostLength, ", but got ", text(pair));
    }
  };
  check_pair("kernel_size", window.kernel_size, 1);
  check_pair("stride", window.stride, 1);
  check_pair("padding", window.padding, 0);
  check_pair("dilation", window.dilation, 1);
  if (window.padding[0] > window.kernel_size[0] / 2 ||
      window.padding[1] > window.kernel_size[1] / 2) {
    check.fail("padding must be at most half of kernel_size ", text(window.kernel_size),
               ", but got ", text(window.padding));
  }
  if (position_bits(window) > kMostPositionBits) {
    check.fail("kernel_size, rounded up to powers of two, must have at most 2^", kMostPositionBits,
               " elements, but got ", text(window.kernel_size));
  }
}

Side side_of(const Checker& check, const Window& window, const Pair& size, int axis) {
  const int64_t stride = window.stride[axis];
  const int64_t padding = window.padding[axis];
  const int64_t extent = (window.kernel_size[axis] - 1) * window.dilation[axis] + 1;
  if (size[axis] < 1 || size[axis] > kMostLength - 2 * padding - stride) {
    check.fail("the input's height and width must be at least 1, and with padding and stride at ",
               "most ", kMostLength, ", but got ", text(size), ", padding ", text(window.padding),
               " and stride ", text(window.stride));
  }
  const int64_t room = size[axis] + 2 * padding - extent + (window.ceil_mode ? stride - 1 : 0);
  if (room < 0) {
    check.fail("the input must hold a window of kernel_size ", text(window.kernel_size),
               " and dilation ", text(window.dilation), ", but its height and width are ",
               text(size), " with padding ", text(window.padding));
  }
  const int64_t last = room / stride;
  const bool starts_outside = window.ceil_mode && last * stride >= size[axis] + padding;
  return {.inputs = static_cast<int32_t>(size[axis]),
          .outputs = static_cast<int32_t>(starts_outside ? last : last + 1),
          .kernel = static_cast<int32_t>(window.kernel_size[axis]),
          .stride = static_cast<int32_t>(stride),
          .padding = static_cast<int32_t>(padding),
          .dilation = static_cast<int32_t>(window.dilation[axis])};
}

void check_tensor(const Checker& check, const TensorView& view) {
  using enum DType;
  check.shape({check.table_name(), view}, {{"batch"}, {"channels"}, {"height"}, {"width"}});
  check.dtype({check.table_name(), view}, {float16, bfloat16, float32, float64});
}

void check_dense(const Checker& check, const TensorView& view, Layout layout) {
  if (layout == Layout::channels_first) return check.dense({check.table_name(), view});
  const auto channels_last = [](std::span<const int64_t> axes) {
    return Shape{axes[0], axes[2], axes[3], axes[1]};
  };
  const Shape sizes = channels_last(view.sizes);
  const Shape strides = channels_last(view.strides);
  const std::string name = std::string(check.table_name()) + ", with its channels last,";
  check.dense({name.c_str(), {view.data, view.dtype, view.device, sizes, strides}});
}

// `view` is the input or the output's gradient, and has been checked.
Problem problem_of(const Checker& check, const TensorView& view, const Pair& input_size,
                   const Window& window, Layout layout) {
  check_window(check, window);
  const bool has_planes = layout == Layout::channels_first || view.sizes[1] == 0;
  const Problem problem{.dtype = view.dtype,
                        .device = view.device,
                        .images = view.sizes[0] * (has_planes ? view.sizes[1] : 1),
                        .channels = static_cast<int32_t>(has_planes ? 1 : view.sizes[1]),
                        .y = side_of(check, window, input_size, 0),
                        .x = side_of(check, window, input_size, 1),
                        .column_bits = tap_bits(window.kernel_size[1]),
                        .has_wide_positions = position_bytes(window) > 1};
  check.elements("the input", {view.sizes[0], view.sizes[1], input_size[0], input_size[1]});
  check.elements("the output",
                 {view.sizes[0], view.sizes[1], problem.y.outputs, problem.x.outputs});
  const int64_t rows = std::min(problem.y.extent(), problem.y.inputs);
  const int64_t row = int64_t{std::max(problem.x.inputs, problem.x.outputs)} * problem.channels;
  if (std::max(row, kShortestRow) > kMostLength / rows) {
    check.fail("the rows under one window must have at most ", kMostLength,
               " elements, each row counted as at least ", kShortestRow, ", but are ", rows, " of ",
               row);
  }
  return problem;
}

Problem unchecked_for_strides(const Inputs& inputs) {
  const auto& [threads, tile_bytes] = inputs.launch;
  if (threads < 0 || threads > kMostThreads || threads % kThreadsAtOnce != 0) {
    kForwardCheck.fail("threads must be a multiple of ", kThreadsAtOnce, " up to ", kMostThreads,
                       ", but got ", threads);
  }
  if (tile_bytes < 0 || tile_bytes > kMostTileBytes) {
    kForwardCheck.fail("tile_bytes must be from 0 to ", kMostTileBytes, ", but got ", tile_bytes);
  }
  const TensorView& input = inputs.input;
  check_tensor(kForwardCheck, input);
  return problem_of(kForwardCheck, input, {input.sizes[2], input.sizes[3]}, inputs.window,
                    inputs.layout);
}

Problem unchecked_for_strides(const BackwardInputs& inputs) {
  const TensorView& grad_output = inputs.grad_output;
  check_tensor(kBackwardCheck, grad_output);
  const Problem problem =
      problem_of(kBackwardCheck, grad_output, inputs.input_size, inputs.window, inputs.layout);
  kBackwardCheck.shape(
      {"grad_output", grad_output},
      {{"batch"}, {"channels"}, {"height", problem.y.outputs}, {"width", problem.x.outputs}});
  return problem;
}

}  // namespace

int64_t position_bytes(const Window& window) {
  return position_bits(window) <= 8 ? 1 : 4;
}

Shape output_shape(const Inputs& inputs) {
  const Problem problem = unchecked_for_strides(inputs);
  return with_sides(inputs.input, problem.y.outputs, problem.x.outputs);
}

Shape input_shape(const BackwardInputs& inputs) {
  const Problem problem = unchecked_for_strides(inputs);
  return with_sides(inputs.grad_output, problem.y.inputs, problem.x.inputs);
}

Problem forward_problem(const Inputs& inputs) {
  const Problem problem = unchecked_for_strides(inputs);
  check_dense(kForwardCheck, inputs.input, inputs.layout);
  return problem;
}

Problem backward_problem(const BackwardInputs& inputs) {
  const Problem problem = unchecked_for_strides(inputs);
  check_dense(kBackwardCheck, inputs.grad_output, inputs.layout);
  if (inputs.positions == nullptr && problem.images > 0) {
    kBackwardCheck.fail("positions must point to what the forward pass kept, but is null");
  }
  return problem;
}

}  // namespace warpgather::max_pool2d
