// The weighted sums of 16 rows in float32, in a warp's registers, on tensor cores.
//
// A staged row is its high halves and then its low ones (see split.cuh). Within every 16
// channels, `write_split` of rows.cu has ordered them so that lane 4g + t ends up with Vec4 t.
#pragma once

#include <climits>

#include "cuda/atomic.cuh"
#include "cuda/warp.cuh"
#include "lsh/cuda/pairs/staged.cuh"
#include "lsh/cuda/split.cuh"
#include "lsh/cuda/vec4.cuh"

namespace warpgather::lsh {

// A tile starts as zeros, and either is set once, or is 16 rows of the matrix weights^T x values.
template <int kChannels, bool kKeysAreShort>
class SplitTile {
 public:
  using Real = float;
  static constexpr int kWidth = kChannels;
  static constexpr bool kHasShortKeys = kKeysAreShort;
  using Rows = Staged<kWidth * sizeof(Real)>;

  // (own weights x others' weights^T) x others' values. With short keys a dot product needs one
  // correction, and the keys' high halves take the place of their low ones in it.
  __device__ __forceinline__ void set_pairs(const Rows& rows, RowRange own, RowRange others,
                                            bool is_key) {
    const int own_lows = kHasShortKeys && is_key ? 0 : kVecs;
    const int other_lows = kHasShortKeys && !is_key ? 0 : kVecs;
    // A dot product of halves is below 64 * 2^28, and must fit in a float16.
    constexpr int kDotExponent = 19;
    exponent_ = largest_term_exponent(rows, others) + kDotExponent;
    Left held[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) held[step] = own_weights(rows, own, step, own_lows);
    const auto scaled_dots = [&](int eight, SplitWord(&words)[2]) {
      MmaSums dots{};
      MmaSums corrections[2]{};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 found = load_fragments<false>(rows.weights.address(
            others[eight + lane_ % 8], lane_ / 8 % 2 + lane_ / 16 * other_lows, 2 * step));
        if constexpr (kHasShortKeys) {
          mma(corrections[0], held[step].low, {found.z, found.w});
        } else {
          mma(corrections[0], held[step].low, {found.x, found.y});
          mma(corrections[1], held[step].high, {found.z, found.w});
        }
        mma(dots, held[step].high, {found.x, found.y});
      }
      const float2 factors = term_factors(rows, others, eight, exponent_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto dot = [&](int i) {
          const float first = corrections[0].at[half][i];
          return (kHasShortKeys ? first : first + corrections[1].at[half][i]) + dots.at[half][i];
        };
        words[half] = split(dot(0) * factors.x, dot(1) * factors.y);
      }
    };
#pragma unroll 1
    for (; others.has(0); others.first += kTileRows) {
      SplitWord near[2];
      SplitWord far[2]{};
      if (others.has(8)) {
        scaled_dots(0, near);
        scaled_dots(8, far);
      } else {
        scaled_dots(0, near);
      }
      add_values({{near[0].high, near[1].high, far[0].high, far[1].high},
                  {near[0].low, near[1].low, far[0].low, far[1].low}},
                 rows, others);
    }
  }

  // The tile has the matrix's rows from `first_channel`.
  __device__ __forceinline__ void add_to_matrix(const Rows& rows, int first_channel,
                                                RowRange others) {
    const int exponent = largest_term_exponent(rows, others);
    SplitTile chunk;
#pragma unroll 1
    for (; others.has(0); others.first += kTileRows) {
      const float2 near = term_factors(rows, others, 0, exponent);
      const float2 far = term_factors(rows, others, 8, exponent);
      const uint32_t factors[2]{word_of(__float22half2_rn(near)), word_of(__float22half2_rn(far))};
      const auto scaled_weights = [&](int first_vec) -> uint4 {
        const uint4 found = load_fragments<true>(rows.weights.address(
            others[lane_ % 8 + lane_ / 16 * 8], first_channel / 8 + lane_ / 8 % 2, first_vec));
        return {multiply_pairs(found.x, factors[0]), multiply_pairs(found.y, factors[0]),
                multiply_pairs(found.z, factors[1]), multiply_pairs(found.w, factors[1])};
      };
      chunk.add_values({scaled_weights(0), scaled_weights(kVecs)}, rows, others);
    }
    const float factor = power_of_two(exponent);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) element(i) += chunk.element(i) * factor;
  }

  // Called by the whole block, also by warps past the matrix's last row. Puts the matrix in the
  // place of the values, and returns its exponent.
  __device__ __forceinline__ int store_matrix(const Rows& rows, int first_channel) {
    __shared__ int exponents[kPairWarps];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) largest = fmaxf(largest, finite_magnitude(element(i)));
    int exponent = warp_max(split_exponent(largest));
    if (lane_ == 0) exponents[first_channel / kTileRows] = exponent;
    __syncthreads();
