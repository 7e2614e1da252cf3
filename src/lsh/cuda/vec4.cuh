// Reads rows of any dtype and layout, four channels at a time.
#pragma once

#include "cuda/vec.cuh"
#include "lsh/cuda/kernels.h"

namespace warpgather::lsh {

// What the kernel before touched last is still in the L2 cache, and the next begins at the front.
__device__ __forceinline__ uint32_t block_from_the_end() {
  return gridDim.x - 1 - blockIdx.x;
}

// With the whole Vec4 in one instruction.
template <class T>
__device__ __forceinline__ Vec4<T> read_whole(const Vec4<T>* source) {
  if constexpr (sizeof(T) == 2) {
    return __builtin_bit_cast(Vec4<T>, *reinterpret_cast<const uint2*>(source));
  } else {
    return *source;
  }
}

template <class Real, class T>
__device__ __forceinline__ Vec4<Real> widened(const Vec4<T>& stored) {
  Vec4<Real> vec4;
#pragma unroll
  for (int i = 0; i < kVec4Size; ++i) {
    if constexpr (sizeof(T) == 2) {
      vec4.at[i] = Vec<T, kVec4Size>{__builtin_bit_cast(uint2, stored)}[i];
    } else {
      vec4.at[i] = static_cast<Real>(stored.at[i]);
    }
  }
  return vec4;
}

// Zeros past the row's end.
template <class T, bool kIsAligned>
__device__ __forceinline__ Vec4<T> read_stored(const Vec4Rows& source, int64_t row, int vec4) {
  const T* first = static_cast<const T*>(source.rows.data) + row +
                   (vec4 >> source.slice_shift) * source.slice_stride +
                   (vec4 & ((1 << source.slice_shift) - 1)) * kVec4Size;
  const int left = source.rows.channels - vec4 * kVec4Size;
  Vec4<T> stored{};
  if constexpr (kIsAligned) {
    if (left > 0) stored = read_whole(reinterpret_cast<const Vec4<T>*>(first));
  } else {
#pragma unroll
    for (int i = 0; i < kVec4Size; ++i) {
      if (i < left) stored.at[i] = first[i * source.rows.channel_stride];
    }
  }
  return stored;
}

// Calls `body(read)` with the fastest `read(row, vec4)` for the source, which is stored as T.
template <class T, class Body>
__device__ __forceinline__ void with_reader(const Vec4Rows& source, const Body& body) {
  if (source.is_aligned) {
    body([&](int64_t row, int vec4) { return read_stored<T, true>(source, row, vec4); });
  } else {
    body([&](int64_t row, int vec4) { return read_stored<T, false>(source, row, vec4); });
  }
}

// Vec4s `step` apart, whose loads are all in flight at once.
template <class Real, int kVec4s>
__device__ __forceinline__ void read_vec4s(const Vec4Rows& source, int64_t row, int first, int step,
                                           Vec4<Real> (&vec4s)[kVec4s]) {
  with_stored_type<Real>(source.rows.dtype, [&]<class T>() {
    with_reader<T>(source, [&](const auto& read) {
      Vec4<T> stored[kVec4s];
#pragma unroll
      for (int i = 0; i < kVec4s; ++i) stored[i] = read(row, first + i * step);
#pragma unroll
      for (int i = 0; i < kVec4s; ++i) vec4s[i] = widened<Real>(stored[i]);
    });
  });
}

}  // namespace warpgather::lsh
