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

// The fragments of an mma. Lane 4g + t holds, of a 16x8 result, rows g and g + 8 of columns 2t and
// 2t + 1.
struct Product {
  float at[2][2];
};

// Of a 16x16 left factor, it holds the same in x and y, and in z and w eight columns on.
struct Left {
  uint4 high;
  uint4 low;
};

// Of the 16x8 right factor, it holds rows 2t and 2t + 1 of column g in x, and in y eight rows on.
// Tensor cores round toward zero, so a long sum should be made of short ones.
__device__ __forceinline__ void add_product(Product& sum, uint4 left, uint2 right) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, "
      "{%0, %1, %2, %3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, "
      "{%0, %1, %2, %3};"
#endif
      : "+f"(sum.at[0][0]), "+f"(sum.at[0][1]), "+f"(sum.at[1][0]), "+f"(sum.at[1][1])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

// Every eight lanes name the eight vectors of an 8x8 matrix in shared memory, and the four matrices
// arrive in x, y, z and w: word t of vector g, or element g of vectors 2t and 2t + 1.
template <bool kTransposed>
__device__ __forceinline__ uint4 read_matrices(uint32_t vec) {
  uint4 words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(vec));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(vec));
  }
  return words;
}

}  // namespace warpgather::lsh
