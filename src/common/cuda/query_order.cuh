// The order in which kernels take the queries. Any gives the same sums, but a run of queries that
// sample near each other shares rows: its reads hit the L1 cache, and its atomics merge.
#pragma once

#include <cstdint>

#include "common/level.h"

namespace warpgather {

// In an encoder, query i is pixel i and samples near it, so a square of queries shares more rows
// than a line of them. This order runs down the columns of bands of `band_rows` lines, which makes
// any run of positions a rectangle. It is a permutation of the queries whatever the levels are.
__device__ __forceinline__ int query_in_band_order(int position, int band_rows, int queries,
                                                   const Level* levels, int level_count) {
  uint32_t first = 0;
  for (int index = 0; index < level_count; ++index) {
    const uint32_t height = levels[index].height;
    const uint32_t width = levels[index].width;
    const uint32_t end = first + height * width;
    if (end > static_cast<uint32_t>(queries)) break;
    if (static_cast<uint32_t>(position) < end) {
      const uint32_t top = (position - first) / width & -band_rows;  // A power of two.
      const uint32_t lines = min(band_rows, height - top);
      const uint32_t within = position - first - top * width;
      return first + (top + within % lines) * width + within / lines;
    }
    first = end;
  }
  return position;
}

struct QueryOrder {
  const int32_t* sorted;  // [batch, queries], if they have been sorted by where they sample.
  int band_rows;          // Otherwise in bands, unless this is 0.

  __device__ __forceinline__ int query_at(int position, int64_t image, int queries,
                                          const Level* levels, int level_count) const {
    if (sorted != nullptr) return __ldg(sorted + image * queries + position);
    if (band_rows == 0) return position;
    return query_in_band_order(position, band_rows, queries, levels, level_count);
  }
};

}  // namespace warpgather
