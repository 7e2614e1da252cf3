// Checked inputs, as the plain numbers and pointers that kernels take.
//
// A pair is a point of an anchor in one camera. A level is one scale of one camera, and a sample a
// pair on one scale. An anchor's pairs and samples are numbered in the order of the weights' axes.
#pragma once

#include <array>
#include <cstdint>

#include "core/check.h"
#include "core/geometry.h"
#include "warpgather/deformable_aggregation.h"

namespace warpgather::deformable_aggregation {

inline constexpr Checker kCheck("deformable_aggregation", "features");

struct Problem {
  Device device;
  int32_t batch;
  int32_t pixels;
  int32_t channels;
  int32_t anchors;
  int32_t points;
  int32_t cameras;
  int32_t scales;
  int32_t groups;
  int32_t group_channels;
  int32_t weight_point_stride;  // In samples, as is the next.
  int32_t weight_level_stride;

  DType features_dtype;
  DType locations_dtype;
  DType weights_dtype;
  const void* features;
  const void* locations;
  const void* weights;
  Geometry geometry;

  [[nodiscard]] WARPGATHER_INLINE int32_t levels() const { return cameras * scales; }
  // Of one anchor, as is the next.
  [[nodiscard]] WARPGATHER_INLINE int32_t pairs() const { return points * cameras; }
  [[nodiscard]] WARPGATHER_INLINE int32_t samples() const { return pairs() * scales; }
  // Where a sample's weights are in memory, among its anchor's.
  [[nodiscard]] WARPGATHER_INLINE int32_t weight_row(int32_t point, int32_t level) const {
    return point * weight_point_stride + level * weight_level_stride;
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t all_anchors() const { return int64_t{batch} * anchors; }
  [[nodiscard]] WARPGATHER_INLINE int64_t image_elements() const {
    return int64_t{pixels} * channels;
  }
  // Nothing is summed, so every result is zeros and no kernel runs.
  [[nodiscard]] bool is_empty() const {
    return all_anchors() == 0 || samples() == 0 || channels == 0;
  }
  [[nodiscard]] std::array<int64_t, 3> output_shape() const { return {batch, anchors, channels}; }
};

// Whether a pair counts. False for NaN.
template <class Real>
WARPGATHER_INLINE bool is_in_view(Real u, Real v) {
  return (u > 0) & (u < 1) & (v > 0) & (v < 1);
}

Problem checked_problem(const Inputs& inputs);
void check_grad_output(const Problem& problem, const TensorView& grad_output);
Result checked_output(const Problem& problem, void* output);
std::array<Result, 3> gradient_results(const Problem& problem, const Gradients& gradients);

inline bool wants_sample_gradients(const Gradients& gradients) {
  return gradients.locations != nullptr || gradients.weights != nullptr;
}

}  // namespace warpgather::deformable_aggregation