#pragma unroll
    for (const int other : exponents) exponent = max(exponent, other);
    if (first_channel >= kWidth) return exponent;
    const float factor = power_of_two(-exponent);
#pragma unroll
    for (int i = 0; i < 2 * kVecs; ++i) {
      const auto word = [&](int vec) -> uint32_t& {
        return reinterpret_cast<uint32_t*>(
            rows.values.vec(first_channel + lane_ / 4 + i % 2 * 8, vec))[lane_ % 4];
      };
      const SplitWord found = split(element(2 * i) * factor, element(2 * i + 1) * factor);
      word(i / 2) = found.high;
      word(i / 2 + kVecs) = found.low;
    }
    return exponent;
  }

  // Own weights x the stored matrix.
  __device__ __forceinline__ void set_matrix_product(const Rows& rows, RowRange own, int exponent) {
    exponent_ = exponent;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      add_values(own_weights(rows, own, step, kVecs), rows, {step * kTileRows, INT_MAX});
    }
  }

  // `sums_of(row)` is where a row goes, in global memory.
  template <class SumsOf>
  __device__ __forceinline__ void add_to(const Rows& rows, RowRange own,
                                         const SumsOf& sums_of) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own.first + 8 * half + lane_ / 4;
      if (row > own.last) continue;
      const float factor = power_of_two(rows.weight_exponents[row] + exponent_);
      float* sums = sums_of(row) + lane_ % 4 * kVec4Size;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float* first = products_[2 * step].at[half];
        const float* second = products_[2 * step + 1].at[half];
        atomic_add(sums + 16 * step,
                   {first[0] * factor, first[1] * factor, second[0] * factor, second[1] * factor});
      }
    }
  }

 private:
  static constexpr int kSteps = kWidth / 16;
  static constexpr int kVecs = kWidth / 8;  // Of high halves.

  __device__ __forceinline__ float& element(int i) { return products_[i / 4].at[i / 2 % 2][i % 2]; }

  __device__ __forceinline__ int largest_term_exponent(const Rows& rows, RowRange range) const {
    int largest = rows.term_exponents[range[lane_]];
#pragma unroll 1
    for (int done = kWarpSize; range.has(done); done += kWarpSize) {
      largest = max(largest, rows.term_exponents[range[done + lane_]]);
    }
    return warp_max(largest);
  }

  // What brings rows 2t and 2t + 1 of the eight from `first` to a common exponent; 0 past the end.
  __device__ __forceinline__ float2 term_factors(const Rows& rows, RowRange range, int first,
                                                 int exponent) const {
    const auto factor = [&](int index) {
      const float found = power_of_two(rows.term_exponents[range[index]] - exponent);
      return range.has(index) ? found : 0;
    };
    return {factor(first + lane_ % 4 * 2), factor(first + lane_ % 4 * 2 + 1)};
  }

  __device__ __forceinline__ Left own_weights(const Rows& rows, RowRange own, int step,
                                              int lows) const {
    const auto halves = [&](int first_vec) {
      return load_fragments<false>(
          rows.weights.address(own[lane_ % 16], lane_ / 16 + first_vec, 2 * step));
    };
    return {halves(0), halves(lows)};
  }

  // The tile += factors x the first 16 of those rows of values.
  __device__ __forceinline__ void add_values(const Left& factors, const Rows& rows,
                                             RowRange range) {
#pragma unroll
    for (int first = 0; first < kVecs; first += 4) {
      uint4 found[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        found[i] = load_fragments<true>(
            rows.values.address(range[lane_ % 16], lane_ / 16 * kVecs, first + i));
      }
      // Four sums alternate, so that none waits for its own last product.
#pragma unroll
      for (int i = 0; i < 12; ++i) {
        const uint4& words = found[i % 4];
        mma(products_[first + i % 4], i < 4 ? factors.low : factors.high,
            i / 4 == 1 ? uint2{words.z, words.w} : uint2{words.x, words.y});
      }
    }
  }

  const int lane_ = threadIdx.x % kWarpSize;
  int exponent_ = 0;  // Beside that of a row's own weights.
  MmaSums products_[kVecs]{};
};

}  // namespace warpgather::lsh
