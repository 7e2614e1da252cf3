// Sort::chunks, which sorts within blocks.
//
// Work:     a block owns a chunk of up to 8192 samples of one level of one table.
// Shared:   the keys, each a cell and a place in the chunk, or CUB's block radix sort of them.
// Schedule: locate the samples and make their keys; sort; locate them again in sorted order, so
//           that the records' stores coalesce; find each cell's offset by binary search.
#pragma once

#include <cub/block/block_radix_sort.cuh>

#include "cuda/launch.cuh"
#include "sampling/cuda/sorted_scatter/partition.cuh"

namespace warpgather::sorted_scatter {

// A thread has this many samples' loads in flight. Reading them again in sorted order is 5 to 15%
// faster, for the whole backward pass, than writing their records out of order.
inline constexpr int kChunkBatch = 4;

template <int kEach, class Sampler>
__global__ __launch_bounds__(kChunkThreads,
                             2) void chunk_sort_kernel(const __grid_constant__ Partition partition,
                                                       const __grid_constant__ Sampler sampler,
                                                       Divisor chunks) {
  constexpr int kCapacity = kChunkThreads * kEach;
  constexpr int kRadixBits = 5;
  using BlockSort = cub::BlockRadixSort<uint32_t, kChunkThreads, kEach, cub::NullType, kRadixBits>;
  __shared__ union {
    typename BlockSort::TempStorage sort;
    uint32_t keys[kCapacity];
  } shared;

  pdl_launch_dependents();
  const Plan& plan = partition.plan;
  int index = blockIdx.x;
  const int chunk = chunks.take_remainder(index);
  const int first = chunk * plan.chunk_samples;
  const int count = min(plan.chunk_samples, plan.sizes.level_samples - first);
  const int64_t first_record = int64_t{index} * plan.sizes.level_samples + first;
  auto* records = static_cast<Record<float>*>(partition.records) + first_record;
  const int level_index = partition.level_count.take_remainder(index);
  const Partition::Table table = partition.table(index);

  const Level* levels = stage_levels<Pass::backward>(partition.levels);
  const uint32_t cells = cell_count(levels[level_index]);

  // Keys pass through shared memory, so that the loops that read samples need not be unrolled.
  uint32_t* own_keys = shared.keys + threadIdx.x;
#pragma unroll 1
  for (int batch = 0; batch < kEach; batch += kChunkBatch) {
    const auto place = [&](int i) -> int { return (batch + i) * kChunkThreads + threadIdx.x; };
    int indices[kChunkBatch];
#pragma unroll
    for (int i = 0; i < kChunkBatch; ++i) indices[i] = first + min(place(i), count - 1);
    Sample<float> samples[kChunkBatch];
    sampler.read(table, levels, level_index, indices, samples);
#pragma unroll
    for (int i = 0; i < kChunkBatch; ++i) {
      const uint32_t cell =
          place(i) < count ? cell_number(samples[i].cell, levels[level_index]) : cells;
      shared.keys[place(i)] = cell << kChunkPlaceBits | place(i);
    }
  }
  uint32_t keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) keys[i] = own_keys[i * kChunkThreads];
  __syncthreads();
  BlockSort(shared.sort)
      .SortBlockedToStriped(keys, kChunkPlaceBits, kChunkPlaceBits + 32 - __clz(cells));
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) own_keys[i * kChunkThreads] = keys[i];
  __syncthreads();

#pragma unroll 1
  for (int batch = 0; batch < kEach; batch += kChunkBatch) {
    const auto key = [&](int i) { return own_keys[(batch + i) * kChunkThreads]; };
    if (key(0) >> kChunkPlaceBits == cells) break;
    int indices[kChunkBatch];
#pragma unroll
    for (int i = 0; i < kChunkBatch; ++i) {
      indices[i] = first + min(key(i) % kMaxChunkSamples, count - 1);
    }
    Sample<float> samples[kChunkBatch];
    sampler.read(table, levels, level_index, indices, samples);
#pragma unroll
    for (int i = 0; i < kChunkBatch; ++i) {
      if (key(i) >> kChunkPlaceBits == cells) continue;
      records[(batch + i) * kChunkThreads + threadIdx.x] =
          make_record(samples[i], sampler.source(indices[i]));
    }
  }

  if (!are_in_order(levels, plan.sizes.levels)) {
#pragma unroll 1
    for (int place = threadIdx.x; place < count; place += kChunkThreads) {
      partition.keys[first_record + place] = shared.keys[place] >> kChunkPlaceBits;
    }
    return;
  }
  auto* offsets = static_cast<uint16_t*>(partition.offsets) + chunk * plan.chunk_offsets +
                  partition.first_offset(index, level_index, levels[level_index]);
  constexpr int kFirstStep = kChunkThreads * (kEach >= 16 ? 16 : kEach >= 8 ? 8 : 4);
#pragma unroll 4
  for (uint32_t cell = threadIdx.x; cell <= cells; cell += kChunkThreads) {
    offsets[cell] = count_less(shared.keys, kCapacity, kFirstStep, cell << kChunkPlaceBits);
  }
}

template <class Sampler, int kEach = kChunkBatch>
void sort_chunks(const Partition& partition, const Sampler& sampler, cudaStream_t stream) {
  if constexpr (kChunkThreads * kEach < kMaxChunkSamples) {
    if (partition.plan.chunk_samples > kChunkThreads * kEach) {
      return sort_chunks<Sampler, kEach + kChunkBatch>(partition, sampler, stream);
    }
  }
  const unsigned blocks = partition.tables * partition.plan.sizes.levels * partition.plan.chunks;
  launch_kernel(chunk_sort_kernel<kEach, Sampler>, Grid(blocks, kChunkThreads, 0, stream),
                partition, sampler, Divisor(partition.plan.chunks));
}

}  // namespace warpgather::sorted_scatter
