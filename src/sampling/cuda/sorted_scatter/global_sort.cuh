// Sort::global: keys for all samples of a partition, CUB's sort, and then records and offsets.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "sampling/cuda/sorted_scatter/partition.cuh"
#include "sampling/cuda/sorted_scatter/radix_sort.h"

namespace warpgather::sorted_scatter {

inline constexpr int kGlobalThreads = 256;
inline constexpr int kGlobalEach = 4;

// A block's part of one level of one table. A level keeps its range of the arrays through the sort,
// since its keys follow those of the level before.
struct LevelPart {
  int index;
  int level_index;
  int table_index;
  Partition::Table table;
  int64_t first_sample;
  uint32_t first_key;
  const Level* levels;
  Level level;

  __device__ __forceinline__ LevelPart(const Partition& partition, const Divisor& parts) {
    int rest = blockIdx.x;
    index = parts.take_remainder(rest);
    first_sample = int64_t{rest} * partition.plan.sizes.level_samples;
    level_index = partition.level_count.take_remainder(rest);
    table_index = rest;
    first_key = partition.first_key(table_index, level_index);
    table = partition.table(rest);
    levels = stage_levels<Pass::backward>(partition.levels);
    level = levels[level_index];
  }

  __device__ __forceinline__ int place(int i) const {
    return (index * kGlobalEach + i) * kGlobalThreads + threadIdx.x;
  }
};

template <class Real, class Sampler>
__global__ __launch_bounds__(kGlobalThreads) void keys_kernel(
    const __grid_constant__ Partition partition, const __grid_constant__ Sampler sampler,
    Divisor parts, KeysAndPlaces pairs) {
  const LevelPart part(partition, parts);
  const int count = partition.plan.sizes.level_samples;
  int places[kGlobalEach];
#pragma unroll
  for (int i = 0; i < kGlobalEach; ++i) places[i] = min(part.place(i), count - 1);
  Sample<Real> samples[kGlobalEach];
  sampler.read(part.table, part.levels, part.level_index, places, samples);
#pragma unroll
  for (int i = 0; i < kGlobalEach; ++i) {
    if (part.place(i) >= count) return;
    pairs.keys[part.first_sample + part.place(i)] =
        part.first_key + cell_number(samples[i].cell, part.level);
    pairs.places[part.first_sample + part.place(i)] = part.place(i);
  }
}

// A level's parts share out its samples, and its cells.
template <class Real, class Sampler>
__global__ __launch_bounds__(kGlobalThreads) void records_kernel(
    const __grid_constant__ Partition partition, const __grid_constant__ Sampler sampler,
    Divisor parts, KeysAndPlaces sorted) {
  const LevelPart part(partition, parts);
  const bool has_offsets = are_in_order(part.levels, partition.plan.sizes.levels);
  const int count = partition.plan.sizes.level_samples;
  if (part.place(0) < count) {
    int places[kGlobalEach];
#pragma unroll
    for (int i = 0; i < kGlobalEach; ++i) {
      places[i] = sorted.places[part.first_sample + min(part.place(i), count - 1)];
    }
    Sample<Real> samples[kGlobalEach];
    sampler.read(part.table, part.levels, part.level_index, places, samples);
#pragma unroll
    for (int i = 0; i < kGlobalEach; ++i) {
      if (part.place(i) >= count) break;
      static_cast<Record<Real>*>(partition.records)[part.first_sample + part.place(i)] =
          make_record(samples[i], sampler.source(places[i]));
    }
  }

  if (!has_offsets) return;
  auto* offsets = static_cast<int32_t*>(partition.offsets) +
                  partition.first_offset(part.table_index, part.level_index, part.level);
  const uint32_t* keys = sorted.keys + part.first_sample;
  const uint32_t step = parts.value() * kGlobalThreads;
  for (uint32_t cell = part.index * kGlobalThreads + threadIdx.x; cell <= cell_count(part.level);
       cell += step) {
    offsets[cell] = count_less(keys, count, 1 << (31 - __clz(count)), part.first_key + cell);
  }
}

// Sets `partition.records` and `keys`, whose places depend on where the sort ends.
template <class Real, class Sampler>
void sort_globally(Partition& partition, const Sampler& sampler, const Buffers& buffers,
                   cudaStream_t stream) {
  constexpr int kPartSamples = kGlobalThreads * kGlobalEach;
  const Sizes& sizes = partition.plan.sizes;
  const int64_t levels = int64_t{partition.tables} * sizes.levels;
  const Divisor parts(ceil_div(sizes.level_samples, kPartSamples));
  launch_kernel(keys_kernel<Real, Sampler>, Grid(levels * parts.value(), kGlobalThreads, 0, stream),
                partition, sampler, parts, buffers.pairs[0]);

  const int result =
      radix_sort(buffers, levels * sizes.level_samples, levels * partition.plan.level_keys, stream);
  partition.records = buffers.records[1 - result];
  partition.keys = buffers.pairs[result].keys;
  // The largest level of a pyramid has about this many rows.
  const int64_t rows = std::min<int64_t>(sizes.level_rows, int64_t{4} * sizes.rows / sizes.levels);
  const Divisor more_parts(ceil_div(std::max<int64_t>(sizes.level_samples, rows), kPartSamples));
  launch_kernel(records_kernel<Real, Sampler>,
                Grid(levels * more_parts.value(), kGlobalThreads, 0, stream), partition, sampler,
                more_parts, buffers.pairs[result]);
}

}  // namespace warpgather::sorted_scatter
