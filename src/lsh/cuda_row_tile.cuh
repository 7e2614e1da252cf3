// The weighted sums of 16 rows, in a warp's registers, from rows in shared memory.
#pragma once

#include "lsh/cuda_shared_rows.cuh"

namespace warpgather::lsh {

template <class Real>
__device__ __forceinline__ void add_atomically(Real* sums, const Quad<Real>& quad) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<Real, float>) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(__cvta_generic_to_global(sums)), "f"(quad.at[0]), "f"(quad.at[1]),
                   "f"(quad.at[2]), "f"(quad.at[3]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) atomicAdd(sums + i, quad.at[i]);
  }
}

// Of shared rows.
struct RowRange {
  int first;
  int last;
};

// Of every eight quads of a row, lane 4g + t ends up with t and t + 4, so that four lanes' atomics
// cover whole sectors.
template <class Real, int kWidth>
class RowTile {
  using Rows = SharedRows<Real, kWidth>;
  static constexpr int kOctets = kWidth / (8 * kQuad);
  static constexpr int kSteps = kWidth / kTileColumns;

 public:
  __device__ __forceinline__ explicit RowTile(uint32_t high_bits) : high_bits_(high_bits) {}

  // The tile += (own weights x others' weights^T) x others' values.
  __device__ __forceinline__ void add_pairs(const Rows& weights, const Rows& values, RowRange own,
                                            RowRange others) {
#pragma unroll 1
    for (; others.first + kTileColumns <= others.last; others.first += 2 * kTileColumns) {
      add_first_pairs<2>(weights, values, own, others);
    }
    if (others.first <= others.last) add_first_pairs<1>(weights, values, own, others);
  }

  // The tile += 16 channels of weights^T x values, for the first eight of the rows.
  __device__ __forceinline__ void add_outer_products(const Rows& weights, int first_channel,
                                                     const Rows& values, RowRange rows) {
    add_values(values, rows, [&](int, int half, int row) {
      return weights.at(row, first_channel + g_ + 8 * half);
    });
  }

  // The tile += own weights x a matrix that `store` wrote.
  __device__ __forceinline__ void add_matrix_product(const Rows& weights, RowRange own,
                                                     const Rows& matrix) {
#pragma unroll 4
    for (int step = 0; step < kSteps; ++step) {
      const Left<Real> left = weights.left(own.first, own.last, step);
      const int first = step * kTileColumns + 2 * t_;
      add_two_rows(left, matrix, {first, first + 1});
    }
  }

  __device__ __forceinline__ void add(const RowTile& other) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      tiles_[i / 4].at[i / 2 % 2][i % 2] += other.tiles_[i / 4].at[i / 2 % 2][i % 2];
    }
  }

  // Rows t and t + 4 of every eight become neighbours, as a lane's two inner indices are read.
  __device__ __forceinline__ void store(const Rows& matrix, int first, bool adds) const {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      const int octet = i / 4;
      const int half = i / 2 % 2;
      const int row = first + 8 * half + g_ % 4 * 2 + g_ / 4;
      Quad<Real> sum = quad(octet, half, i % 2);
      if (adds) sum += matrix.read(row, octet, t_ + i % 2 * 4);
      matrix.write(row, octet, t_ + i % 2 * 4, sum);
    }
  }

  // `sums_of(row)` is where a row goes, in global memory.
  template <class SumsOf>
  __device__ __forceinline__ void add_to(RowRange own, const SumsOf& sums_of) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own.first + g_ + 8 * half;
      if (row > own.last) continue;
      Real* sums = sums_of(row) + t_ * kQuad;
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        add_atomically(sums + 4 * i * kQuad, quad(i / 2, half, i % 2));
    }
  }

 private:
  // With the first `kEights` times eight of the others.
  template <int kEights>
  __device__ __forceinline__ void add_first_pairs(const Rows& weights, const Rows& values,
                                                  RowRange own, RowRange others) {
    Tile<Real> dots[kEights][3]{};
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      const Left<Real> lefts[2]{weights.left(own.first, own.last, step),
                                weights.left(own.first, own.last, step + 1)};
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const auto rights = weights.rights(others.first + eight * kTileColumns, others.last, step);
        Tile<Real>* parts = dots[eight];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          add_product({parts, parts + (kEights == 1), parts + 2}, lefts[i], rights.at[i],
                      high_bits_);
        }
      }
    }
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      add_values(values, {others.first + eight * kTileColumns, others.last},
                 [&](int inner, int half, int) {
                   const auto part = [&](int i) { return dots[eight][i].at[half][inner]; };
                   return (kEights == 1 ? part(0) + part(1) : part(0)) + part(2);
                 });
    }
  }

  // Adds the first eight rows, each times `factor(inner index, half of the tile, row)`. A lane's
  // inner indices are rows 2t and 2t + 1, for which it has the dot products.
  template <class Factor>
  __device__ __forceinline__ void add_values(const Rows& values, RowRange range,
                                             const Factor& factor) {
    Left<Real> left;
    int rows[2];
#pragma unroll
    for (int inner = 0; inner < 2; ++inner) {
      const int wanted = range.first + 2 * t_ + inner;
      rows[inner] = min(wanted, range.last);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Real found = factor(inner, half, rows[inner]);
        left.at[inner][half] = wanted <= range.last ? found : 0;
      }
    }
    add_two_rows(left, values, rows);
  }

  __device__ __forceinline__ void add_two_rows(const Left<Real>& left, const Rows& values,
                                               const int (&rows)[2]) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Quad<Real> lower = values.read(rows[0], octet, g_ / 2 + g_ % 2 * 4);
      const Quad<Real> upper = values.read(rows[1], octet, g_ / 2 + g_ % 2 * 4);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        Tile<Real>* tile = tiles_ + octet * kQuad + i;
        add_product({tile, tile, tile}, left, {lower.at[i], upper.at[i]}, high_bits_);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Quad<Real> quad(int octet, int half, int column) const {
    Quad<Real> found;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) found.at[i] = tiles_[octet * kQuad + i].at[half][column];
    return found;
  }

  const uint32_t high_bits_;
  const int g_ = threadIdx.x % kWarpSize / 4;
  const int t_ = threadIdx.x % 4;
  Tile<Real> tiles_[kWidth / kTileColumns]{};
};

}  // namespace warpgather::lsh
