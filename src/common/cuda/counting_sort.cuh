// Where a block's items go if they are sorted by bin. The order within a bin is left to chance.
#pragma once

#include <cub/block/block_scan.cuh>

namespace warpgather {

// Lives in shared memory, which is free for the sorted items once `place` returns.
template <int kThreads, int kBins>
class CountingSort {
 public:
  // Turns each of this thread's bins into a place, and returns how many items the block has. A
  // negative bin is no item, and stays as it is. Each bin is padded to a multiple of `kMultiple`.
  template <int kMultiple = 1, int kEach>
  __device__ __forceinline__ int place(int (&bins)[kEach]) {
    Counts& own_counts = reinterpret_cast<Counts*>(counts_)[threadIdx.x];
    own_counts = Counts{};
    __syncthreads();
    int ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) ranks[i] = bins[i] >= 0 ? atomicAdd(&counts_[bins[i]], 1) : 0;
    __syncthreads();
    Counts counts = own_counts;
#pragma unroll
    for (int& count : counts.at) count = (count + kMultiple - 1) & -kMultiple;
    int total = 0;
    Scan(scan_).ExclusiveSum(counts.at, counts.at, total);
    own_counts = counts;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (bins[i] >= 0) bins[i] = counts_[bins[i]] + ranks[i];
    }
    __syncthreads();
    return total;
  }

 private:
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct alignas(kBins >= 4 * kThreads ? 16 : 4) Counts {
    int at[kBins / kThreads];
  };
  static_assert(sizeof(Counts) * kThreads == sizeof(int) * kBins);

  alignas(16) int counts_[kBins];
  typename Scan::TempStorage scan_;
};

}  // namespace warpgather
