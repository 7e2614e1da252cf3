// Moves contiguous stretches between global and shared memory, in whole packets at any alignment:
// the shared copy begins at the same place within a cache line as the global one.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>
#include <type_traits>

#include "max_pool2d/cuda_kernels.h"

namespace warpgather::max_pool2d {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class T>
class Stretch {
 public:
  using Element = std::remove_const_t<T>;

  // `room` is aligned to a cache line, and a line longer than the elements.
  __device__ __forceinline__ Stretch(T* global, int count, char* room)
      : global_(global), count_(count) {
    before_ = reinterpret_cast<uintptr_t>(global) % kLineBytes / sizeof(T);
    shared_ = reinterpret_cast<Element*>(room) + before_;
    head_ = min(-before_ & (kPacket - 1), count);
    tail_ = head_ + (count - head_) / kPacket * kPacket;
  }

  __device__ __forceinline__ Element* shared() const { return shared_; }
  __device__ __forceinline__ int packet_bytes() const { return (tail_ - head_) * sizeof(T); }

  __device__ __forceinline__ void fetch_ends() const { copy_ends(shared_, global_); }
  __device__ __forceinline__ void write_ends() const { copy_ends(global_, shared_); }

  // By one thread, from architecture 9.0 on.
  __device__ __forceinline__ void order_packets(uint32_t barrier) const {
    if (tail_ == head_) return;
    asm volatile(
    // On architecture 12.0 a copy to the cluster's memory is a system call, for which the driver
    // sets gigabytes aside. One to the block's needs PTX 8.6, as 12.0 itself does.
#if CUDART_VERSION >= 12080
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#else
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#endif
        :
        : "r"(shared_address(shared_ + head_)), "l"(global_ + head_), "r"(packet_bytes()),
          "r"(barrier)
        : "memory");
  }

  // By all threads.
  __device__ __forceinline__ void fetch_packets() const {
    for_each_packet(
        [&](int i) { __pipeline_memcpy_async(shared_ + i, global_ + i, kPacketBytes); });
  }

  __device__ __forceinline__ void write_packets() const {
    for_each_packet([&](int i) {
      *reinterpret_cast<uint4*>(global_ + i) = *reinterpret_cast<const uint4*>(shared_ + i);
    });
  }

 private:
  static constexpr int kPacket = kPacketBytes / sizeof(T);

  // A warp takes whole cache lines.
  template <class Body>
  __device__ __forceinline__ void for_each_packet(const Body& body) const {
    const int step = blockDim.x * kPacket;
    int i = threadIdx.x * kPacket - before_;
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
  int head_;    // The whole packets lie between these.
  int tail_;
};

// By the whole block, once. The stretches have arrived when it returns.
template <class... Stretches>
__device__ __forceinline__ void fetch(const Stretches&... stretches) {
  (stretches.fetch_packets(), ...);
  __pipeline_commit();
  (stretches.fetch_ends(), ...);
  __pipeline_wait_prior(0);
  __syncthreads();
}

// The same by the copy engine, where there is one. That leaves the load and store unit to the
// walkers, but takes a little longer.
template <class... Stretches>
__device__ __forceinline__ void fetch_in_bulk(const Stretches&... stretches) {
#if __CUDA_ARCH__ >= 900
  __shared__ uint64_t arrival;
  const uint32_t barrier = shared_address(&arrival);
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;\n"
        "fence.proxy.async.shared::cta;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        :
        : "r"(barrier), "r"((stretches.packet_bytes() + ...))
        : "memory");
    (stretches.order_packets(barrier), ...);
  }
  (stretches.fetch_ends(), ...);
  __syncthreads();
  uint32_t has_arrived = 0;
  while (!has_arrived) {
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
        : "=r"(has_arrived)
        : "r"(barrier)
        : "memory");
  }
#else
  fetch(stretches...);
#endif
}

// By the whole block, when it has filled them.
template <class... Stretches>
__device__ __forceinline__ void write_back(const Stretches&... stretches) {
  __syncthreads();
  (stretches.write_packets(), ...);
  (stretches.write_ends(), ...);
}

}  // namespace warpgather::max_pool2d
