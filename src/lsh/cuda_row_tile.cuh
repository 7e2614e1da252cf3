// The weighted sums of 16 rows, in a warp's registers, from rows in shared memory.
#pragma once

#include "lsh/cuda_mma.cuh"
#include "lsh/cuda_quads.cuh"

namespace warpgather::lsh {

// Rows begin 16 bytes past a multiple of 128, which puts what eight lanes read in different banks:
// every other quad of two rows, or two quads of every other row.
template <class Real, int kWidth>
struct SharedRow {
  Quad<Real> quads[kWidth / kQuad];
  char gap[kPacketBytes];

  __device__ __forceinline__ Real operator[](int channel) const {
    return quads[channel / kQuad].at[channel % kQuad];
  }
};

// Where a quad of values lies in its shared row. A lane then ends up with quads t and t + 4 of
// every eight, and four lanes' atomics cover whole sectors.
__device__ __forceinline__ int value_place(int quad) {
  return (quad & ~7) | (quad & 3) << 1 | (quad & 4) >> 2;
}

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

template <class Real, int kWidth>
class RowTile {
  using Row = SharedRow<Real, kWidth>;
  static constexpr int kOctets = kWidth / (8 * kQuad);  // Of quads.

 public:
  // The tile's rows += (own weights x others' weights^T) x others' values. Lanes past the end of
  // either list read its last row, so that nothing from another bucket is ever multiplied.
  __device__ __forceinline__ void add_pairs(const Row* own, int own_count, const Row* weights,
                                            const Row* values, int count) {
    Quad<Real> held[2][2 * kOctets];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      read_weights(own[min(g_ + 8 * half, own_count - 1)], held[half]);
#pragma unroll 1
    for (int first = 0; first < count; first += kTileColumns) {
      Quad<Real> other[2 * kOctets];
      read_weights(weights[min(first + g_, count - 1)], other);
      Tile<Real> dots{};
      Tile<Real> corrections[2]{};
#pragma unroll
      for (int i = 0; i < kWidth / 4; i += 2) {
        const auto pick = [&](const auto& quads, int next) {
          return quads[i / kQuad].at[i % kQuad + next];
        };
        add_product(dots, corrections[i / 2 % 2],
                    {{{pick(held[0], 0), pick(held[1], 0)}, {pick(held[0], 1), pick(held[1], 1)}}},
                    pick(other, 0), pick(other, 1));
      }
      add_values(values, first, count, [&](int inner, int half, int) {
        return dots.at[half][inner] +
               (corrections[0].at[half][inner] + corrections[1].at[half][inner]);
      });
    }
  }

  // The tile += channels `first_channel` on of weights^T x values, for eight rows from `first`.
  __device__ __forceinline__ void add_outer_products(const Row* weights, int first_channel,
                                                     const Row* values, int first, int count) {
    add_values(values, first, count,
               [&](int, int half, int row) { return weights[row][first_channel + g_ + 8 * half]; });
  }

  // The tile's rows += own weights x matrix.
  __device__ __forceinline__ void add_matrix_product(const Row* own, int own_count,
                                                     const Row* matrix) {
#pragma unroll 2
    for (int first = 0; first < kWidth; first += kTileColumns) {
      add_values(matrix, first, kWidth, [&](int, int half, int channel) {
        return own[min(g_ + 8 * half, own_count - 1)][channel];
      });
    }
  }

  __device__ __forceinline__ void add(const RowTile& other) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      tiles_[i / 4].at[i / 2 % 2][i % 2] += other.tiles_[i / 4].at[i / 2 % 2][i % 2];
    }
  }

  // In the order of the values.
  __device__ __forceinline__ void store(Row* rows, bool adds) const {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      const int octet = i / 4;
      const int half = i / 2 % 2;
      Quad<Real>& place = rows[g_ + 8 * half].quads[8 * octet + 2 * t_ + i % 2];
      Quad<Real> sum = quad(octet, half, i % 2);
      if (adds) sum += place;
      place = sum;
    }
  }

  // `sums_of(row)` is where a row goes, in global memory.
  template <class SumsOf>
  __device__ __forceinline__ void add_to(int count, bool lines, const SumsOf& sums_of) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= count) return;
      if (lines) {
        // Neighbouring rows trade quads, so that each instruction covers whole cache lines.
        const int odd = g_ % 2;
        const int first = g_ - odd + 8 * half;
        Real* rows[2];
#pragma unroll
        for (int i = 0; i < 2; ++i)
          rows[i] = sums_of(min(first + i, count - 1)) + (t_ + 4 * odd) * kQuad;
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          Quad<Real> two[2]{quad(octet, half, 0), quad(octet, half, 1)};
#pragma unroll
          for (int i = 0; i < kQuad; ++i) {
            const Real got = __shfl_xor_sync(kWholeWarp, odd ? two[0].at[i] : two[1].at[i], 4);
            two[0].at[i] = odd ? got : two[0].at[i];
            two[1].at[i] = odd ? two[1].at[i] : got;
          }
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (first + i < count) add_atomically(rows[i] + 8 * octet * kQuad, two[i]);
          }
        }
      } else if (g_ + 8 * half < count) {
        Real* sums = sums_of(g_ + 8 * half) + t_ * kQuad;
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i)
          add_atomically(sums + 4 * i * kQuad, quad(i / 2, half, i % 2));
      }
    }
  }

 private:
  // Which lane has which channels does not matter to a dot product, if both sides agree.
  __device__ __forceinline__ void read_weights(const Row& row,
                                               Quad<Real> (&quads)[2 * kOctets]) const {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) quads[i] = row.quads[i / 2 * 8 + 2 * t_ + i % 2];
  }

  // Adds eight rows, each times `factor(inner index, half of the tile, row)`.
  template <class Factor>
  __device__ __forceinline__ void add_values(const Row* values, int first, int count,
                                             const Factor& factor) {
    Left<Real> left;
    const Row* rows[2];
#pragma unroll
    for (int inner = 0; inner < 2; ++inner) {
      const int wanted = first + 2 * t_ + inner;
      const int row = min(wanted, count - 1);
      rows[inner] = values + row;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Real found = factor(inner, half, row);
        left.at[inner][half] = wanted < count ? found : 0;
      }
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Quad<Real> lower = rows[0]->quads[8 * octet + g_];
      const Quad<Real> upper = rows[1]->quads[8 * octet + g_];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        Tile<Real>& tile = tiles_[octet * kQuad + i];
        add_product(tile, tile, left, lower.at[i], upper.at[i]);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Quad<Real> quad(int octet, int half, int column) const {
    Quad<Real> found;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) found.at[i] = tiles_[octet * kQuad + i].at[half][column];
    return found;
  }

  const int g_ = threadIdx.x % kWarpSize / 4;
  const int t_ = threadIdx.x % 4;
  Tile<Real> tiles_[kWidth / 8]{};
};

}  // namespace warpgather::lsh
