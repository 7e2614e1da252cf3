// Sort::chunks: a block sorts one chunk in shared memory, and writes its records and offsets.
#pragma once

#include <cub/block/block_radix_sort.cuh>

#include "common/cuda/sorted_scatter/turn.cuh"

namespace warpgather::sorted_scatter {

// A thread has this many samples' loads in flight. Reading them again in sorted order is 5 to 15%
// faster, for the whole backward pass, than writing their records out of order.
inline constexpr int kChunkBatch = 4;

template <int kEach, class Sampler>
__global__ __launch_bounds__(kChunkThreads,
                             2) void chunk_sort_kernel(const __grid_constant__ Turn turn,
                                                       const __grid_constant__ Sampler sampler,
                                                       Divisor chunks) {
  constexpr int kCapacity = kChunkThreads * kEach;
  constexpr int kRadixBits = 5;
  using BlockSort = cub::BlockRadixSort<uint32_t, kChunkThreads, kEach, cub::NullType, kRadixBits>;
  using Sample = decltype(sampler.read({}, 0, 0));
  __shared__ union {
    typename BlockSort::TempStorage sort;
    uint32_t cells[kCapacity];
  } shared;

  const Plan& plan = turn.plan;
  int index = blockIdx.x;
  const int first = chunks.take_remainder(index) * plan.chunk_samples;
  const int count = min(plan.chunk_samples, plan.sizes.level_samples - first);
  auto* records =
      static_cast<Record<float>*>(turn.records) + int64_t{index} * plan.sizes.level_samples + first;
  const int level_index = turn.level_count.take_remainder(index);
  const Turn::Table table = turn.table(index);

  Sample samples[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int place = i * kChunkThreads + threadIdx.x;
    if (place < count) samples[i] = sampler.read(table, level_index, first + place);
  }
  const Level level = stage_levels(turn.levels)[level_index];
  const uint32_t cells = cell_count(level);
  uint32_t keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int place = i * kChunkThreads + threadIdx.x;
    const uint32_t cell = place < count ? cell_number(samples[i].cell_on(level), level) : cells;
    keys[i] = cell << kChunkPlaceBits | place;
  }
  BlockSort(shared.sort)
      .SortBlockedToStriped(keys, kChunkPlaceBits, kChunkPlaceBits + 32 - __clz(cells));
  __syncthreads();

#pragma unroll
  for (int batch = 0; batch < kEach; batch += kChunkBatch) {
    const auto sample_index = [&](int i) { return first + keys[i] % kMaxChunkSamples; };
#pragma unroll
    for (int i = batch; i < batch + kChunkBatch; ++i) {
      const uint32_t cell = keys[i] >> kChunkPlaceBits;
      shared.cells[i * kChunkThreads + threadIdx.x] = cell;
      samples[i] = cell < cells ? sampler.read(table, level_index, sample_index(i)) : Sample{};
    }
#pragma unroll
    for (int i = batch; i < batch + kChunkBatch; ++i) {
      if (keys[i] >> kChunkPlaceBits == cells) continue;
      records[i * kChunkThreads + threadIdx.x] =
          make_record<float>(samples[i], sampler.source(sample_index(i)), level);
    }
  }
  __syncthreads();

  auto* offsets = static_cast<uint16_t*>(turn.offsets) + int64_t{blockIdx.x} * plan.chunk_offsets;
  constexpr int kFirstStep = kChunkThreads * (kEach >= 16 ? 16 : kEach >= 8 ? 8 : 4);
#pragma unroll 4
  for (uint32_t cell = threadIdx.x; cell <= cells; cell += kChunkThreads) {
    offsets[cell] = count_less(shared.cells, kCapacity, kFirstStep, cell);
  }
}

template <class Sampler, int kEach = kChunkBatch>
void sort_chunks(const Turn& turn, const Sampler& sampler, cudaStream_t stream) {
  if constexpr (kChunkThreads * kEach < kMaxChunkSamples) {
    if (turn.plan.chunk_samples > kChunkThreads * kEach) {
      return sort_chunks<Sampler, kEach + kChunkBatch>(turn, sampler, stream);
    }
  }
  const unsigned blocks = turn.tables * turn.plan.sizes.levels * turn.plan.chunks;
  chunk_sort_kernel<kEach>
      <<<blocks, kChunkThreads, 0, stream>>>(turn, sampler, Divisor(turn.plan.chunks));
  check_launch();
}

}  // namespace warpgather::sorted_scatter
