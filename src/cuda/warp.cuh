// How the threads of a warp or a block exchange values: staging, shuffles and named barriers.
#pragma once

#include <cstring>
#include <cuda/std/functional>
#include <type_traits>

#include "cuda/runtime.h"

namespace warpgather {

// Unlike a division, this tells the compiler that all lanes agree, and so that they stay together.
__device__ __forceinline__ int warp_in_block() {
  return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
}

// Each lane stages an item in shared memory, from where it is broadcast to its group of `kLanes`
// lanes. That moves 16 bytes in an instruction, where a shuffle moves 4.
template <class Item, int kLanes>
class WarpStaging {
  using Word = std::conditional_t<sizeof(Item) % 16 == 0, uint4,
                                  std::conditional_t<sizeof(Item) % 8 == 0, uint2, uint32_t>>;
  static constexpr int kWords = sizeof(Item) / sizeof(Word);
  // A gap after every eight lanes avoids bank conflicts between the groups.
  static constexpr int kSlots = kWarpSize + kWarpSize / 8;

 public:
  __host__ __device__ static constexpr int bytes(int threads) {
    return threads / kWarpSize * kSlots * sizeof(Item);
  }

  __device__ __forceinline__ explicit WarpStaging(void* shared) {
    const uint32_t first = threadIdx.x % kWarpSize / kLanes * kLanes;
    group_ =
        static_cast<Word*>(shared) + threadIdx.x / kWarpSize * kSlots * kWords + first + first / 8;
  }

  // In the memory of another, whose items are as large.
  template <class Other>
    requires(sizeof(Other) == sizeof(Item))
  __device__ __forceinline__ explicit WarpStaging(const WarpStaging<Other, kLanes>& other)
      : group_(other.group_) {}

  // Called by the whole warp.
  __device__ __forceinline__ void stage(const Item& item) const {
    __syncwarp();
    write(threadIdx.x % kLanes, item);
    __syncwarp();
  }

  __device__ __forceinline__ void write(int lane, const Item& item) const {
    Word words[kWords];
    memcpy(words, &item, sizeof(item));
#pragma unroll
    for (int i = 0; i < kWords; ++i) group_[i * kSlots + lane] = words[i];
  }

  __device__ __forceinline__ Item read(int lane) const {
    Word words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = group_[i * kSlots + lane];
    Item item;
    memcpy(&item, words, sizeof(item));
    return item;
  }

 private:
  template <class, int>
  friend class WarpStaging;

  Word* group_;
};

// Waits for `kThreads` threads, in whole warps, which may be at different places in the code.
template <int kBarrier, int kThreads>
__device__ __forceinline__ void named_barrier() {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" : : "n"(kBarrier), "n"(kThreads) : "memory");
}

// The value of the lane that is `apart` from this one. A struct can have an overload of its own.
template <class T>
__device__ __forceinline__ T exchange(T value, int apart) {
  return __shfl_xor_sync(kWholeWarp, value, apart);
}

using Plus = cuda::std::plus<>;

// A butterfly reduction, by the whole warp. Each group of `lanes` adjacent lanes combines the
// values of those that are a multiple of `stride` apart, and all of them get the result. Both
// counts are powers of two. Several values are reduced side by side, so that their shuffles
// overlap.
template <class T, int kCount, class Combine = Plus>
__device__ __forceinline__ void warp_reduce_each(T (&values)[kCount], int lanes, int stride = 1,
                                                 const Combine& combine = {}) {
#pragma unroll 1
  for (int apart = stride; apart < lanes; apart *= 2) {
#pragma unroll
    for (T& value : values) value = combine(value, exchange(value, apart));
  }
}

template <class T, class Combine = Plus>
__device__ __forceinline__ T warp_reduce(T value, int lanes, int stride = 1,
                                         const Combine& combine = {}) {
  T values[] = {value};
  warp_reduce_each(values, lanes, stride, combine);
  return values[0];
}

// The same, unrolled.
template <int kLanes, int kStride = 1, class T, class Combine = Plus>
__device__ __forceinline__ T warp_reduce(T value, const Combine& combine = {}) {
#pragma unroll
  for (int apart = kStride; apart < kLanes; apart *= 2)
    value = combine(value, exchange(value, apart));
  return value;
}

__device__ __forceinline__ int warp_max(int number) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, number);
#else
  return warp_reduce<kWarpSize>(number, [](int a, int b) { return max(a, b); });
#endif
}

// Two sums over two lanes that are `apart`, in one shuffle: the lower lane gets that of `lower`,
// and the upper lane that of `upper`.
template <class Real>
__device__ __forceinline__ Real reduce_scatter(Real lower, Real upper, int apart) {
  const bool is_upper = (threadIdx.x & apart) != 0;
  return (is_upper ? upper : lower) + exchange(is_upper ? lower : upper, apart);
}

}  // namespace warpgather
