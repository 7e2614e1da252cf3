// Vector loads and stores, which convert between stored types and the type that is computed in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/dtype.h"
#include "core/pair.h"
#include "cuda/runtime.h"

namespace warpgather {

template <class T>
__device__ __forceinline__ RealFor<T> widen(T stored) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(stored)));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(static_cast<uint32_t>(stored) << 16);
  } else {
    return stored;
  }
}

template <class T>
__device__ __forceinline__ T narrow(RealFor<T> real) {
  if constexpr (std::is_same_v<T, Float16>) {
    return T{__half_as_ushort(__float2half_rn(real))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return T{__bfloat16_as_ushort(__float2bfloat16_rn(real))};
  } else {
    return real;
  }
}

// `kWidth` adjacent elements that move in one instruction. They are held as whole words, so that
// 16-bit elements share a register until they are used.
template <class T, int kWidth>
struct Vec {
  using Real = RealFor<T>;
  static constexpr int kBytes = sizeof(T) * kWidth;
  using Words = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

  Words words{};

  __device__ __forceinline__ static Vec read(const void* source) {
    return {__ldg(static_cast<const Words*>(source))};
  }

  // The compiler holds read-only loads back until few are in flight. This one stays ahead of a
  // __syncwarp that follows.
  __device__ __forceinline__ static Vec read_now(const void* source) {
    __builtin_assume(__isGlobal(source));
    return {*static_cast<const Words*>(source)};
  }

  __device__ __forceinline__ static void write(void* target, const Real (&reals)[kWidth]) {
    T elements[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) elements[i] = narrow<T>(reals[i]);
    Words packed;
    memcpy(&packed, elements, kBytes);
    *static_cast<Words*>(target) = packed;
  }

  // `index` must be known at compile time.
  __device__ __forceinline__ Real operator[](int index) const {
    if constexpr (sizeof(T) == 2 && kWidth > 1) {
      uint32_t pairs[kWidth / 2];
      memcpy(pairs, &words, kBytes);
      const uint32_t pair = pairs[index / 2];
      if constexpr (std::is_same_v<T, BFloat16>) {
        return __uint_as_float(index % 2 == 0 ? pair << 16 : pair & 0xffff0000);
      } else {
        __half2 halves;
        memcpy(&halves, &pair, sizeof(pair));
        return index % 2 == 0 ? __low2float(halves) : __high2float(halves);
      }
    } else {
      T elements[kWidth];
      memcpy(elements, &words, kBytes);
      return widen(elements[index]);
    }
  }
};

// Four adjacent channels, as separate elements.
template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Vec4 {
  T at[kVec4Size];

  __device__ __forceinline__ Vec4& operator+=(const Vec4& other) {
#pragma unroll
    for (int i = 0; i < kVec4Size; ++i) at[i] += other.at[i];
    return *this;
  }
};

// `base` plus `index * stride` bytes, neither negative, in one instruction. Written in C++, or as
// mad.wide, it becomes three to five.
template <class T>
__device__ __forceinline__ T* offset_by(T* base, int32_t index, int32_t stride) {
  T* address;
  asm("{.reg .u32 low, high;\n"
      "mov.b64 {low, high}, %3;\n"
      "mad.lo.cc.u32 low, %1, %2, low;\n"
      "madc.hi.u32 high, %1, %2, high;\n"
      "mov.b64 %0, {low, high};}"
      : "=l"(address)
      : "r"(index), "r"(stride), "l"(base));
  return address;
}

// A vector of one row of a table, where `first` is that vector in row 0. If it does not exist, the
// result is zeros and nothing is read.
template <class RowVec>
__device__ __forceinline__ RowVec load_row(const void* first, int32_t row, int32_t row_bytes,
                                           bool exists, int skipped_bytes = 0) {
  const std::byte* address = offset_by(static_cast<const std::byte*>(first), row, row_bytes);
  RowVec vec;
  if (exists) vec = RowVec::read_now(address + skipped_bytes);
  return vec;
}

// A negative row does not exist.
template <class RowVec>
__device__ __forceinline__ RowVec load_row(const void* first, int32_t row, int32_t row_bytes) {
  return load_row<RowVec>(first, row, row_bytes, row >= 0);
}

// Keeps a value in a register, where the compiler would work it out again at each use.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Within a unit in the last place.
__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ double reciprocal(double x) {
  return 1 / x;
}

// Into the L2 cache.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Calls `body.template operator()<T>()` with the storage type of a tensor that is computed in
// `Real`. All threads take the same branch, which costs less than a kernel for each mix of dtypes.
template <class Real, class Body>
__device__ __forceinline__ void with_stored_type(DType dtype, const Body& body) {
  if (std::is_same_v<Real, double> || dtype == DType::float32) {
    body.template operator()<Real>();
  } else if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::bfloat16) {
      body.template operator()<BFloat16>();
    } else {
      body.template operator()<Float16>();
    }
  }
}

template <class T>
__device__ __forceinline__ RealFor<T> read_element(const void* data, int64_t index) {
  return Vec<T, 1>::read(static_cast<const T*>(data) + index)[0];
}

// At any alignment.
template <class T>
__device__ __forceinline__ Pair<RealFor<T>> read_pair(const void* data, int64_t index) {
  return {read_element<T>(data, 2 * index), read_element<T>(data, 2 * index + 1)};
}

template <class Real>
__device__ __forceinline__ Pair<Real> read_pair(const void* data, DType dtype, int64_t index) {
  Pair<Real> pair;
  with_stored_type<Real>(dtype, [&]<class T>() { pair = read_pair<T>(data, index); });
  return pair;
}

}  // namespace warpgather
