#include "sampling/aggregation/cuda/tuning.h"

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "cuda/runtime.h"

namespace warpgather::deformable_aggregation {

bool moves_vecs(const Problem& problem, std::initializer_list<const void*> tensors) {
  return problem.features_dtype != DType::float64 &&
         problem.group_channels * size_of(problem.features_dtype) % kVecBytes == 0 &&
         std::ranges::all_of(tensors, [](const void* data) { return is_aligned(data, kVecBytes); });
}

// Short slices and many warps keep an anchor's rows in L1 while they are needed. Slices are halved
// again where the anchors would not fill the GPU: up to 15% at 100 anchors of 300 points.
ForwardShape forward_shape(const Problem& problem, int vecs) {
  constexpr int kPairsInAWarp = 20;
  const int warps = static_cast<int>(
      std::min<int64_t>(ceil_div(problem.pairs(), kPairsInAWarp), kMaxForwardThreads / kWarpSize));
  const bool is_small = problem.all_anchors() * ceil_div(vecs, 16) * warps < 48 * multiprocessors();
  const unsigned lanes = std::clamp(vecs, 4, is_small ? 8 : 16);
  return {.lanes = static_cast<int>(std::bit_ceil(lanes)), .warps = warps};
}

// A whole round of pairs is cheapest, but smaller inputs gain up to 12% from more warps.
int sample_gradient_pairs(const Problem& problem) {
  const int64_t wanted_warps = 200 * multiprocessors();
  const int64_t most =
      std::clamp<int64_t>(problem.all_anchors() * problem.pairs() / wanted_warps, 14, kWarpSize);
  return static_cast<int>(ceil_div(problem.pairs(), ceil_div(problem.pairs(), most)));
}

// Likewise, by up to 8%.
int sum_pixels_in_a_warp(const Problem& problem) {
  return int64_t{problem.batch} * problem.pixels < 1500 * multiprocessors() ? 8 : 16;
}

sorted_scatter::Plan scatter_plan(const Problem& problem, ScatterKind forced) {
  const int64_t level_pixels = most_level_pixels(problem.geometry);
  if (problem.levels() * level_pixels > sorted_scatter::kMaxLevelsTimesRows) {
    kCheck.fail("the gradient of features takes at most ", sorted_scatter::kMaxLevelsTimesRows,
                " cameras * scales * pixels, but got ", problem.levels() * level_pixels,
                "; with spatial_shapes on the host, only the largest map's pixels count");
  }
  return sorted_scatter::make_plan({.images = problem.batch,
                                    .heads = 1,
                                    .channels = problem.channels,
                                    .slice_channels = problem.channels,
                                    .sources = problem.anchors,
                                    .rows = problem.pixels,
                                    .levels = problem.levels(),
                                    .level_rows = static_cast<int32_t>(level_pixels),
                                    .level_samples = problem.anchors * problem.points,
                                    .taps = kCorners,
                                    .dtype = problem.features_dtype},
                                   forced == ScatterKind::globally_sorted);
}

}  // namespace warpgather::deformable_aggregation
