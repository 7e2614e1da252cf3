// A warp's product of a 16x8 and an 8x8 matrix, to nearly the precision of its elements.
//
// Lane 4g + t holds, of the left factor, rows g and g + 8 at two inner indices; of the right one,
// column g at the same two; and of the result, rows g and g + 8 of columns 2t and 2t + 1.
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

#if __CUDA_ARCH__ >= 800
// A tensor core reads 11 bits of a float. The next 11 go into products of their own.
struct SplitFloat {
  uint32_t high;
  uint32_t low;

  __device__ __forceinline__ explicit SplitFloat(float x)
      : high(__float_as_uint(x) & 0xffffe000), low(__float_as_uint(x - __uint_as_float(high))) {}
};

__device__ __forceinline__ void add_tf32_product(Tile<float>& sum, uint4 left, uint2 right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum.at[0][0]), "+f"(sum.at[0][1]), "+f"(sum.at[1][0]), "+f"(sum.at[1][1])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}
#endif

// Adds the product to `sum` and `corrections`, which may be one tile. Two are less of a chain.
// Tensor cores round toward zero, so a long sum should be made of short ones.
template <class Real>
__device__ __forceinline__ void add_product(Tile<Real>& sum, Tile<Real>& corrections,
                                            const Left<Real>& left, Real right0, Real right1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Real, float>) {
    const SplitFloat a(left.at[0][0]), b(left.at[0][1]), c(left.at[1][0]), d(left.at[1][1]);
    const SplitFloat x(right0), y(right1);
    add_tf32_product(corrections, {a.low, b.low, c.low, d.low}, {x.high, y.high});
    add_tf32_product(corrections, {a.high, b.high, c.high, d.high}, {x.low, y.low});
    add_tf32_product(sum, {a.high, b.high, c.high, d.high}, {x.high, y.high});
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
          columns[i] =
              __shfl_sync(kWholeWarp, inner == 0 ? right0 : right1, (lane % 4 * 2 + i) * 4 + t);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sum.at[i / 2][i % 2] += rows[i / 2] * columns[i % 2];
      }
    }
  }
}

}  // namespace warpgather::lsh
