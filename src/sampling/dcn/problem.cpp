#include "sampling/dcn/problem.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>

namespace warpgather::dcn {
namespace {

using ms_deform_attn::SampleStrides;

constexpr Checker kCheck("dcn", "input");

std::string text(const Sides& sides) {
  return '(' + std::to_string(sides[0]) + ", " + std::to_string(sides[1]) + ')';
}

// Returns the number of points.
int64_t checked_points(const Window& window) {
  const auto check_range = [](const char* name, const Sides& sides, int64_t least) {
    if (std::min(sides[0], sides[1]) < least || std::max(sides[0], sides[1]) > kMaxLevelSide) {
      kCheck.fail(name, " must be from ", least, " to ", kMaxLevelSide, ", but got ", text(sides));
    }
  };
  check_range("kernel_size", window.kernel_size, 1);
  check_range("stride", window.stride, 1);
  check_range("padding", window.padding, 0);
  check_range("dilation", window.dilation, 1);
  if (!(std::abs(window.offset_scale) <= std::numeric_limits<float>::max())) {
    kCheck.fail("offset_scale must be finite in float32, but got ", window.offset_scale);
  }
  const int64_t points =
      window.kernel_size[0] * window.kernel_size[1] - (window.remove_center ? 1 : 0);
  if (points < 1 || points > ms_deform_attn::kMaxSamples) {
    kCheck.fail("kernel_size must leave from 1 to ", ms_deform_attn::kMaxSamples, " points, but ",
                text(window.kernel_size), " leaves ", points);
  }
  return points;
}

int64_t extent(const Window& window, size_t axis) {
  return window.dilation.at(axis) * (window.kernel_size.at(axis) - 1) + 1;
}

Sides checked_output_sides(const Sides& input, const Window& window) {
  Sides output{};
  for (size_t axis = 0; axis < output.size(); ++axis) {
    const int64_t padded = input.at(axis) + 2 * window.padding.at(axis);
    if (input.at(axis) < 1 || padded > kMaxLevelSide) {
      kCheck.fail("the input's height and width must be at least 1, and with padding at most ",
                  kMaxLevelSide, ", but got ", text(input), " and padding ", text(window.padding));
    }
    if (padded < extent(window, axis)) {
      kCheck.fail("the input must hold a window of kernel_size ", text(window.kernel_size),
                  " and dilation ", text(window.dilation), ", but its height and width are ",
                  text(input), " with padding ", text(window.padding));
    }
    output.at(axis) = (padded - extent(window, axis)) / window.stride.at(axis) + 1;
  }
  if (std::max(input[0] * input[1], output[0] * output[1]) > kMaxAxisSize) {
    kCheck.fail("the input and the output must have at most ", kMaxAxisSize,
                " pixels in an image, but have ", text(input), " and ", text(output));
  }
  return output;
}

// Returns the number of groups.
int64_t checked_sample_shapes(const Inputs& inputs, const Sides& output, int64_t points) {
  const Argument offsets{"offsets", inputs.offsets};
  const Argument weights{"weights", inputs.weights};
  const Axis batch{"batch", inputs.input.sizes[0]};
  const Axis height{"output height", output[0]};
  const Axis width{"output width", output[1]};
  const auto sizes = weights.view.sizes;
  if (sizes.size() > 2 && (sizes[1] != output[0] || sizes[2] != output[1])) {
    // Either may be at fault, since a channels-first input has other sides.
    kCheck.fail("weights must have the output's height and width ", text(output), ", but has ",
                text({sizes[1], sizes[2]}),
                "; input is [batch, height, width, channels], so its sides are ",
                text({inputs.input.sizes[1], inputs.input.sizes[2]}));
  }
  const bool are_weights_flat = sizes.size() != 5;
  if (are_weights_flat) {
    kCheck.shape(weights, {batch, height, width, {"groups*points"}});
    if (weights.view.sizes[3] % points != 0) {
      kCheck.fail("weights must have a multiple of the kernel's ", points,
                  " points in its last axis, but has ", weights.view.sizes[3]);
    }
  } else {
    kCheck.shape(weights, {batch, height, width, {"groups"}, {"points", points}});
  }
  const int64_t groups = weights.view.sizes[3] / (are_weights_flat ? points : 1);
  if (groups == 0 || inputs.input.sizes[3] % groups != 0) {
    kCheck.fail("weights must have a number of groups that divides the ", inputs.input.sizes[3],
                " channels of input, but has ", groups, " groups of ", points, " points");
  }
  if (offsets.view.sizes.size() == 6) {
    kCheck.shape(offsets,
                 {batch, height, width, {"groups", groups}, {"points", points}, {"xy", 2}});
  } else {
    kCheck.shape(offsets, {batch, height, width, {"groups*points*2", groups * points * 2}});
  }
  return groups;
}

// The stride of the axes from `first` to before `end` as one, if they can be.
std::optional<int64_t> merged_stride(const TensorView& view, size_t first, size_t end) {
  std::optional<int64_t> stride;
  uint64_t next = 0;  // It wraps around for views that are refused anyway.
  for (size_t axis = end; axis-- > first;) {
    if (view.sizes[axis] == 1) continue;
    if (stride && static_cast<uint64_t>(view.strides[axis]) != next) return std::nullopt;
    stride = stride.value_or(view.strides[axis]);
    next = static_cast<uint64_t>(view.strides[axis]) * static_cast<uint64_t>(view.sizes[axis]);
  }
  return stride.value_or(1);
}

bool has_axes(const TensorView& view, size_t least, size_t most) {
  return view.sizes.size() >= least && view.sizes.size() <= most &&
         view.strides.size() == view.sizes.size();
}

// A group has so many numbers.
SampleStrides checked_strides(Argument argument, const TensorView& input, int64_t groups,
                              int64_t numbers) {
  const auto& [name, view] = argument;
  kCheck.computed_with(argument, input.dtype);
  kCheck.same_device(argument, input.device);
  if (!can_read_samples(view)) {
    kCheck.fail(name,
                " must have strides that put all pixels one stride apart, and the numbers of ",
                "a group next to each other");
  }
  const bool has_pixels = view.sizes[0] * view.sizes[1] * view.sizes[2] > 1;
  return {.query = has_pixels ? merged_stride(view, 0, 3).value_or(0) : groups * numbers,
          .head = view.sizes.size() > 4 && groups > 1 ? view.strides[3] : numbers};
}

DcnSampler sampler_of(const Window& window, const Sides& output) {
  const auto axis = [&](size_t index) {
    const int64_t radius = (extent(window, index) - 1) / 2;
    return DcnAxis{.stride = static_cast<int32_t>(window.stride.at(index)),
                   .dilation = static_cast<int32_t>(window.dilation.at(index)),
                   .radius = static_cast<int32_t>(radius),
                   .first_center = static_cast<int32_t>(radius - window.padding.at(index))};
  };
  const auto [height, width] = window.kernel_size;
  DcnSampler sampler;
  sampler.axes = {axis(1), axis(0)};
  sampler.output_width = Divisor(output[1]);
  sampler.kernel_height = Divisor(height);
  sampler.removed_point =
      static_cast<int32_t>(window.remove_center ? width / 2 * height + height / 2 : width * height);
  sampler.narrow_scale = static_cast<float>(window.offset_scale);
  sampler.wide_scale = window.offset_scale;
  return sampler;
}

}  // namespace

bool can_read_input(const TensorView& input) {
  return has_axes(input, 4, 4) && (has_no_elements(input) || merged_stride(input, 1, 3));
}

bool can_read_samples(const TensorView& samples) {
  if (!has_axes(samples, 4, 6)) return false;
  const size_t rank = samples.sizes.size();
  return has_no_elements(samples) ||
         (merged_stride(samples, 0, 3) && merged_stride(samples, rank == 4 ? 3 : 4, rank) == 1);
}

ms_deform_attn::Problem checked_problem(const Inputs& inputs) {
  const TensorView& input = inputs.input;
  kCheck.shape({"input", input}, {{"batch"}, {"height"}, {"width"}, {"groups*channels"}});
  kCheck.dtype({"input", input}, {DType::float16, DType::bfloat16, DType::float32, DType::float64});
  if (input.sizes[3] > ms_deform_attn::kMaxPixelStride) {
    kCheck.fail("input must have at most ", ms_deform_attn::kMaxPixelStride, " channels, but has ",
                input.sizes[3]);
  }
  const int64_t points = checked_points(inputs.window);
  const Sides output = checked_output_sides({input.sizes[1], input.sizes[2]}, inputs.window);
  const int64_t groups = checked_sample_shapes(inputs, output, points);
  kCheck.elements("the output", {input.sizes[0], output[0], output[1], input.sizes[3]});
  if (!can_read_input(input)) {
    kCheck.fail("input must have strides that put an image's pixels one stride apart, but has ",
                text({input.strides[1], input.strides[2]}), " for a width of ", input.sizes[2]);
  }

  const int64_t pixels = input.sizes[1] * input.sizes[2];
  const int64_t channels = input.sizes[3] / groups;
  const std::array sizes{input.sizes[0], pixels, groups, channels};
  const std::array strides{input.strides[0], merged_stride(input, 1, 3).value_or(0),
                           groups > 1 ? channels * input.strides[3] : 0, input.strides[3]};
  const auto side = [&](size_t axis) {
    return IndexColumn{.data = &input.sizes[axis], .is_int64 = true};
  };
  return ms_deform_attn::problem_of(
      kCheck, {input.data, input.dtype, input.device, sizes, strides},
      {.levels = 1,
       .pixels = pixels,
       .heights = side(1),
       .widths = side(2),
       .starts = {},
       .points = points},
      {.sampler = AnySampler(sampler_of(inputs.window, output)),
       .queries = output[0] * output[1],
       .count = points,
       .softmax = inputs.softmax,
       .locations = {inputs.offsets,
                     checked_strides({"offsets", inputs.offsets}, input, groups, 2 * points)},
       .weights = {inputs.weights,
                   checked_strides({"weights", inputs.weights}, input, groups, points)}});
}

void check_grad_output(const Inputs& inputs, const TensorView& grad_output) {
  const auto [batch, height, width, channels] = shape_of_output(inputs);
  kCheck.grad_output(grad_output,
                     {{"batch", batch},
                      {"output height", height},
                      {"output width", width},
                      {"groups*channels", channels}},
                     inputs.input.dtype, inputs.input.device);
}

std::array<int64_t, 4> output_shape(const Inputs& inputs) {
  checked_problem(inputs);
  return shape_of_output(inputs);
}

}  // namespace warpgather::dcn
