// Reads rows of any dtype and layout, kQuad channels at a time.
#pragma once

#include "common/cuda/packet.cuh"
#include "lsh/cuda_kernels.h"

namespace warpgather::lsh {

// What the kernel before touched last is still in the L2 cache, and the next begins at the front.
__device__ __forceinline__ uint32_t block_from_the_end() {
  return gridDim.x - 1 - blockIdx.x;
}

template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  T at[kQuad];

  __device__ __forceinline__ Quad& operator+=(const Quad& other) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) at[i] += other.at[i];
    return *this;
  }
};

// With the whole quad in one instruction.
template <class T>
__device__ __forceinline__ Quad<T> read_whole(const Quad<T>* source) {
  if constexpr (sizeof(T) == 2) {
    return __builtin_bit_cast(Quad<T>, *reinterpret_cast<const uint2*>(source));
  } else {
    return *source;
  }
}

template <class Real, class T>
__device__ __forceinline__ Quad<Real> widened(const Quad<T>& stored) {
  Quad<Real> quad;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if constexpr (sizeof(T) == 2) {
      quad.at[i] = Packet<T, kQuad>{__builtin_bit_cast(uint2, stored)}[i];
    } else {
      quad.at[i] = static_cast<Real>(stored.at[i]);
    }
  }
  return quad;
}

// Zeros past the row's end.
template <class T, bool kIsAligned>
__device__ __forceinline__ Quad<T> read_stored(const QuadRows& source, int64_t row, int quad) {
  const T* first = static_cast<const T*>(source.rows.data) + row +
                   (quad >> source.slice_shift) * source.slice_stride +
                   (quad & ((1 << source.slice_shift) - 1)) * kQuad;
  const int left = source.rows.channels - quad * kQuad;
  Quad<T> stored{};
  if constexpr (kIsAligned) {
    if (left > 0) stored = read_whole(reinterpret_cast<const Quad<T>*>(first));
  } else {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < left) stored.at[i] = first[i * source.rows.channel_stride];
    }
  }
  return stored;
}

// Calls `body(read)` with the fastest `read(row, quad)` for the source, which is stored as T.
template <class T, class Body>
__device__ __forceinline__ void with_reader(const QuadRows& source, const Body& body) {
  if (source.is_aligned) {
    body([&](int64_t row, int quad) { return read_stored<T, true>(source, row, quad); });
  } else {
    body([&](int64_t row, int quad) { return read_stored<T, false>(source, row, quad); });
  }
}

// Quads `step` apart, whose loads are all in flight at once.
template <class Real, int kQuads>
__device__ __forceinline__ void read_quads(const QuadRows& source, int64_t row, int first, int step,
                                           Quad<Real> (&quads)[kQuads]) {
  with_stored_type<Real>(source.rows.dtype, [&]<class T>() {
    with_reader<T>(source, [&](const auto& read) {
      Quad<T> stored[kQuads];
#pragma unroll
      for (int i = 0; i < kQuads; ++i) stored[i] = read(row, first + i * step);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) quads[i] = widened<Real>(stored[i]);
    });
  });
}

}  // namespace warpgather::lsh
