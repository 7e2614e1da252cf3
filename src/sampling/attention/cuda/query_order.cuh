// The order in which kernels take the queries. Any gives the same sums, but a run of queries that
// sample near each other shares rows: its reads hit the L1 cache, and its atomics merge.
#pragma once

#include <cstdint>

#include "core/level.h"

namespace warpgather {

// In an encoder, query i is pixel i and samples near it, so a square of queries shares more rows
// than a line of them. This order runs down the columns of stripes of `stripe_lines` lines, which
// makes any run of positions a rectangle. It is a permutation of the queries whatever the levels
// are.
__device__ __forceinline__ int query_in_stripe_order(int position, int stripe_lines, int queries,
                                                     const Level* levels, int level_count) {
  uint32_t first = 0;
  for (int index = 0; index < level_count; ++index) {
    const uint32_t height = levels[index].height;
    const uint32_t width = levels[index].width;
    const uint32_t end = first + height * width;
    if (end > static_cast<uint32_t>(queries)) break;
    if (static_cast<uint32_t>(position) < end) {
      const uint32_t top = (position - first) / width & -stripe_lines;  // A power of two.
      const uint32_t lines = min(stripe_lines, height - top);
      const uint32_t within = position - first - top * width;
      return first + (top + within % lines) * width + within / lines;
    }
    first = end;
  }
  return position;
}

// For the kernels that merge atomics: see scatter/sort_queries.cu.
struct QueryOrder {
  const int32_t* queries = nullptr;  // Null keeps their own order.
  int64_t image_stride = 0;

  __device__ __forceinline__ int query_at(int image, int position) const {
    return queries == nullptr ? position : __ldg(queries + image * image_stride + position);
  }
};

}  // namespace warpgather
