// A warp's products on tensor cores, of floats that are split in two halves.
//
// A row is scaled by a power of two, so that its largest finite element is just below 2^14. Each
// element is then the sum of two float16 numbers, to 22 bits, and a product takes three products of
// those. That is half of the instructions that TF32 needs for as many bits, and the splitting is
// done once, not once for each hash.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>

#include "cuda/mma.cuh"
#include "cuda/runtime.h"

namespace warpgather::lsh {

// Of 2, and clamped: 0 below the normal floats.
__device__ __forceinline__ float power_of_two(int exponent) {
  return __int_as_float((max(min(exponent, 127), -127) + 127) << 23);
}

__device__ __forceinline__ float finite_magnitude(float x) {
  return isfinite(x) ? fabsf(x) : 0;
}

// A row whose elements are at most `largest` is its halves times two to this power.
__device__ __forceinline__ int split_exponent(float largest) {
  constexpr int kHeadroom = 13;
  return max((__float_as_int(largest) >> 23) - 127 - kHeadroom, -126);
}

// A word holds two float16 numbers.
struct SplitWord {
  uint32_t high;
  uint32_t low;
};

__device__ __forceinline__ uint32_t word_of(__half2 pair) {
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

__device__ __forceinline__ SplitWord split(float x, float y) {
  const __half2 high = __floats2half2_rn(x, y);
  return {word_of(high), word_of(__floats2half2_rn(x - __low2float(high), y - __high2float(high)))};
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Both halves of an mma's left factor.
struct Left {
  uint4 high;
  uint4 low;
};

}  // namespace warpgather::lsh
