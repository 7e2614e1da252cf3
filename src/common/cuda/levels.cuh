// Brings the geometry to the kernels from wherever it is, without a copy that would synchronise.
#pragma once

#include <cstdint>

#include "common/arena.h"
#include "common/cuda/runtime.h"
#include "common/geometry.h"
#include "common/level.h"

namespace warpgather {

// Up to this many levels travel with a kernel, whose blocks each check them. More are put in the
// workspace by launches of their own.
inline constexpr int kInlineLevels = 16;

// Integers from the host ride in the kernel's parameters.
struct InlineColumn {
  IndexColumn column;
  int32_t host_copy[kInlineLevels];

  __device__ int64_t operator[](int level) const {
    return column.on_host ? host_copy[level] : column[level];
  }
};

struct LevelSource {
  InlineColumn heights;
  InlineColumn widths;
  InlineColumn starts;
  int32_t sample_ends[kInlineLevels];  // Counted from the first of these levels.
  bool packed;
  int32_t count;
  int32_t pixels;
  const Level* resolved;  // All levels, if there are more than kInlineLevels.
};

inline Level* take_level_workspace(Arena& arena, const Geometry& geometry) {
  return arena.take<Level>(geometry.levels > kInlineLevels ? geometry.levels : 0);
}

LevelSource make_level_source(const Geometry& geometry, Level* workspace, cudaStream_t stream);

// A level that does not fit the table becomes one without pixels, on which no corner is inside.
__device__ __forceinline__ bool is_bad(const Level& level) {
  return level.height == 0;
}

// Run by one whole warp, a level for each lane. `before` is the level that the first one follows.
__device__ __forceinline__ void resolve_levels(const LevelSource& source, const Level& before,
                                               Level* levels) {
  const int level = threadIdx.x;
  const bool exists = level < source.count;
  const int64_t height = exists ? source.heights[level] : 0;
  const int64_t width = exists ? source.widths[level] : 0;
  int64_t start = exists && !source.packed ? source.starts[level] : 0;
  if (source.packed) {
    const int64_t area = is_valid_side(height) && is_valid_side(width) ? height * width : 0;
    int64_t end = area;
    for (int distance = 1; distance < source.count; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kWholeWarp, end, distance);
      if (level >= distance) end += earlier;
    }
    start = before.start + before.height * before.width + end - area;
  }
  if (!exists) return;
  const int32_t sample_end = before.sample_end + source.sample_ends[level];
  levels[level] = level_fits(height, width, start, source.pixels)
                      ? Level{static_cast<int32_t>(height), static_cast<int32_t>(width),
                              static_cast<int32_t>(start), sample_end}
                      : Level{.sample_end = sample_end};
}

// Run by a whole block, once.
__device__ __forceinline__ const Level* stage_levels(const LevelSource& source) {
  __shared__ Level staged[kInlineLevels];
  if (source.resolved != nullptr) return source.resolved;
  if (threadIdx.x < kWarpSize) resolve_levels(source, {}, staged);
  __syncthreads();
  return staged;
}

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

}  // namespace warpgather
