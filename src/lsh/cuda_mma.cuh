// A warp's product of a 16x8 and an 8x8 matrix, to nearly the precision of its elements.
//
// Lane 4g + t holds, of the left factor, rows g and g + 8 at the inner indices t and t + 4; of the
// right one, column g at the same two; and of the result, rows g and g + 8 of columns 2t and 2t
// + 1.
#pragma once

#include <type_traits>

#include "common/cuda/runtime.h"

namespace warpgather::lsh {

inline constexpr int kTileRows = 16;
inline constexpr int kTileColumns = 8;

template <class Real>
struct Tile {
  Real at[2][2];  // [row g or g + 8][column 2t or 2t + 1]
};

template <class Real>
struct Left {
  Real at[2][2];  // [inner index][row g or g + 8]
};

template <class Real>
struct Right {
  Real at[2];
};

// A tensor core reads this much of a float. The next 11 bits go into products of their own.
inline constexpr uint32_t kTensorCoreBits = 0xffffe000;

#if __CUDA_ARCH__ >= 800
struct SplitFloat {
  uint32_t high;
  uint32_t low;

  __device__ __forceinline__ SplitFloat(float x, uint32_t high_bits)
      : high(__float_as_uint(x) & high_bits), low(__float_as_uint(x - __uint_as_float(high))) {}
};

__device__ __forceinline__ void add_tf32_product(Tile<float>& sum, uint4 left, uint2 right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum.at[0][0]), "+f"(sum.at[0][1]), "+f"(sum.at[1][0]), "+f"(sum.at[1][1])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}
#endif

// Adds the product to `sums`, which may be one tile three times over; three are less of a chain.
// Tensor cores round toward zero, so a long sum should be made of short ones.
//
// `high_bits` is kTensorCoreBits. A compiler that knows it drops the masking of the high parts, and
// then spends as many moves on lining up their registers.
template <class Real>
__device__ __forceinline__ void add_product(Tile<Real>* const (&sums)[3], const Left<Real>& left,
                                            const Right<Real>& right, uint32_t high_bits) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Real, float>) {
    const auto split = [&](float x) { return SplitFloat(x, high_bits); };
    const SplitFloat a[4]{split(left.at[0][0]), split(left.at[0][1]), split(left.at[1][0]),
                          split(left.at[1][1])};
    const SplitFloat b[2]{split(right.at[0]), split(right.at[1])};
    const uint4 high{a[0].high, a[1].high, a[2].high, a[3].high};
    add_tf32_product(*sums[0], {a[0].low, a[1].low, a[2].low, a[3].low}, {b[0].high, b[1].high});
    add_tf32_product(*sums[1], high, {b[0].low, b[1].low});
    add_tf32_product(*sums[2], high, {b[0].high, b[1].high});
  } else
#endif
  {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int t = 0; t < 4; ++t) {
#pragma unroll
      for (int inner = 0; inner < 2; ++inner) {
        Real rows[2];
        Real columns[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          rows[i] = __shfl_sync(kWholeWarp, left.at[inner][i], t, 4);
          columns[i] = __shfl_sync(kWholeWarp, right.at[inner], (lane % 4 * 2 + i) * 4 + t);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[2]->at[i / 2][i % 2] += rows[i / 2] * columns[i % 2];
      }
    }
  }
}

}  // namespace warpgather::lsh
