#include "ms_deform_attn/problem.h"

#include "common/dtype.h"

namespace warpgather::ms_deform_attn {
namespace {

// Loops over a row's samples and channels step past their end in 32 bits.
constexpr int64_t kMaxSamples = (int64_t{1} << 28) - 1;
// A pixel's address is one 32 x 32 -> 64-bit multiply-add, so its stride in bytes has 31 bits.
constexpr int64_t kMaxPixelStride = (int64_t{1} << 28) - 1;

// The stride of an axis of one element is arbitrary, and must not disturb limits or alignment.
int64_t stride_in_bytes(const TensorView& view, size_t axis) {
  return view.sizes[axis] > 1 ? view.strides[axis] * size_of(view.dtype) : 0;
}

void check_sample_tensor(Argument argument, Argument value) {
  if (value.view.dtype == DType::float64) {
    kCheck.dtype(argument, {DType::float64}, " beside a float64 value");
  } else {
    kCheck.dtype(argument, {DType::float16, DType::bfloat16, DType::float32},
                 " beside a value of at most 32 bits");
  }
  kCheck.same_device(argument, value);
  kCheck.dense(argument);
}

}  // namespace

bool can_read_in_place(const TensorView& value) {
  if (value.sizes.size() != 4 || value.strides.size() != 4) return false;
  if (has_no_elements(value)) return true;
  return (value.sizes[3] == 1 || value.strides[3] == 1) &&
         (value.sizes[1] == 1 || (value.strides[1] >= 0 && value.strides[1] <= kMaxPixelStride));
}

Problem checked_problem(const Inputs& inputs) {
  const Argument value{"value", inputs.value};
  const Argument locations{"locations", inputs.locations};
  const Argument weights{"weights", inputs.weights};

  kCheck.shape(value, {{"batch"}, {"pixels"}, {"heads"}, {"channels"}});
  kCheck.dtype(value, {DType::float16, DType::bfloat16, DType::float32, DType::float64});
  const Axis batch{"batch", value.view.sizes[0]};
  const Axis heads{"heads", value.view.sizes[2]};
  const int64_t channels = value.view.sizes[3];
  if (heads.size * channels > kMaxPixelStride) {
    kCheck.fail("value must have at most ", kMaxPixelStride, " heads * channels, but got ",
                heads.size * channels);
  }
  if (!can_read_in_place(inputs.value)) {
    kCheck.fail("value must have a channel stride of 1 and a pixel stride from 0 to ",
                kMaxPixelStride, ", but got ", value.view.strides[3], " and ",
                value.view.strides[1]);
  }

  const Geometry geometry =
      checked_geometry(kCheck, inputs.spatial_shapes, inputs.level_start_index, value);
  const Axis levels{"levels", geometry.levels};
  kCheck.shape(locations, {batch, {"queries"}, heads, levels, {"points"}, {"xy", 2}});
  const Axis queries{"queries", locations.view.sizes[1]};
  const Axis points{"points", locations.view.sizes[4]};
  kCheck.shape(weights, {batch, queries, heads, levels, points});
  if (levels.size * points.size > kMaxSamples) {
    kCheck.fail("locations must have at most ", kMaxSamples, " levels * points, but got ",
                levels.size * points.size);
  }
  check_sample_tensor(locations, value);
  check_sample_tensor(weights, value);

  const int64_t location_bytes = 2 * size_of(locations.view.dtype);
  return {.batch = static_cast<int32_t>(batch.size),
          .pixels = static_cast<int32_t>(geometry.pixels),
          .heads = static_cast<int32_t>(heads.size),
          .channels = static_cast<int32_t>(channels),
          .queries = static_cast<int32_t>(queries.size),
          .levels = static_cast<int32_t>(levels.size),
          .points = static_cast<int32_t>(points.size),
          .samples = static_cast<int32_t>(levels.size * points.size),
          .value = static_cast<const std::byte*>(value.view.data),
          .batch_stride = stride_in_bytes(value.view, 0),
          .head_stride = stride_in_bytes(value.view, 2),
          .pixel_stride = static_cast<int32_t>(stride_in_bytes(value.view, 1)),
          .value_dtype = value.view.dtype,
          .locations_dtype = locations.view.dtype,
          .weights_dtype = weights.view.dtype,
          .has_plain_samples = location_bytes > 4 && weights.view.dtype == locations.view.dtype &&
                               is_aligned(locations.view.data, location_bytes),
          .locations = locations.view.data,
          .weights = weights.view.data,
          .geometry = geometry};
}

void check_grad_output(const Inputs& inputs, const Problem& problem,
                       const TensorView& grad_output) {
  const Argument argument{"grad_output", grad_output};
  kCheck.shape(argument, {{"batch", problem.batch},
                          {"queries", problem.queries},
                          {"heads*channels", int64_t{problem.heads} * problem.channels}});
  kCheck.dtype(argument, {problem.value_dtype}, " like value");
  kCheck.same_device(argument, {"value", inputs.value});
  kCheck.dense(argument);
}

Result checked_output(const Problem& problem, void* output) {
  const int64_t bytes = problem.rows() * problem.channels * size_of(problem.value_dtype);
  if (output == nullptr && bytes > 0) {
    kCheck.fail("output must point to ", bytes, " bytes, but is null");
  }
  return {.data = output, .bytes = bytes};
}

std::array<Result, 3> gradient_results(const Problem& problem, const Gradients& gradients) {
  const auto result = [](void* data, int64_t elements, DType dtype) {
    return Result{.data = data, .bytes = data == nullptr ? 0 : elements * size_of(dtype)};
  };
  const int64_t samples = problem.rows() * problem.samples;
  return {result(gradients.value, problem.value_elements(), problem.value_dtype),
          result(gradients.locations, 2 * samples, problem.locations_dtype),
          result(gradients.weights, samples, problem.weights_dtype)};
}

std::array<int64_t, 3> output_shape(const Inputs& inputs) {
  const Problem problem = checked_problem(inputs);
  return {problem.batch, problem.queries, int64_t{problem.heads} * problem.channels};
}

}  // namespace warpgather::ms_deform_attn
