// Copies from global to shared memory that do not pass through registers. Before architecture 8.0
// they are ordinary loads and stores.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "cuda/runtime.h"

namespace warpgather {

// For instructions that name shared memory.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <int kBytes = kVecBytes>
__device__ __forceinline__ void copy_async(void* target, const void* source) {
  __pipeline_memcpy_async(target, source, kBytes);
}

// A vector, if it is wanted, with no branch. One that is not stored arrives as zeros.
__device__ __forceinline__ void copy_async_if(void* target, const void* source, bool is_wanted,
                                              bool is_stored) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred wanted, absent;\n"
      "setp.ne.u32 wanted, %2, 0;\n"
      "setp.eq.u32 absent, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, absent;}"
      :
      : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)),
        "r"(static_cast<uint32_t>(is_wanted)), "r"(static_cast<uint32_t>(is_stored)));
#else
  if (is_wanted) {
    *static_cast<uint4*>(target) = is_stored ? __ldg(static_cast<const uint4*>(source)) : uint4{};
  }
#endif
}

// Only for this thread's copies, so a barrier must follow before another thread reads them.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

// Bulk copies (TMA), from architecture 9.0 on, and the mbarrier that counts their bytes. One thread
// calls `expect` once and starts the copies. After a barrier, any thread can wait for them.
class BulkCopies {
 public:
  __device__ __forceinline__ explicit BulkCopies(uint64_t& shared_mbarrier)
      : mbarrier_(shared_address(&shared_mbarrier)) {}

  __device__ __forceinline__ void expect(int bytes) const {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;\n"
        "fence.proxy.async.shared::cta;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        :
        : "r"(mbarrier_), "r"(bytes)
        : "memory");
  }

  // Whole, aligned vectors.
  __device__ __forceinline__ void start(void* target, const void* source, int bytes) const {
    asm volatile(
    // On architecture 12.0 a copy to the cluster's memory is a system call, for which the driver
    // sets gigabytes aside. One to the block's needs PTX 8.6, as 12.0 itself does.
#if CUDART_VERSION >= 12080
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#else
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#endif
        :
        : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(mbarrier_)
        : "memory");
  }

  __device__ __forceinline__ void wait() const {
    uint32_t has_arrived = 0;
    while (!has_arrived) {
      asm volatile(
          "{.reg .pred p;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;\n"
          "selp.u32 %0, 1, 0, p;}"
          : "=r"(has_arrived)
          : "r"(mbarrier_)
          : "memory");
    }
  }

 private:
  uint32_t mbarrier_;
};

}  // namespace warpgather
