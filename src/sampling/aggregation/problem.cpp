#include "sampling/aggregation/problem.h"

#include <algorithm>

#include "core/dtype.h"

namespace warpgather::deformable_aggregation {
namespace {

// The corners of an image's samples are counted in 31 bits, and so are the bytes of a pixel.
constexpr int64_t kMaxImageSamples = (int64_t{1} << 28) - 1;
constexpr int64_t kMaxChannels = (int64_t{1} << 28) - 1;

void check_features(Argument features) {
  kCheck.shape(features, {{"batch"}, {"pixels"}, {"channels"}});
  kCheck.dtype(features, {DType::float16, DType::bfloat16, DType::float32, DType::float64});
  if (features.view.sizes[2] > kMaxChannels) {
    kCheck.fail("features must have at most ", kMaxChannels, " channels, but has ",
                features.view.sizes[2]);
  }
  kCheck.dense(features);
}

void check_sample_shapes(const Inputs& inputs) {
  const Axis batch{"batch", inputs.features.sizes[0]};
  const Axis cameras{"cameras", inputs.spatial_shapes.sizes[0]};
  kCheck.shape({"locations", inputs.locations},
               {batch, {"anchors"}, {"points"}, cameras, {"xy", 2}});
  kCheck.shape({"weights", inputs.weights}, {batch,
                                             {"anchors", inputs.locations.sizes[1]},
                                             {"points", inputs.locations.sizes[2]},
                                             cameras,
                                             {"scales", inputs.spatial_shapes.sizes[1]},
                                             {"groups"}});
  const std::span<const int64_t> sizes = inputs.weights.sizes;
  const int64_t channels = inputs.features.sizes[2];
  if (sizes[5] == 0 || channels % sizes[5] != 0) {
    kCheck.fail("weights must have a number of groups that divides the ", channels,
                " channels of features, but has ", sizes[5]);
  }
  kCheck.elements("the output", {sizes[0], sizes[1], channels});
  int64_t samples = 1;
  for (const int64_t size : sizes.subspan(1, 4)) {
    samples *= std::max<int64_t>(size, 1);
    if (samples > kMaxImageSamples) {
      kCheck.fail("weights must have at most ", kMaxImageSamples,
                  " anchors * points * cameras * scales, but has ", sizes[1], " * ", sizes[2],
                  " * ", sizes[3], " * ", sizes[4]);
    }
  }
}

// Whether it is dense with its axes in this order, the fastest-varying first.
bool is_in_order(const TensorView& weights, std::array<size_t, 6> axes) {
  if (weights.sizes.size() != axes.size() || weights.strides.size() != axes.size()) return false;
  uint64_t stride = 1;
  for (const size_t axis : axes) {
    if (weights.sizes[axis] > 1 && weights.strides[axis] != static_cast<int64_t>(stride)) {
      return false;
    }
    stride *= weights.sizes[axis];
  }
  return true;
}

bool has_points_last(const TensorView& weights) {
  return is_in_order(weights, {5, 2, 4, 3, 1, 0});
}

}  // namespace

bool can_read_weights(const TensorView& weights) {
  return has_points_last(weights) || is_in_order(weights, {5, 4, 3, 2, 1, 0});
}

Problem checked_problem(const Inputs& inputs) {
  const Argument features{"features", inputs.features};
  check_features(features);
  // Its rank comes first, because a binding may have shaped the geometry by it.
  kCheck.shape({"locations", inputs.locations},
               {{"batch"}, {"anchors"}, {"points"}, {"cameras"}, {"xy", 2}});
  const Geometry geometry =
      checked_camera_geometry(kCheck, inputs.spatial_shapes, inputs.start_index, features);
  check_sample_shapes(inputs);
  kCheck.samples({"locations", inputs.locations}, inputs.features);
  const Argument weights{"weights", inputs.weights};
  kCheck.computed_with(weights, inputs.features.dtype);
  kCheck.same_device(weights, inputs.features.device);
  const bool are_points_last = has_points_last(inputs.weights);
  if (!are_points_last) kCheck.dense(weights);

  const auto size = [](const TensorView& view, size_t axis) {
    return static_cast<int32_t>(view.sizes[axis]);
  };
  return {.device = inputs.features.device,
          .batch = size(inputs.features, 0),
          .pixels = size(inputs.features, 1),
          .channels = size(inputs.features, 2),
          .anchors = size(inputs.weights, 1),
          .points = size(inputs.weights, 2),
          .cameras = size(inputs.weights, 3),
          .scales = size(inputs.weights, 4),
          .groups = size(inputs.weights, 5),
          .group_channels = size(inputs.features, 2) / size(inputs.weights, 5),
          .weight_point_stride = are_points_last ? 1 : static_cast<int32_t>(geometry.levels),
          .weight_level_stride = are_points_last ? size(inputs.weights, 2) : 1,
          .features_dtype = inputs.features.dtype,
          .locations_dtype = inputs.locations.dtype,
          .weights_dtype = inputs.weights.dtype,
          .features = inputs.features.data,
          .locations = inputs.locations.data,
          .weights = inputs.weights.data,
          .geometry = geometry};
}

void check_grad_output(const Problem& problem, const TensorView& grad_output) {
  kCheck.grad_output(
      grad_output,
      {{"batch", problem.batch}, {"anchors", problem.anchors}, {"channels", problem.channels}},
      problem.features_dtype, problem.device);
}

Result checked_output(const Problem& problem, void* output) {
  return kCheck.output(output,
                       problem.all_anchors() * problem.channels * size_of(problem.features_dtype));
}

std::array<Result, 3> gradient_results(const Problem& problem, const Gradients& gradients) {
  const int64_t anchors = problem.all_anchors();
  return {
      optional_result(gradients.features, problem.batch * problem.image_elements(),
                      problem.features_dtype),
      optional_result(gradients.locations, anchors * problem.pairs() * 2, problem.locations_dtype),
      optional_result(gradients.weights, anchors * problem.samples() * problem.groups,
                      problem.weights_dtype)};
}

std::array<int64_t, 3> output_shape(const Inputs& inputs) {
  return checked_problem(inputs).output_shape();
}

}  // namespace warpgather::deformable_aggregation
