// The weighted sums of 16 rows in float64: the general path. A lane has a channel.
#pragma once

#include "lsh/cuda/pairs/staged.cuh"

namespace warpgather::lsh {

// Has the interface of SplitTile.
class DoubleTile {
 public:
  using Real = double;
  static constexpr int kWidth = kWarpSize;
  static constexpr bool kHasShortKeys = false;
  using Rows = Staged<kWidth * sizeof(Real)>;

  __device__ __forceinline__ void set_pairs(const Rows& rows, RowRange own, RowRange others,
                                            bool /*is_key*/) {
    for (int other = others.first; other <= others.last; ++other) {
      double dot = 0;
      for (int channel = 0; channel < kWidth; ++channel) {
        dot += at(rows.weights, own[lane_], channel) * at(rows.weights, other, channel);
      }
      add(at(rows.values, other, lane_),
          [&](int row) { return __shfl_sync(kWholeWarp, dot, row); });
    }
  }

  __device__ __forceinline__ void add_to_matrix(const Rows& rows, int first_channel,
                                                RowRange others) {
    for (int other = others.first; other <= others.last; ++other) {
      add(at(rows.values, other, lane_),
          [&](int row) { return at(rows.weights, other, first_channel + row); });
    }
  }

  __device__ __forceinline__ int store_matrix(const Rows& rows, int first_channel) const {
    __syncthreads();
    if (first_channel >= kWidth) return 0;
#pragma unroll
    for (int row = 0; row < kTileRows; ++row)
      at(rows.values, first_channel + row, lane_) = sums_[row];
    return 0;
  }

  __device__ __forceinline__ void set_matrix_product(const Rows& rows, RowRange own,
                                                     int /*exponent*/) {
    for (int channel = 0; channel < kWidth; ++channel) {
      add(at(rows.values, channel, lane_),
          [&](int row) { return at(rows.weights, own[row], channel); });
    }
  }

  template <class SumsOf>
  __device__ __forceinline__ void add_to(const Rows& /*rows*/, RowRange own,
                                         const SumsOf& sums_of) const {
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      if (own.has(row)) atomicAdd(sums_of(own.first + row) + lane_, sums_[row]);
    }
  }

 private:
  __device__ __forceinline__ static double& at(const SharedRows<kWidth * sizeof(Real)>& rows,
                                               int row, int channel) {
    return reinterpret_cast<double*>(rows.vec(row, channel / 2))[channel % 2];
  }

  template <class Factor>
  __device__ __forceinline__ void add(double value, const Factor& factor) {
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) sums_[row] += factor(row) * value;
  }

  const int lane_ = threadIdx.x % kWarpSize;
  double sums_[kTileRows]{};
};

}  // namespace warpgather::lsh
