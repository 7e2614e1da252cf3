// Moves contiguous spans between global and shared memory, in whole vectors at any alignment:
// the shared copy begins at the same place within a cache line as the global one.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/async_copy.cuh"
#include "max_pool2d/cuda/kernels.h"

namespace warpgather::max_pool2d {

template <class T>
class SharedSpan {
 public:
  using Element = std::remove_const_t<T>;

  // `room` is aligned to a cache line, and a line longer than the elements.
  __device__ __forceinline__ SharedSpan(T* global, int count, char* room)
      : global_(global), count_(count) {
    before_ = reinterpret_cast<uintptr_t>(global) % kLineBytes / sizeof(T);
    shared_ = reinterpret_cast<Element*>(room) + before_;
    head_ = min(-before_ & (kVec - 1), count);
    tail_ = head_ + (count - head_) / kVec * kVec;
  }

  __device__ __forceinline__ Element* shared() const { return shared_; }
  __device__ __forceinline__ int vec_bytes() const { return (tail_ - head_) * sizeof(T); }

  __device__ __forceinline__ void fetch_ends() const { copy_ends(shared_, global_); }
  __device__ __forceinline__ void write_ends() const { copy_ends(global_, shared_); }

  // By one thread, from architecture 9.0 on.
  __device__ __forceinline__ void start_bulk_copy(const BulkCopies& copies) const {
    if (tail_ != head_) copies.start(shared_ + head_, global_ + head_, vec_bytes());
  }

  // By all threads.
  __device__ __forceinline__ void fetch_vecs() const {
    for_each_vec([&](int i) { copy_async(shared_ + i, global_ + i); });
  }

  __device__ __forceinline__ void write_vecs() const {
    for_each_vec([&](int i) {
      *reinterpret_cast<uint4*>(global_ + i) = *reinterpret_cast<const uint4*>(shared_ + i);
    });
  }

 private:
  static constexpr int kVec = kVecBytes / sizeof(T);

  // A warp takes whole cache lines.
  template <class Body>
  __device__ __forceinline__ void for_each_vec(const Body& body) const {
    const int step = blockDim.x * kVec;
    int i = threadIdx.x * kVec - before_;
    if (i < 0) i += step;
#pragma unroll 4
    for (; i < tail_; i += step) body(i);
  }

  // Together they have fewer elements than a warp has threads.
  __device__ __forceinline__ void copy_ends(Element* to, const Element* from) const {
    const int thread = threadIdx.x;
    const int index = thread < head_ ? thread : tail_ + thread - head_;
    if (index < count_) to[index] = from[index];
  }

  T* global_;
  Element* shared_;
  int count_;
  int before_;  // In its first cache line.
  int head_;    // The whole vectors lie between these.
  int tail_;
};

// By the whole block, once. The spans have arrived when it returns.
template <class... Spans>
__device__ __forceinline__ void fetch(const Spans&... spans) {
  (spans.fetch_vecs(), ...);
  (spans.fetch_ends(), ...);
  wait_for_copies();
  __syncthreads();
}

// The same by a bulk copy (TMA), where there is one. That leaves the load and store unit to the
// sliding windows, but takes a little longer.
template <class... Spans>
__device__ __forceinline__ void fetch_in_bulk(const Spans&... spans) {
#if __CUDA_ARCH__ >= 900
  __shared__ uint64_t mbarrier;
  const BulkCopies copies(mbarrier);
  if (threadIdx.x == 0) {
    copies.expect((spans.vec_bytes() + ...));
    (spans.start_bulk_copy(copies), ...);
  }
  (spans.fetch_ends(), ...);
  __syncthreads();
  copies.wait();
#else
  fetch(spans...);
#endif
}

// By the whole block, when it has filled them.
template <class... Spans>
__device__ __forceinline__ void write_back(const Spans&... spans) {
  __syncthreads();
  (spans.write_vecs(), ...);
  (spans.write_ends(), ...);
}

}  // namespace warpgather::max_pool2d
