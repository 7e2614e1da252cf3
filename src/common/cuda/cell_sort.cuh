// A block's counting sort of bilinear samples by cell, line by line, in shared memory.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/bilinear.h"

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
  __device__ __forceinline__ int sort(const Cell<Real> (&cells)[kEach],
                                      const Real (&weights)[kEach], const int (&sources)[kEach]) {
    Counts& own_counts = reinterpret_cast<Counts*>(counting_.bins)[threadIdx.x];
    own_counts = Counts{};
    __syncthreads();
    int places[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      places[i] = cells[i].inside != 0 ? atomicAdd(&counting_.bins[bin_of(cells[i])], 1) : 0;
    }
    __syncthreads();
    Counts counts = own_counts;
    int total = 0;
    Scan(counting_.scan).ExclusiveSum(counts.at, counts.at, total);
    own_counts = counts;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) places[i] += counting_.bins[bin_of(cells[i])];
    __syncthreads();  // The sorted samples overwrite the bins.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (cells[i].inside == 0) continue;
      samples_[places[i]] = {cells[i].row, line_weights(cells[i].fx, cells[i].fy, weights[i])};
      tags_[places[i]] = sources[i] << kCorners | cells[i].inside;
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

  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct alignas(16) Counts {
    int at[kBins / kThreads];
  };

  struct Counting {
    alignas(16) int bins[kBins];
    typename Scan::TempStorage scan;
  };

  __device__ __forceinline__ static int bin_of(const Cell<Real>& cell) {
    return (cell.y + 1U) % kBinLines * kBinColumns + (cell.x + 1U) % kBinColumns;
  }

  union {
    Counting counting_;
    SortedSample<Real> samples_[kCapacity];
  };
  uint16_t tags_[kCapacity];
};

}  // namespace warpgather
