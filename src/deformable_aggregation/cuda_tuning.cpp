#include "deformable_aggregation/cuda_tuning.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/cuda/runtime.h"
#include "common/dtype.h"

namespace warpgather::deformable_aggregation {

int knob(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

bool moves_packets(const Problem& problem, std::initializer_list<const void*> tensors) {
  return problem.features_dtype != DType::float64 &&
         problem.group_channels * size_of(problem.features_dtype) % kPacketBytes == 0 &&
         std::ranges::all_of(tensors,
                             [](const void* data) { return is_aligned(data, kPacketBytes); });
}

ForwardShape forward_shape(const Problem& problem, int pieces) {
  const int lanes = static_cast<int>(std::bit_ceil<unsigned>(std::clamp(pieces, 4, kWarpSize)));
  const int warps = static_cast<int>(
      std::min<int64_t>(ceil_div(problem.pairs(), 24), kMaxForwardThreads / kWarpSize));
  return {.lanes = knob("LN", lanes), .warps = knob("WP", warps)};
}

int sample_gradient_pairs(const Problem& problem) {
  const int64_t parts = ceil_div(problem.pairs(), knob("GP", 32));
  return static_cast<int>(ceil_div(problem.pairs(), parts));
}

sorted_scatter::Plan scatter_plan(const Problem& problem) {
  const int64_t level_pixels = int64_t{problem.levels()} * problem.pixels;
  if (level_pixels > sorted_scatter::kMaxLevelsTimesRows) {
    kCheck.fail("the gradient of features takes at most ", sorted_scatter::kMaxLevelsTimesRows,
                " cameras * scales * pixels, but got ", level_pixels);
  }
  return sorted_scatter::make_plan({.images = problem.batch,
                                    .heads = 1,
                                    .channels = problem.channels,
                                    .slice_channels = problem.channels,
                                    .sources = problem.anchors,
                                    .rows = problem.pixels,
                                    .levels = problem.levels(),
                                    .level_samples = problem.anchors * problem.points,
                                    .taps = kCorners,
                                    .dtype = problem.features_dtype},
                                   sorted_scatter::forced_scatter(kCheck) == "global");
}

}  // namespace warpgather::deformable_aggregation
