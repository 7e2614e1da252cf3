// From a reference point and an offset to a location, and back for the gradients. For CPU and CUDA.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "sampling/attention/problem.h"

namespace warpgather::ms_deform_attn {

// One axis, for the samples of one query on one level.
template <class Real>
struct FrameAxis {
  Real origin;
  Real scale;

  // Fused or not, but the same in every kernel of a device, so that all find the same cell.
  [[nodiscard]] WARPGATHER_INLINE Real location(Real offset) const {
#ifdef __CUDA_ARCH__
    return fma(offset, scale, origin);
#else
    return offset * scale + origin;
#endif
  }
};

template <class Real>
struct Frame {
  FrameAxis<Real> x;
  FrameAxis<Real> y;
};

// Around a point an offset is in pixels. In a box, as many as there are points reach the edge.
// `query` counts through the whole batch.
template <class Real>
WARPGATHER_INLINE Frame<Real> frame_of(const References& references, int64_t query, int32_t level,
                                       Real pixel_width, Real pixel_height) {
  const Real* point =
      static_cast<const Real*>(references.data) +
      (query * references.levels + (references.levels > 1 ? level : 0)) * references.numbers;
  if (!references.are_boxes()) return {{point[0], pixel_width}, {point[1], pixel_height}};
  const Real step = references.box_step<Real>();
  return {{point[0], point[2] * step}, {point[1], point[3] * step}};
}

// What a sample adds to the gradient of each of its reference's numbers.
template <class Real>
WARPGATHER_INLINE void write_reference_terms(const References& references, Real grad_u, Real grad_v,
                                             Real offset_x, Real offset_y, bool counts,
                                             Real* terms) {
  terms[0] = grad_u;
  terms[1] = grad_v;
  if (!references.are_boxes()) return;
  terms[2] = counts ? grad_u * offset_x * references.box_step<Real>() : 0;
  terms[3] = counts ? grad_v * offset_y * references.box_step<Real>() : 0;
}

// One element of the references' gradient, summed in a fixed order. `terms` is [query heads,
// samples, numbers].
template <class Real>
WARPGATHER_INLINE Real sum_reference_terms(const Problem& problem, const Real* terms,
                                           int64_t element) {
  const References& references = problem.references;
  const int64_t point = element / references.numbers;
  const int64_t run = problem.samples / references.levels;
  const int64_t head_step = int64_t{problem.samples} * references.numbers;
  terms += point / references.levels * problem.heads * head_step +
           point % references.levels * run * references.numbers + element % references.numbers;
  Real sum = 0;
  for (int32_t head = 0; head < problem.heads; ++head, terms += head_step) {
    for (int64_t sample = 0; sample < run; ++sample) sum += terms[sample * references.numbers];
  }
  return sum;
}

}  // namespace warpgather::ms_deform_attn
