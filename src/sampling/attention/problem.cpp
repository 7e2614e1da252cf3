#include "sampling/attention/problem.h"

#include <algorithm>

#include "core/dtype.h"

namespace warpgather::ms_deform_attn {
namespace {

// The stride of an axis of one element is arbitrary, and must not disturb limits or alignment.
int64_t stride_in_bytes(const TensorView& view, size_t axis) {
  return view.sizes[axis] > 1 ? view.strides[axis] * size_of(view.dtype) : 0;
}

SampleStrides dense_strides(int64_t heads, int64_t numbers) {
  return {.query = heads * numbers, .head = numbers};
}

bool follows(const void* second, const void* first, int64_t elements, DType dtype) {
  return reinterpret_cast<uintptr_t>(second) - reinterpret_cast<uintptr_t>(first) ==
         static_cast<uintptr_t>(elements * size_of(dtype));
}

void check_value(const Checker& check, Argument value) {
  check.shape(value, {{"batch"}, {"pixels"}, {"heads"}, {"channels"}});
  check.dtype(value, {DType::float16, DType::bfloat16, DType::float32, DType::float64});
  const int64_t pixel_elements = value.view.sizes[2] * value.view.sizes[3];
  if (pixel_elements > kMaxPixelStride) {
    check.fail("value must have at most ", kMaxPixelStride, " heads * channels, but got ",
               pixel_elements);
  }
}

struct SampleCounts {
  int64_t points;  // The most on a level.
  int64_t samples;
};

SampleCounts checked_point_list(const Checker& check, std::span<const int64_t> list,
                                int64_t levels) {
  if (std::ssize(list) != levels) {
    check.fail("points_per_level must have a count for each of the ", levels, " levels, but has ",
               list.size());
  }
  SampleCounts counts{};
  for (const int64_t points : list) {
    if (points < 0 || points > kMaxSamples) {
      check.fail("points_per_level must hold counts from 0 to ", kMaxSamples, ", but holds ",
                 points);
    }
    counts.points = std::max(counts.points, points);
    counts.samples += points;
  }
  return counts;
}

SampleCounts checked_sample_shapes(const Checker& check, const Inputs& inputs, Axis levels) {
  const Argument locations{inputs.reference_points ? "offsets" : "locations", inputs.locations};
  const Argument weights{"weights", inputs.weights};
  const Axis batch{"batch", inputs.value.sizes[0]};
  const Axis heads{"heads", inputs.value.sizes[2]};
  SampleCounts counts{};
  if (inputs.points_per_level) {
    counts = checked_point_list(check, *inputs.points_per_level, levels.size);
    const Axis samples{"sum(points_per_level)", counts.samples};
    check.shape(locations, {batch, {"queries"}, heads, samples, {"xy", 2}});
    check.shape(weights, {batch, {"queries", locations.view.sizes[1]}, heads, samples});
  } else {
    check.shape(locations, {batch, {"queries"}, heads, levels, {"points"}, {"xy", 2}});
    const Axis points{"points", locations.view.sizes[4]};
    check.shape(weights, {batch, {"queries", locations.view.sizes[1]}, heads, levels, points});
    counts = {.points = points.size, .samples = levels.size * points.size};
  }
  if (levels.size * counts.points > kMaxSamples) {
    check.fail(locations.name, " must have at most ", kMaxSamples, " levels * points, but got ",
               levels.size * counts.points);
  }
  return counts;
}

// Whether they are dense, but for the stride of their queries.
bool has_query_stride(const TensorView& samples, int64_t query_stride) {
  int64_t stride = 1;
  for (size_t axis = samples.sizes.size(); axis-- > 0; stride *= samples.sizes[axis]) {
    if (axis == 1) stride = query_stride;
    if (samples.sizes[axis] > 1 && samples.strides[axis] != stride) return false;
  }
  return true;
}

// See References. A single query is taken as dense, which is then the same.
uint32_t packed_weights(const Inputs& inputs, int64_t count) {
  const TensorView& offsets = inputs.locations;
  const TensorView& weights = inputs.weights;
  const bool is_packed =
      inputs.reference_points && count <= kMaxSamples && !has_no_elements(weights) &&
      weights.sizes[0] * weights.sizes[1] > 1 && offsets.dtype == weights.dtype &&
      follows(weights.data, offsets.data, 2 * count, offsets.dtype) &&
      has_query_stride(offsets, 3 * count) && has_query_stride(weights, 3 * count);
  return is_packed ? static_cast<uint32_t>(count) : 0;
}

References checked_references(const Checker& check, const Inputs& inputs, int64_t levels,
                              int64_t points) {
  if (!inputs.reference_points) return {};
  if (inputs.mode != Mode::bilinear || inputs.points_per_level) {
    check.fail("reference_points needs bilinear samples and no points_per_level, but got ",
               inputs.points_per_level ? "points_per_level" : "the discrete mode");
  }
  const Argument argument{"reference_points", *inputs.reference_points};
  const std::span<const int64_t> sizes = argument.view.sizes;
  const auto has = [&](size_t axis, int64_t size) {
    return sizes.size() == 4 && sizes[axis] == size;
  };
  check.shape(argument, {{"batch", inputs.value.sizes[0]},
                         {"queries", inputs.locations.sizes[1]},
                         {"1 or levels", has(2, 1) ? 1 : levels},
                         has(3, 4) ? Axis{"xywh", 4} : Axis{"xywh=4 or xy", 2}});
  check.dtype(argument, {real_dtype_for(inputs.value.dtype)}, " beside this ");
  check.same_device(argument, inputs.value.device);
  check.dense(argument);
  const double box_step = 0.5 / static_cast<double>(std::max<int64_t>(points, 1));
  return {.exist = true,
          .data = argument.view.data,
          .levels = static_cast<int32_t>(sizes[2]),
          .numbers = static_cast<int32_t>(sizes[3]),
          .narrow_box_step = static_cast<float>(box_step),
          .wide_box_step = box_step};
}

}  // namespace

bool can_read_in_place(const TensorView& value) {
  if (value.sizes.size() != 4 || value.strides.size() != 4) return false;
  if (has_no_elements(value)) return true;
  return (value.sizes[3] == 1 || value.strides[3] == 1) &&
         (value.sizes[1] == 1 || (value.strides[1] >= 0 && value.strides[1] <= kMaxPixelStride));
}

Problem problem_of(const Checker& check, const TensorView& value, const Geometry& geometry,
                   const Samples& samples, const References& references) {
  const auto& [sampler, queries, count, softmax, locations, weights] = samples;
  const int64_t heads = value.sizes[2];
  const int64_t location_bytes = 2 * size_of(locations.view.dtype);
  return {.check = check,
          .device = value.device,
          .batch = static_cast<int32_t>(value.sizes[0]),
          .pixels = static_cast<int32_t>(value.sizes[1]),
          .heads = static_cast<int32_t>(heads),
          .channels = static_cast<int32_t>(value.sizes[3]),
          .queries = static_cast<int32_t>(queries),
          .levels = static_cast<int32_t>(geometry.levels),
          .points = static_cast<int32_t>(geometry.points),
          .samples = static_cast<int32_t>(count),
          .has_even_levels = geometry.levels * geometry.points == count,
          .value = {.data = static_cast<const std::byte*>(value.data),
                    .batch_stride = stride_in_bytes(value, 0),
                    .pixel_stride = stride_in_bytes(value, 1),
                    .head_stride = stride_in_bytes(value, 2),
                    .channel_stride = stride_in_bytes(value, 3)},
          .reads_in_place = can_read_in_place(value),
          .sampler = sampler,
          .softmax = softmax,
          .value_dtype = value.dtype,
          .locations_dtype = locations.view.dtype,
          .weights_dtype = weights.view.dtype,
          .location_bytes = static_cast<int32_t>(location_bytes),
          .weight_bytes = static_cast<int32_t>(size_of(weights.view.dtype)),
          .has_integer_locations =
              locations.view.dtype == DType::int32 || locations.view.dtype == DType::int64,
          .has_dense_samples = references.packed_weights > 0 ||
                               (locations.strides == dense_strides(heads, 2 * count) &&
                                weights.strides == dense_strides(heads, count)),
          .has_aligned_pairs = is_aligned(locations.view.data, location_bytes) &&
                               (locations.strides.query | locations.strides.head) % 2 == 0,
          .has_short_indices = false,
          .locations = locations.view.data,
          .weights = weights.view.data,
          .location_strides = locations.strides,
          .weight_strides = weights.strides,
          .references = references,
          .geometry = geometry};
}

Problem checked_problem(const Checker& check, const Inputs& inputs, const AnySampler& sampler) {
  const Argument value{"value", inputs.value};
  const Argument locations{inputs.reference_points ? "offsets" : "locations", inputs.locations};
  check_value(check, value);
  Geometry geometry =
      checked_geometry(check, inputs.spatial_shapes, inputs.level_start_index, value);
  const SampleCounts counts = checked_sample_shapes(check, inputs, {"levels", geometry.levels});
  const int64_t queries = locations.view.sizes[1];
  const int64_t heads = value.view.sizes[2];
  check.elements("the output", {value.view.sizes[0], queries, heads, value.view.sizes[3]});
  geometry.point_list = inputs.points_per_level ? inputs.points_per_level->data() : nullptr;
  geometry.points = counts.points;
  const uint32_t packed = packed_weights(inputs, heads * counts.samples);
  const auto checked_samples = [&](Argument samples, int64_t numbers, bool may_be_integers) {
    check.computed_with(samples, value.view.dtype, may_be_integers);
    check.same_device(samples, value.view.device);
    if (packed > 0) return SampleTensor{samples.view, {int64_t{3} * packed, numbers}};
    check.dense(samples);
    return SampleTensor{samples.view, dense_strides(heads, numbers)};
  };
  bool takes_integers = false;
  sampler.visit([&]<class S>(const S&) { takes_integers = S::kTakesIntegers; });
  const Samples samples{
      .sampler = sampler,
      .queries = queries,
      .count = counts.samples,
      .softmax = inputs.softmax,
      .locations = checked_samples(locations, 2 * counts.samples, takes_integers),
      .weights = checked_samples({"weights", inputs.weights}, counts.samples, false)};
  References references = checked_references(check, inputs, geometry.levels, counts.points);
  references.packed_weights = packed;
  return problem_of(check, value.view, geometry, samples, references);
}

Problem checked_problem(const Inputs& inputs) {
  return checked_problem(Checker("ms_deform_attn"), inputs,
                         inputs.mode == Mode::discrete ? AnySampler(DiscreteSampler{})
                                                       : AnySampler(BilinearSampler{}));
}

void check_grad_output(const Problem& problem, const TensorView& grad_output) {
  problem.check.grad_output(grad_output,
                            {{"batch", problem.batch},
                             {"queries", problem.queries},
                             {"heads*channels", int64_t{problem.heads} * problem.channels}},
                            problem.value_dtype, problem.device);
}

void check_gradients(const Problem& problem, const Gradients& gradients) {
  if (gradients.locations != nullptr && problem.taps() == 1) {
    problem.check.fail("locations have no gradient in the discrete mode, but one is asked for");
  }
  if (gradients.reference_points != nullptr && !problem.references.exist) {
    problem.check.fail("there are no reference_points, but their gradient is asked for");
  }
  const int64_t offsets = int64_t{2} * problem.references.packed_weights;
  if (offsets > 0 && (gradients.locations != nullptr || gradients.weights != nullptr) &&
      !follows(gradients.weights, gradients.locations, offsets, problem.weights_dtype)) {
    problem.check.fail("offsets and weights are packed, so the gradient of weights must start ",
                       offsets, " elements after that of offsets, but it does not");
  }
}

Result checked_output(const Problem& problem, void* output) {
  return problem.check.output(
      output, problem.query_heads() * problem.channels * size_of(problem.value_dtype));
}

std::array<Result, 4> gradient_results(const Problem& problem, const Gradients& gradients) {
  const int64_t samples = problem.query_heads() * problem.samples;
  const int64_t packed = problem.references.packed_weights > 0 ? samples : 0;
  return {optional_result(gradients.value, problem.value_elements(), problem.value_dtype),
          optional_result(gradients.locations, 2 * samples + packed, problem.locations_dtype),
          optional_result(gradients.weights, samples - packed, problem.weights_dtype),
          optional_result(gradients.reference_points, problem.reference_elements(),
                          real_dtype_for(problem.value_dtype))};
}

int64_t reference_term_bytes(const Problem& problem, const Gradients& gradients) {
  if (gradients.reference_points == nullptr) return 0;
  return problem.query_heads() * problem.samples * problem.references.numbers *
         size_of(real_dtype_for(problem.value_dtype));
}

std::array<int64_t, 3> output_shape(const Inputs& inputs) {
  return checked_problem(inputs).output_shape();
}

}  // namespace warpgather::ms_deform_attn
