// Choices that affect only the speed of the CPU kernels.
#pragma once

#include <cstdint>
#include <numeric>

#include "core/dtype.h"
#include "cpu/schedule.h"
#include "sampling/attention/problem.h"
#include "sampling/cell.h"

namespace warpgather::ms_deform_attn {

// Located at once. 64 to 256 are within 5% of each other; 512 no longer fits the L1 cache.
inline constexpr int64_t kCpuBlockSamples = 128;

// How far ahead a copy to or from a table prefetches.
inline constexpr int64_t kCpuPrefetchRows = 64;

// Pixels that such a copy takes at once. In channel-first memory, some cache lines of each channel.
inline constexpr int64_t kCpuCopiedPixels = 64;

// How far ahead the loops over channels prefetch. Gains up to 25%.
inline constexpr int64_t kCpuPrefetchSamples = 12;

// In a head's table of at most this size, that prefetching costs up to 10%.
inline constexpr int64_t kCpuL1Bytes = 32 << 10;

// How far ahead locations, weights and outputs are prefetched.
inline constexpr int64_t kCpuPrefetchBlocks = 2;

// At 1.4 bilinear samples a pixel a packed copy wins by 12%; at 0.8 it loses by 30%. In place, rows
// that are not whole cache lines cost as much as the lines that they touch.
inline bool reuses_rows(const Problem& problem) {
  constexpr int64_t kLineBytes = 64;
  const int64_t bytes = problem.channels * size_of(problem.value_dtype);
  const auto touched = static_cast<double>(bytes + kLineBytes - std::gcd(bytes, kLineBytes));
  return touched * problem.queries * problem.samples >=
         (problem.taps() == 1 ? 2 : 1.25) * static_cast<double>(bytes) * problem.pixels;
}

inline bool keeps_workers_busy(int64_t whole_jobs, int workers) {
  return whole_jobs % workers == 0 || whole_jobs >= int64_t{8} * workers;
}

// Adjacent heads that a task takes together, as a power of two. With few samples, several heads'
// locations and weights share a cache line, which each would otherwise fetch again. That gains up
// to 20%. The same holds for narrow rows of the value.
inline int cpu_task_heads_log2(const Problem& problem, int workers) {
  constexpr int64_t kMostSamples = kCpuBlockSamples / 2;
  constexpr int64_t kMostTableBytes = 1 << 20;  // Of all these heads. Half is up to 8% slower.
  const int64_t table_bytes = int64_t{problem.pixels} * problem.channels * 4;
  const auto is_near = [&](SampleStrides strides) {
    return strides.head >= 0 && strides.head <= int64_t{3} * problem.samples;
  };
  if (!is_near(problem.location_strides) || !is_near(problem.weight_strides)) return 0;
  int log2 = 0;
  for (int heads = 2; problem.heads % heads == 0; heads *= 2, ++log2) {
    const int64_t jobs = int64_t{problem.batch} * problem.heads / heads;
    if (heads * round_up(problem.samples, kCorners / problem.taps()) > kMostSamples ||
        table_bytes > kMostTableBytes / heads || !keeps_workers_busy(jobs, workers)) {
      break;
    }
  }
  return log2;
}

// In place, the rows of one of eight heads can use only an eighth of each cache's sets.
inline bool cpu_packs_value(const Problem& problem) {
  const bool is_packed =
      problem.value.pixel_stride <= problem.channels * size_of(problem.value_dtype);
  return !problem.reads_in_place || (!is_packed && reuses_rows(problem));
}

// One backward pass for all gradients takes up to 25% less time than two, but a thread must then
// take whole heads.
inline bool cpu_fuses_backward(const Problem& problem, int workers) {
  return cpu_packs_value(problem) &&
         keeps_workers_busy(int64_t{problem.batch} * problem.heads, workers);
}

inline int cpu_workers(const Problem& problem, int threads, bool has_tables) {
  const double work = static_cast<double>(problem.query_heads()) * problem.samples *
                          (problem.taps() * (problem.channels + 16.0)) +
                      (has_tables ? static_cast<double>(problem.value_elements()) : 0);
  return workers_for(work, threads);
}

}  // namespace warpgather::ms_deform_attn
