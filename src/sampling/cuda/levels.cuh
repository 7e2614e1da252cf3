// Brings the geometry to the kernels from wherever it is, without a copy that would synchronise.
#pragma once

#include <cstdint>
#include <cstdio>

#include "core/arena.h"
#include "core/geometry.h"
#include "core/level.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"

namespace warpgather {

// Integers from the host ride in the kernel's parameters.
struct InlineColumn {
  IndexColumn column;
  int32_t host_copy[kInlineLevels];

  __device__ int64_t operator[](int level) const {
    return column.on_host ? host_copy[level] : column[level];
  }
};

// What a backward pass writes, directly or through a later kernel. Unused entries have no bytes.
struct PassResults {
  static constexpr int kCount = 5;
  Result at[kCount];
};

struct LevelSource {
  InlineColumn heights;
  InlineColumn widths;
  InlineColumn starts;
  int32_t sample_ends[kInlineLevels];  // Counted from the first of these levels.
  bool packed;
  int32_t count;
  int32_t pixels;
  int32_t scales;  // Of a camera; 0 if the levels are not those of cameras.
  int32_t all_levels;
  const Level* resolved;  // All levels, if there are more than kInlineLevels.
  PassResults results;
};

inline Level* take_level_workspace(Arena& arena, const Geometry& geometry) {
  return arena.take<Level>(geometry.levels > kInlineLevels ? geometry.levels : 0);
}

// Only a forward pass prints a message about levels that do not fit.
enum class Pass : uint8_t { forward, backward };

LevelSource make_level_source(const Geometry& geometry, Pass pass, const PassResults& results,
                              Level* workspace, cudaStream_t stream);

// If a level does not fit the table, all that are resolved with it become levels without pixels, on
// which no corner is inside. Raising an error would make the host wait, so all results become NaN.
__device__ __forceinline__ bool is_bad(const Level& level) {
  return level.height == 0;
}

// The first that does not fit, as it was given.
struct BadLevel {
  long long height;
  long long width;
  long long start;
  int index;
};

static_assert(sizeof(Level) * kInlineLevels + sizeof(BadLevel) <= kStaticSharedBytes);

// Written by resolve_levels in a forward pass.
__device__ __forceinline__ BadLevel& first_bad_level() {
  __shared__ BadLevel level;
  return level;
}

// `first` is the number of the first level that was resolved. See LevelSource for `scales`.
__device__ __forceinline__ void print_bad_level(int first, int scales, int pixels) {
  const auto [height, width, start, index] = first_bad_level();
  const int level = first + index;
  if (scales == 0) {
    printf(
        "warpgather: spatial_shapes[%d] is (%lld, %lld) and starts at pixel %lld, but must be a "
        "map within the %d pixels of value. The output and the gradients are NaN.\n",
        level, height, width, start, pixels);
  } else {
    printf(
        "warpgather: spatial_shapes[%d, %d] is (%lld, %lld) and starts at pixel %lld, but must be "
        "a map within the %d pixels of features. The output and the gradients are NaN.\n",
        level / scales, level % scales, height, width, start, pixels);
  }
}

// Run by one whole warp, a level for each lane. `before` is the level that the first one follows.
// Returns whether they are bad.
template <Pass kPass>
__device__ __forceinline__ bool resolve_levels(const LevelSource& source, const Level& before,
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
  const bool fits = !exists || level_fits(height, width, start, source.pixels);
  const uint32_t misfits = __ballot_sync(kWholeWarp, !fits);
  const bool all_fit = misfits == 0;
  if (exists) {
    const int32_t sample_end = before.sample_end + source.sample_ends[level];
    levels[level] = all_fit ? Level{static_cast<int32_t>(height), static_cast<int32_t>(width),
                                    static_cast<int32_t>(start), sample_end}
                            : Level{.sample_end = sample_end};
  }
  if (kPass == Pass::forward && (misfits & -misfits) == 1U << level) {
    first_bad_level() = {height, width, start, level};
  }
  return !all_fit;
}

// Run by a whole block, once. With `kAreInline`, the compiler knows that they are in shared memory.
template <Pass kPass, bool kAreInline = false>
__device__ __forceinline__ const Level* stage_levels(const LevelSource& source) {
  __shared__ Level staged[kInlineLevels];
  if (!kAreInline && source.resolved != nullptr) return source.resolved;
  if (threadIdx.x < kWarpSize) resolve_levels<kPass>(source, {}, staged);
  __syncthreads();
  return staged;
}

// Run by all threads at the end of a forward kernel, where it costs no registers.
__device__ __forceinline__ void print_if_bad(const LevelSource& source, const Level* staged,
                                             int scales = 0) {
  if (blockIdx.x == 0 && threadIdx.x == 0 && source.resolved == nullptr && source.count > 0 &&
      is_bad(staged[0])) [[unlikely]] {
    print_bad_level(0, scales, source.pixels);
  }
}

// Run by the whole grid.
__device__ __forceinline__ void fill_with_nan(const PassResults& results) {
  constexpr uint16_t kNanInEveryDtype = 0xffff;
  const int64_t first = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int index = 0; index < PassResults::kCount; ++index) {
    const Result& result = results.at[index];
#pragma unroll 1
    for (int64_t i = first; i < result.bytes / 2; i += step) {
      static_cast<uint16_t*>(result.data)[i] = kNanInEveryDtype;
    }
  }
}

// Like stage_levels, for a backward kernel that writes results. If the levels are bad, it fills all
// results of the pass with NaN and ends here.
template <bool kAreInline = false>
__device__ __forceinline__ const Level* stage_levels_or_exit(const LevelSource& source) {
  __shared__ Level staged[kInlineLevels];
  const bool are_inline = kAreInline || source.resolved == nullptr;
  bool found_bad = false;
  if (are_inline) {
    if (threadIdx.x < kWarpSize) found_bad = resolve_levels<Pass::backward>(source, {}, staged);
  } else {
#pragma unroll 1
    for (int level = threadIdx.x; level < source.all_levels; level += blockDim.x) {
      found_bad |= is_bad(source.resolved[level]);
    }
  }
  // The vote tells the compiler that warps stay converged. Otherwise the kernels spill registers.
  if (__any_sync(kWholeWarp, __syncthreads_or(found_bad))) [[unlikely]] {
    pdl_wait();
    fill_with_nan(source.results);
    asm volatile("exit;");
    __builtin_unreachable();
  }
  return are_inline ? staged : source.resolved;
}

}  // namespace warpgather
