// Choices that affect only the speed of the CPU kernels.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/schedule.h"
#include "sampling/attention/problem.h"
#include "sampling/cell.h"

namespace warpgather::ms_deform_attn {

// Located at once. 64 to 256 are within 5% of each other; 512 no longer fits the L1 cache.
inline constexpr int64_t kCpuBlockSamples = 128;

// How far ahead a copy to or from a table prefetches.
inline constexpr int64_t kCpuPrefetchRows = 64;

// Pixels that a copy from channel-first memory takes at once: some cache lines of each channel.
inline constexpr int64_t kCpuTransposedPixels = 64;

// How far ahead the loops over channels prefetch. Gains up to 25%.
inline constexpr int64_t kCpuPrefetchSamples = 12;

// How far ahead locations, weights and outputs are prefetched.
inline constexpr int64_t kCpuPrefetchBlocks = 2;

// At 2.6 samples a pixel a packed copy wins by 10%; at 0.9 it loses by 25%.
inline bool reuses_rows(const Problem& problem) {
  return int64_t{problem.queries} * problem.samples >= 2 * int64_t{problem.pixels};
}

// In place, the rows of one of eight heads can use only an eighth of each cache's sets.
inline bool cpu_packs_value(const Problem& problem) {
  const bool is_packed =
      problem.value.pixel_stride <= problem.channels * size_of(problem.value_dtype);
  return !problem.reads_in_place || (!is_packed && reuses_rows(problem));
}

inline int cpu_workers(const Problem& problem, int threads, bool has_tables) {
  const double work = static_cast<double>(problem.query_heads()) * problem.samples *
                          (problem.taps() * (problem.channels + 16.0)) +
                      (has_tables ? static_cast<double>(problem.value_elements()) : 0);
  return workers_for(work, threads);
}

}  // namespace warpgather::ms_deform_attn
