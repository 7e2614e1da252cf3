// Numbers threads through a tensor of any size: vectors of channels first, then columns and rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.h"
#include "max_pool2d/cuda/kernels.h"

namespace warpgather::max_pool2d {

struct Place {
  int vec;
  int x;
  int row;  // Among a launch's.
};

struct ImageRow {
  int64_t image;
  int y;
};

// Those of one launch: few enough that their vectors count in 32 bits.
struct Rows {
  int64_t first_image;
  int first_y;
  int count;
  Divisor vecs;
  Divisor width;
  Divisor height;

  __host__ __device__ int row_vecs() const { return width.value() * vecs.value(); }

  __device__ __forceinline__ Place place(int index) const {
    const int vec = vecs.take_remainder(index);
    const int x = width.take_remainder(index);
    return {vec, x, index};
  }

  __device__ __forceinline__ ImageRow operator[](int row) const {
    row += first_y;
    const int y = height.take_remainder(row);
    return {first_image + row, y};
  }
};

// Calls `launch(rows)` until all images are covered.
template <class LaunchRows>
void cover(int64_t images, int64_t height, int width, int vecs, const LaunchRows& launch) {
  constexpr int64_t kMostVecs = int64_t{1} << 30;
  const int64_t all_rows = images * height;
  const int64_t rows_at_once = kMostVecs / (width * vecs);
  for (int64_t row = 0; row < all_rows; row += rows_at_once) {
    launch(Rows{.first_image = row / height,
                .first_y = static_cast<int>(row % height),
                .count = static_cast<int>(std::min(rows_at_once, all_rows - row)),
                .vecs = Divisor(vecs),
                .width = Divisor(width),
                .height = Divisor(height)});
  }
}

}  // namespace warpgather::max_pool2d
