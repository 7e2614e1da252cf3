// Maxima with their positions. `earlier.then(later)` settles ties and NaN as the definition does.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/vec.cuh"
#include "cuda/warp.cuh"
#include "max_pool2d/cuda/kernels.h"

namespace warpgather::max_pool2d {

__device__ __forceinline__ int clamped(int value, Range range) {
  return max(range.first, min(value, range.last - 1));
}

template <class Real>
__device__ __forceinline__ bool beats(Real later, Real earlier) {
  return later > earlier || later != later;
}

__device__ __forceinline__ uint32_t blend(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}

// Words hold one float32 or two 16-bit elements. Returns all ones in each element that wins.
template <class T>
__device__ __forceinline__ uint32_t winning_halves(uint32_t later, uint32_t earlier) {
  uint32_t greater;
  uint32_t is_nan;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(greater) : "r"(later), "r"(earlier));
    asm("set.neu.u32.f16x2 %0, %1, %1;" : "=r"(is_nan) : "r"(later));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(greater) : "r"(later), "r"(earlier));
    asm("set.neu.u32.bf16x2 %0, %1, %1;" : "=r"(is_nan) : "r"(later));
#else
    const Vec<T, 2> a{earlier};
    const Vec<T, 2> b{later};
    greater = (b[0] > a[0] ? 0xffffU : 0) | (b[1] > a[1] ? 0xffff0000U : 0);
    is_nan = (isnan(b[0]) ? 0xffffU : 0) | (isnan(b[1]) ? 0xffff0000U : 0);
#endif
  }
  return greater | is_nan;
}

// The maxima' values alone, in three instructions for four. The maximum would prefer +0 to -0.
template <class T>
__device__ __forceinline__ uint32_t greater_halves(uint32_t later, uint32_t earlier) {
#if __CUDA_ARCH__ >= 900
  uint32_t maxima;
  uint32_t stays;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(maxima) : "r"(later), "r"(earlier));
    asm("set.le.u32.f16x2 %0, %1, %2;" : "=r"(stays) : "r"(later), "r"(earlier));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(maxima) : "r"(later), "r"(earlier));
    asm("set.le.u32.bf16x2 %0, %1, %2;" : "=r"(stays) : "r"(later), "r"(earlier));
  }
  return blend(stays, earlier, maxima);
#else
  return blend(winning_halves<T>(later, earlier), later, earlier);
#endif
}

// A position sits in the low byte of its element's part of a word; the rest is room for carries.
// The compiler drops all work on positions that are never stored.
template <class T, int kWords, bool kKeepsPositions>
struct ArgmaxVec {
  static constexpr uint32_t kEachElement = sizeof(T) == 2 ? 0x10001 : 1;
  static constexpr uint32_t kMinusInfinities = sizeof(T) == 4               ? 0xff800000
                                               : std::is_same_v<T, Float16> ? 0xfc00fc00
                                                                            : 0xff80ff80;
  static constexpr int kElements = kWords * 4 / sizeof(T);
  using Values = Vec<T, kElements>;

  uint32_t values[kWords];
  uint32_t positions[kWords];

  __device__ __forceinline__ static ArgmaxVec read(const T* source, uint32_t position) {
    const Values vec = Values::read(source);
    ArgmaxVec result = lowest(position);
    memcpy(result.values, &vec.words, Values::kBytes);
    return result;
  }

  __device__ __forceinline__ static ArgmaxVec lowest(uint32_t position) {
    ArgmaxVec result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      result.values[i] = kMinusInfinities;
      result.positions[i] = position * kEachElement;
    }
    return result;
  }

  __device__ __forceinline__ void write(T* output, uint8_t* position_bytes) const {
    typename Values::Words words;
    memcpy(&words, values, Values::kBytes);
    *reinterpret_cast<typename Values::Words*>(output) = words;
    if constexpr (kKeepsPositions) {
      uint32_t pairs[kWords / 2];
#pragma unroll
      for (int i = 0; i < kWords / 2; ++i) {
        pairs[i] =
            __byte_perm(positions[2 * i], positions[2 * i + 1], sizeof(T) == 2 ? 0x6420 : 0x40);
      }
      if constexpr (sizeof(T) == 4 && kWords == 4) {
        pairs[0] = __byte_perm(pairs[0], pairs[1], 0x5410);
      }
      typename Vec<uint8_t, kElements>::Words bytes;
      memcpy(&bytes, pairs, kElements);
      *reinterpret_cast<decltype(bytes)*>(position_bytes) = bytes;
    }
  }

  __device__ __forceinline__ ArgmaxVec then(const ArgmaxVec& later) const {
    ArgmaxVec result = *this;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2 && !kKeepsPositions) {
        result.values[i] = greater_halves<T>(later.values[i], values[i]);
      } else if constexpr (sizeof(T) == 2) {
        const uint32_t wins = winning_halves<T>(later.values[i], values[i]);
        result.values[i] = blend(wins, later.values[i], values[i]);
        result.positions[i] = blend(wins, later.positions[i], positions[i]);
      } else {
        const bool wins = beats(__uint_as_float(later.values[i]), __uint_as_float(values[i]));
        result.values[i] = wins ? later.values[i] : values[i];
        result.positions[i] = wins ? later.positions[i] : positions[i];
      }
    }
    return result;
  }

  // Modulo 256.
  __device__ __forceinline__ ArgmaxVec moved_by(int distance) const {
    ArgmaxVec result = *this;
#pragma unroll
    for (int i = 0; i < kWords; ++i) result.positions[i] += (distance & 0xff) * kEachElement;
    return result;
  }
};

// One element of any dtype, with a position of any size.
template <class T>
struct Argmax {
  static constexpr int kElements = 1;

  RealFor<T> value;
  uint32_t position;

  __device__ __forceinline__ static Argmax read(const T* source, uint32_t position) {
    return {Vec<T, 1>::read(source)[0], position};
  }

  __device__ __forceinline__ static Argmax lowest(uint32_t position) {
    return {-INFINITY, position};
  }

  __device__ __forceinline__ Argmax then(const Argmax& later) const {
    return beats(later.value, value) ? later : *this;
  }

  // For warp_reduce.
  __device__ __forceinline__ friend Argmax exchange(Argmax own, int apart) {
    return {warpgather::exchange(own.value, apart), warpgather::exchange(own.position, apart)};
  }

  __device__ __forceinline__ Argmax moved_by(int distance) const {
    return {value, position + distance};
  }

  __device__ __forceinline__ void write(const Problem& problem, const ForwardData& data,
                                        int64_t index) const {
    static_cast<T*>(data.output)[index] = narrow<T>(value);
    if (data.positions == nullptr) return;
    if (problem.has_wide_positions) {
      static_cast<uint32_t*>(data.positions)[index] = position;
    } else {
      static_cast<uint8_t*>(data.positions)[index] = position;
    }
  }
};

}  // namespace warpgather::max_pool2d
