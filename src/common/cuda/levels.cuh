// Brings the geometry to the kernels from wherever it is, without a copy that would synchronise.
#pragma once

#include <cstdint>

#include "common/arena.h"
#include "common/cuda/runtime.h"
#include "common/geometry.h"
#include "common/level.h"

namespace warpgather {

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

// What a block that stages the levels can have besides.
inline int most_dynamic_shared_bytes() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - sizeof(Level) * kInlineLevels;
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

// Run by a whole block, once. With `kAreInline`, the compiler knows that they are in shared memory.
template <bool kAreInline = false>
__device__ __forceinline__ const Level* stage_levels(const LevelSource& source) {
  __shared__ Level staged[kInlineLevels];
  if (!kAreInline && source.resolved != nullptr) return source.resolved;
  if (threadIdx.x < kWarpSize) resolve_levels(source, {}, staged);
  __syncthreads();
  return staged;
}

}  // namespace warpgather
