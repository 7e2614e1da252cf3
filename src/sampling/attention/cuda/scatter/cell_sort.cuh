// A block's counting sort of bilinear samples by cell, line by line, in shared memory.
#pragma once

#include "cuda/counting_sort.cuh"
#include "sampling/cuda/sample.cuh"

namespace warpgather {

template <class Real>
struct alignas(16) SortedSample {
  int32_t row;  // Of the cell's top left corner.
  LineWeights<Real> weights;
};

// Lives in shared memory. Each of `kThreads` threads brings `kEach` samples.
template <class Real, int kThreads, int kEach>
class alignas(16) CellSort {
 public:
  static constexpr int kCapacity = kThreads * kEach;
  static constexpr int kSources = 1 << (16 - kCorners);

  // Drops the skipped samples, and returns how many are left. A source, below kSources, is for the
  // caller to tell where a sample came from. No thread may still be reading the last results.
  __device__ __forceinline__ int sort(const Sample<Real> (&samples)[kEach],
                                      const int (&sources)[kEach]) {
    int places[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      places[i] = samples[i].cell.inside != 0 ? bin_of(samples[i].cell) : -1;
    }
    const int total = counting_.place(places);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (places[i] < 0) continue;
      const auto& [cell, weight] = samples[i];
      samples_[places[i]] = {cell.row, line_weights(cell.fx, cell.fy, weight)};
      tags_[places[i]] = sources[i] << kCorners | cell.inside;
    }
    __syncthreads();
    return total;
  }

  __device__ __forceinline__ SortedSample<Real> sample(int place) const { return samples_[place]; }
  __device__ __forceinline__ uint32_t source(int place) const { return tags_[place] >> kCorners; }
  __device__ __forceinline__ uint32_t inside(int place) const {
    return tags_[place] & ((1U << kCorners) - 1);
  }

 private:
  // Cells are counted in a window that wraps around, so the samples' extent need not be known.
  // Cells that share a bin may come out mixed, which costs time but changes no sum.
  static constexpr int kBinColumns = 64;
  static constexpr int kBinLines = 32;
  static constexpr int kBins = kBinColumns * kBinLines;

  __device__ __forceinline__ static int bin_of(const Cell<Real>& cell) {
    return (cell.y + 1U) % kBinLines * kBinColumns + (cell.x + 1U) % kBinColumns;
  }

  union {
    CountingSort<kThreads, kBins> counting_;
    SortedSample<Real> samples_[kCapacity];
  };
  uint16_t tags_[kCapacity];
};

}  // namespace warpgather
