// Adds sorted samples to a table, with atomics only where the cell changes.
#pragma once

#include "sampling/attention/cuda/scatter/cell_sort.cuh"
#include "sampling/cell.h"
#include "sampling/cuda/slice.cuh"

namespace warpgather {

// One lane's running sums for the four corners of the current cell. Its first channel must exist.
template <class Real, bool kVector>
class CellSums {
 public:
  // `slice` points into row 0 of the table, and has `channels` after it. `width` is the map's.
  __device__ __forceinline__ CellSums(Real* slice, int channels, int row_elements, int width)
      : target_(slice + slice_channel<kVector>(0)),
        channels_left_(channels - slice_channel<kVector>(0)),
        row_bytes_(row_elements * sizeof(Real)),
        width_(width) {}

  __device__ __forceinline__ void add(const SortedSample<Real>& sample, uint32_t inside,
                                      const Vec4<Real>& channels) {
    if (sample.row != row_ || inside != inside_) move_to(sample.row, inside);
    const CornerValues<Real> factors = corner_coefficients(sample.weights);
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        sums_[corner].at[i] += factors.at[corner] * channels.at[i];
      }
    }
  }

  __device__ __forceinline__ void finish() const { flush(inside_); }

 private:
  // A step to the right keeps the right column's sums, as the new left column.
  __device__ __forceinline__ void move_to(int32_t row, uint32_t inside) {
    const bool steps_right =
        row == row_ + 1 && (inside & kLeftCorners) == (inside_ & kRightCorners) >> 1;
    flush(steps_right ? inside_ & kLeftCorners : inside_);
#pragma unroll
    for (int left = 0; left < kCorners; left += 2) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        sums_[left].at[i] = steps_right ? sums_[left + 1].at[i] : 0;
        sums_[left + 1].at[i] = 0;
      }
    }
    row_ = row;
    inside_ = inside;
  }

  __device__ __forceinline__ void flush(uint32_t corners) const {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      Real* target = offset_by(target_, corner_row(row_, width_, corner), row_bytes_);
      if ((corners & (1 << corner)) == 0) continue;
      atomic_add_lane_channels<kVector>(target, sums_[corner], channels_left_);
    }
  }

  Real* target_;
  int channels_left_;
  int row_bytes_;
  int width_;
  int32_t row_ = 0;
  uint32_t inside_ = 0;
  Vec4<Real> sums_[kCorners] = {};
};

}  // namespace warpgather
