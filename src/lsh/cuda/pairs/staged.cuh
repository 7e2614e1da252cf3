// Packed rows in shared memory, and how they get there.
#pragma once

#include "lsh/cuda/kernels.h"

namespace warpgather::lsh {

inline constexpr int kTileRows = 16;
inline constexpr int kPairWarps = kPairThreads / kWarpSize;

// The vectors of a row are swizzled by its number, so that eight rows have any one vector in eight
// different banks. Gaps between rows would do that too, but an asynchronous copy that moves the
// halves of a sector apart fetches the sector twice.
template <int kBytes>
struct SharedRows {
  std::byte* first;  // Aligned to 128 bytes.

  [[nodiscard]] __device__ __forceinline__ std::byte* vec(int row, int vec) const {
    return first + row * kBytes + (vec ^ (row & 7)) * kVecBytes;
  }

  // For instructions that name shared memory. `own` differs between lanes, `common` is known at
  // compile time, and they have no bit in common.
  [[nodiscard]] __device__ __forceinline__ uint32_t address(int row, int own, int common) const {
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(vec(row, own)));
    return (address ^ (common & 7) * kVecBytes) + (common & ~7) * kVecBytes;
  }
};

template <int kRowBytes>
struct Staged {
  SharedRows<kRowBytes> weights;
  SharedRows<kRowBytes> values;
  const int32_t* weight_exponents;
  const int32_t* term_exponents;  // Of a row's weights times its values.
};

// Of staged rows. A lane that would read past the last reads the last, so that nothing from another
// bucket is ever multiplied.
struct RowRange {
  int first;
  int last;

  [[nodiscard]] __device__ __forceinline__ int operator[](int index) const {
    return min(first + index, last);
  }
  [[nodiscard]] __device__ __forceinline__ bool has(int index) const {
    return first + index <= last;
  }
};

// Starts to copy a vector to shared memory, if it is wanted, with no branch. One that is not stored
// arrives as zeros.
__device__ __forceinline__ void start_copy(void* target, const void* source, bool is_wanted,
                                           bool is_stored) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred wanted, absent;\n"
      "setp.ne.u32 wanted, %2, 0;\n"
      "setp.eq.u32 absent, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, absent;}"
      :
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(target))),
        "l"(__cvta_generic_to_global(source)), "r"(static_cast<uint32_t>(is_wanted)),
        "r"(static_cast<uint32_t>(is_stored)));
#else
  if (is_wanted)
    *static_cast<uint4*>(target) = is_stored ? __ldg(static_cast<const uint4*>(source)) : uint4{};
#endif
}

// Of the whole block.
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
  __syncthreads();
}

}  // namespace warpgather::lsh
