// Moves a contiguous stretch between global and shared memory, 16 bytes at a time at any
// alignment: the shared copy begins at the same place within a packet as the global one.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>
#include <type_traits>

#include "common/cuda/runtime.h"

namespace warpgather::max_pool2d {

template <class T>
class Stretch {
 public:
  using Element = std::remove_const_t<T>;

  // `room` is aligned, and a packet longer than the elements.
  __device__ __forceinline__ Stretch(T* global, int count, char* room)
      : global_(global),
        shared_(reinterpret_cast<Element*>(room + misalignment(global))),
        count_(count) {}

  __device__ __forceinline__ Element* shared() const { return shared_; }

  // By the whole block, which must then call `wait_for_stretches`.
  __device__ __forceinline__ void fetch() const {
    copy(shared_, global_,
         [](void* to, const void* from) { __pipeline_memcpy_async(to, from, kPacketBytes); });
  }

  __device__ __forceinline__ void write_back() const {
    copy(global_, shared_, [](void* to, const void* from) {
      *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
    });
  }

 private:
  static constexpr int kPacket = kPacketBytes / sizeof(T);

  __device__ __forceinline__ static int misalignment(const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % kPacketBytes;
  }

  template <class CopyPacket>
  __device__ __forceinline__ void copy(Element* to, const Element* from,
                                       const CopyPacket& copy_packet) const {
    const int before = misalignment(global_) / sizeof(T);
    const int head = min((kPacket - before) % kPacket, count_);
    const int tail = head + (count_ - head) / kPacket * kPacket;
    const int thread = threadIdx.x;
#pragma unroll 4
    for (int i = head + thread * kPacket; i < tail; i += blockDim.x * kPacket) {
      copy_packet(to + i, from + i);
    }
    const int loose = thread < head ? thread : tail + thread - head;
    if (loose < count_) to[loose] = from[loose];
  }

  T* global_;
  Element* shared_;
  int count_;
};

__device__ __forceinline__ void wait_for_stretches() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace warpgather::max_pool2d
