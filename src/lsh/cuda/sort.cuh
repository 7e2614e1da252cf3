// A block's stable counting sort of tokens by bucket. Stable, so that sums have a fixed order.
#pragma once

#include <climits>
#include <cub/block/block_scan.cuh>

#include "cuda/warp.cuh"
#include "lsh/cuda/kernels.h"

namespace warpgather::lsh {

// The first `warps` warps each take a range of the tokens, with a counter for every bucket. The
// block calls `count`, then `set_start` for every bucket, then `place`.
class BucketSort {
 public:
  // The start of a bucket whose tokens are left out.
  static constexpr int32_t kDropped = INT_MIN;

  __device__ __forceinline__ BucketSort(const int32_t* ids, int32_t tokens, int32_t buckets,
                                        int warps, int32_t* counters)
      : ids_(ids), buckets_(buckets), warps_(warps), counters_(counters) {
    const int warp = warp_in_block();
    const int32_t each = (tokens + warps * kWarpSize - 1) / (warps * kWarpSize) * kWarpSize;
    first_ = min(warp, warps) * each;
    end_ = min(first_ + each, tokens);
    own_ = counters + int64_t{min(warp, warps - 1)} * buckets;
    read(first_, held_);
  }

  // Also calls `seen(token, bucket)` for each token that has a bucket, after a barrier.
  template <class Seen>
  __device__ __forceinline__ void count(const Seen& seen) const {
    for (uint32_t i = threadIdx.x; i < warps_ * buckets_; i += kSortThreads) counters_[i] = 0;
    __syncthreads();
    for_own_tokens([&](int32_t token, int32_t bucket) {
      if (bucket == kNoBucket) return;
      atomicAdd(own_ + bucket, 1);
      seen(token, bucket);
    });
    __syncthreads();
  }

  [[nodiscard]] __device__ __forceinline__ int32_t size(int32_t bucket) const {
    int32_t total = 0;
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) {
      if (warp < warps_) total += counters_[warp * buckets_ + bucket];
    }
    return total;
  }

  __device__ __forceinline__ void set_start(int32_t bucket, int32_t start) const {
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) {
      if (warp >= warps_) continue;
      int32_t& counter = counters_[warp * buckets_ + bucket];
      const int32_t count = counter;
      counter = start;
      start += count;
    }
  }

  // Calls `put(place, token, bucket)`, between two barriers.
  template <class Put>
  __device__ __forceinline__ void place(const Put& put) const {
    __syncthreads();
    const int bits = 32 - __clz(buckets_ - 1);
    const uint32_t lanes_before = (1U << threadIdx.x % kWarpSize) - 1;
    for_own_tokens([&](int32_t token, int32_t bucket) {
      const bool counts = bucket != kNoBucket;
      const int32_t start = counts ? own_[bucket] : kDropped;
      const uint32_t peers = lanes_in_bucket(bucket, bits);
      const int32_t place = start + __popc(peers & lanes_before);
      __syncwarp();
      if (counts && (peers & lanes_before) == 0) own_[bucket] = start + __popc(peers);
      __syncwarp();
      if (place >= 0) put(place, token, bucket);
    });
    __syncthreads();
  }

 private:
  static constexpr int kMostWarps = kSortThreads / kWarpSize;
  static constexpr int kInFlight = 16;

  // __match_any_sync takes 62 cycles of a multiprocessor on an H100.
  __device__ __forceinline__ static uint32_t lanes_in_bucket(int32_t bucket, int bits) {
    constexpr int kAtOnce = 9;
    uint32_t strangers = __ballot_sync(kWholeWarp, bucket == kNoBucket);
    const auto compare = [&](int first_bit) {
#pragma unroll
      for (int bit = 0; bit < kAtOnce; ++bit) {
        uint32_t different;
        asm volatile(
            "{.reg .pred is_set;\n"
            "setp.ne.u32 is_set, %1, 0;\n"
            "vote.sync.ballot.b32 %0, is_set, 0xffffffff;\n"
            "@is_set not.b32 %0, %0;}"
            : "=r"(different)
            : "r"(bucket >> first_bit & 1 << bit));
        strangers |= different;
      }
    };
    compare(0);
#pragma unroll 1
    for (int done = kAtOnce; done < bits; done += kAtOnce) compare(done);
    return ~strangers;
  }

  __device__ __forceinline__ void read(int32_t base, int32_t (&buckets)[kInFlight]) const {
    const int32_t first = base + threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      buckets[i] = i * kWarpSize < end_ - first ? __ldg(ids_ + first + i * kWarpSize) : kNoBucket;
    }
  }

  // The whole warp calls `body`, with kNoBucket past the end.
  template <class Body>
  __device__ __forceinline__ void for_own_tokens(const Body& body) const {
    int32_t buckets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) buckets[i] = held_[i];
#pragma unroll 1
    for (int32_t base = first_; base < end_; base += kInFlight * kWarpSize) {
      if (base != first_) read(base, buckets);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i % 4 == 0 && base + i * kWarpSize >= end_) break;
        body(base + i * kWarpSize + threadIdx.x % kWarpSize, buckets[i]);
      }
    }
  }

  const int32_t* ids_;
  uint32_t buckets_;
  int warps_;
  int32_t* counters_;
  int32_t* own_;
  int32_t first_;
  int32_t end_;
  int32_t held_[kInFlight];  // The buckets of the first tokens, which for a chunk may be all.
};

// Calls `use(index, sum of the earlier ones, size_of(index))` for each index, and returns the
// total.
template <class Size, class SizeOf, class Use>
__device__ __forceinline__ Size scan_sizes(int32_t count, const SizeOf& size_of, const Use& use) {
  using Scan = cub::BlockScan<Size, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  Size total = 0;
  for (int32_t base = 0; base < count; base += kSortThreads) {
    const int32_t index = base + threadIdx.x;
    const Size size = index < count ? size_of(index) : 0;
    Size before = 0;
    Size added = 0;
    Scan(storage).ExclusiveSum(size, before, added);
    if (index < count) use(index, total + before, size);
    total += added;
    __syncthreads();
  }
  return total;
}

}  // namespace warpgather::lsh
