// Packed rows in shared memory.
#pragma once

#include "cuda/async_copy.cuh"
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
    const uint32_t address = shared_address(vec(row, own));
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

}  // namespace warpgather::lsh
