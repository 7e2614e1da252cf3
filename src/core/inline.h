#pragma once

#include <cstdint>

// Marks a function that CPU and CUDA kernels share. It must always be inlined: CPU kernels are
// compiled once per instruction set, and the linker would keep just one out-of-line copy, perhaps
// one that the processor cannot run.
#ifdef __CUDACC__
#define WARPGATHER_INLINE __host__ __device__ __forceinline__
#else
#define WARPGATHER_INLINE inline __attribute__((always_inline))
#endif

namespace warpgather {

template <class Int>
WARPGATHER_INLINE constexpr Int smaller(Int a, Int b) {
  return a < b ? a : b;
}

WARPGATHER_INLINE constexpr int64_t ceil_div(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

WARPGATHER_INLINE constexpr int64_t round_up(int64_t count, int64_t step) {
  return ceil_div(count, step) * step;
}

WARPGATHER_INLINE bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace warpgather
