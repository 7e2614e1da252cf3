// A warp's matrix products on tensor cores, of 16-bit factors with float32 sums.
//
// Each matrix is spread over the lanes in fragments, of which a word holds two elements. Lane 4g +
// t holds these:
//
//   left, 16x16   columns 2t and 2t + 1 of rows g (in x) and g + 8 (in y); in z and w, 8 columns on
//   right, 16x8   rows 2t and 2t + 1 of column g (in x); in y, 8 rows on
//   sums, 16x8    columns 2t and 2t + 1 of rows g and g + 8
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

namespace warpgather {

struct MmaSums {
  float at[2][2];
};

#define WARPGATHER_MMA(instructions)                                                       \
  asm(instructions                                                                         \
      : "+f"(sums.at[0][0]), "+f"(sums.at[0][1]), "+f"(sums.at[1][0]), "+f"(sums.at[1][1]) \
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))

// Adds left times right. The products are exact, but tensor cores round their sums toward zero, so
// a long sum should be made of short ones. bfloat16 needs architecture 8.0.
template <class T = Float16>
__device__ __forceinline__ void mma(MmaSums& sums, uint4 left, uint2 right) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    WARPGATHER_MMA(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};");
  } else {
#if __CUDA_ARCH__ >= 800
    WARPGATHER_MMA(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};");
#else
    WARPGATHER_MMA(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};");
#endif
  }
}

// A product in TensorFloat-32 cuts these bits off a float32. After the factor, which changes no
// number that it can hold, the cut is unbiased, and on average nearly as exact as rounding.
inline constexpr uint32_t kTf32SpareBits = (1U << 13) - 1;
inline constexpr float kTf32Unbiasing = 1 + 0.72F / (1 << 11);

// Likewise in TensorFloat-32, from architecture 8.0 on. The left is 16x8 and the right 8x8, so a
// word holds one element, in column or row t where it would hold 2t and 2t + 1.
__device__ __forceinline__ void mma_tf32(MmaSums& sums, uint4 left, uint2 right) {
  WARPGATHER_MMA(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};");
}
#undef WARPGATHER_MMA

// ldmatrix. Every eight lanes name the eight vectors of an 8x8 matrix in shared memory, and the
// four matrices arrive in x, y, z and w: word t of vector g, or element g of vectors 2t and 2t + 1.
template <bool kTransposed>
__device__ __forceinline__ uint4 load_fragments(uint32_t vec) {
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

}  // namespace warpgather
