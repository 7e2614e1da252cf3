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

struct QueryOrder {
  const int32_t* sorted;  // [batch, queries], if they have been sorted by where they sample.
  int stripe_lines;       // Otherwise in stripes, unless this is 0.

  __device__ __forceinline__ int query_at(int position, int64_t image, int queries,
                                          const Level* levels, int level_count) const {
    if (sorted != nullptr) return __ldg(sorted + image * queries + position);
    if (stripe_lines == 0) return position;
    return query_in_stripe_order(position, stripe_lines, queries, levels, level_count);
  }
};

}  // namespace warpgather
