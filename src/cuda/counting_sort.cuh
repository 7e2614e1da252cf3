// Where a block's items go if they are sorted by bin. The order within a bin is left to chance.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/warp.cuh"

namespace warpgather {

// Lives in shared memory, which is free for the sorted items once `place` returns. It is run by the
// first `kThreads` of a block; any others do not wait for it.
template <int kThreads, int kBins>
class CountingSort {
 public:
  // Turns each of this thread's bins into a place, and returns how many items there are. A negative
  // bin is no item, and stays as it is. Each bin is padded to a multiple of `kMultiple`.
  template <int kMultiple = 1, int kEach>
  __device__ __forceinline__ int place(int (&bins)[kEach]) {
    clear();
    int ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) ranks[i] = bins[i] >= 0 ? take(bins[i]) : 0;
    synchronise();
    const int total = scan<kMultiple>();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (bins[i] >= 0) bins[i] = counts_[bins[i]] + ranks[i];
    }
    synchronise();
    return total;
  }

  // For more items than the threads can hold, these are the steps: clear, take a place for each
  // item, synchronise, scan, and take each item's place again.
  __device__ __forceinline__ void clear() {
    own_counts() = Counts{};
    synchronise();
  }

  __device__ __forceinline__ int take(int bin) { return atomicAdd(&counts_[bin], 1); }

  // Turns the counts into each bin's first place, and returns their total.
  template <int kMultiple = 1>
  __device__ __forceinline__ int scan() {
    Counts counts = own_counts();
    int own_total = 0;
#pragma unroll
    for (int& count : counts.at) {
      const int padded = (count + kMultiple - 1) & -kMultiple;
      count = own_total;
      own_total += padded;
    }
    int total = 0;
    const int first = sum_before(own_total, total);
#pragma unroll
    for (int& count : counts.at) count += first;
    own_counts() = counts;
    synchronise();
    return total;
  }

  // A bin's count, or after the scan its next place.
  __device__ __forceinline__ int operator[](int bin) const { return counts_[bin]; }

  __device__ __forceinline__ static void synchronise() { named_barrier<1, kThreads>(); }

 private:
  static constexpr int kWarps = kThreads / kWarpSize;
  using Scan = cub::WarpScan<int>;

  struct alignas(kBins >= 4 * kThreads ? 16 : 4) Counts {
    int at[kBins / kThreads];
  };
  static_assert(sizeof(Counts) * kThreads == sizeof(int) * kBins);

  __device__ __forceinline__ Counts& own_counts() {
    return reinterpret_cast<Counts*>(counts_)[threadIdx.x];
  }

  // cub::BlockScan would wait for the whole block.
  __device__ __forceinline__ int sum_before(int own, int& total) {
    const int warp = threadIdx.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    int lanes_before = 0;
    int warp_total = 0;
    Scan(scans_[warp]).ExclusiveSum(own, lanes_before, warp_total);
    if (lane == 0) warp_totals_[warp] = warp_total;
    synchronise();
    int warps_before = 0;
    Scan(scans_[warp]).ExclusiveSum(lane < kWarps ? warp_totals_[lane] : 0, warps_before, total);
    return lanes_before + __shfl_sync(kWholeWarp, warps_before, warp);
  }

  alignas(16) int counts_[kBins];
  int warp_totals_[kWarps];
  typename Scan::TempStorage scans_[kWarps];
};

}  // namespace warpgather
