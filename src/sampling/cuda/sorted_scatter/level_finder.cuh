// Which levels a row of the table is on: one at most, unless levels overlap.
#pragma once

#include "core/level.h"
#include "cuda/runtime.h"

namespace warpgather::sorted_scatter {

// Whether each level begins where the one before ends, or later. Called by the whole warp.
__device__ __forceinline__ bool are_in_order(const Level* levels, int count) {
  bool in_order = true;
#pragma unroll 1
  for (int index = 1 + threadIdx.x % kWarpSize; index < count; index += kWarpSize) {
    const Level before = levels[index - 1];
    in_order &= levels[index].start >= before.start + before.height * before.width;
  }
  return __all_sync(kWholeWarp, in_order);
}

// Its searches give `count` if there is no such level.
struct LevelFinder {
  // Made by the whole warp.
  __device__ __forceinline__ LevelFinder(const Level* all, int level_count)
      : levels(all), count(level_count), in_order(are_in_order(all, level_count)) {}

  __device__ __forceinline__ int first_of(int row) const {
    if (!in_order) return next_of(row, -1);
    int index = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
      if (index + step < count && levels[index + step].start <= row) index += step;
    }
    return is_on(levels[index], row) ? index : count;
  }

  __device__ __forceinline__ int next_of(int row, int index) const {
    if (in_order) return count;
#pragma unroll 1
    for (++index; index < count; ++index) {
      if (is_on(levels[index], row)) return index;
    }
    return count;
  }

  const Level* levels;
  int count;
  bool in_order;
};

}  // namespace warpgather::sorted_scatter
