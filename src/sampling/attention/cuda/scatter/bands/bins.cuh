// A bin is a range of a level's cells, line by line.
#pragma once

#include "sampling/attention/cuda/scatter/bands/shape.h"
#include "sampling/cell.h"

namespace warpgather::ms_deform_attn {

// A cell's number is the pixel of its bottom right corner, as if the map went on past its edges.
class LevelBins {
 public:
  __device__ __forceinline__ explicit LevelBins(const Level& level)
      : first_row_(level.start - level.width - 1) {
    shift_ = 32 - __clz((level.height + 1) * level.width / (kBins - 1));
  }

  // A key is a cell's number, and a bit for each of its corners that is on the map.
  __device__ __forceinline__ uint32_t key_of(const Cell<float>& cell) const {
    return (cell.row - first_row_) << kCorners | cell.inside;
  }
  __device__ __forceinline__ int32_t row_of(uint32_t key) const {
    return first_row_ + (key >> kCorners);
  }
  __device__ __forceinline__ static uint32_t inside_of(uint32_t key) {
    return key % (1 << kCorners);
  }

  __device__ __forceinline__ int bin_of(int32_t number) const { return number >> shift_; }
  __device__ __forceinline__ int32_t first_number(int bin) const { return bin << shift_; }

 private:
  int32_t first_row_;
  int shift_;
};

}  // namespace warpgather::ms_deform_attn
