// What all kernels of the sorted scatter are told, and how they number cells.
#pragma once

#include "core/divisor.h"
#include "sampling/cuda/levels.cuh"
#include "sampling/cuda/sample.cuh"
#include "sampling/cuda/sorted_scatter/level_finder.cuh"
#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::sorted_scatter {

// The tables that are in the workspace together. Kernels count them from 0.
struct Partition {
  Plan plan;
  LevelSource levels;
  Divisor level_count;
  Divisor heads;
  int64_t first_image;
  int32_t first_head;
  int32_t tables;
  void* offsets;
  void* records;
  uint32_t* keys;  // Sorted, like the records. A key is a cell's number, after first_key.

  struct Table {
    int64_t image;
    int32_t head;
  };

  __device__ __forceinline__ Table table(int index) const {
    int image = first_head + index;
    const int head = heads.take_remainder(image);
    return {first_image + image, head};
  }

  // Of a level's cells in its first chunk. Only for levels that are in order.
  __device__ __forceinline__ int64_t first_offset(int table_index, int level_index,
                                                  const Level& level) const {
    return table_index * plan.chunks * plan.chunk_offsets + int64_t{2} * level.start +
           3 * level_index;
  }

  __device__ __forceinline__ uint32_t first_key(int table_index, int level_index) const {
    return (table_index * plan.sizes.levels + level_index) * plan.level_keys;
  }
};

// Also the number that skipped samples get, which sorts them last.
__device__ __forceinline__ uint32_t cell_count(const Level& level) {
  return (level.height + 1) * (level.width + 1);
}

__device__ __forceinline__ uint32_t cell_number(int x, int y, const Level& level) {
  return (y + 1) * (level.width + 1) + (x + 1);
}

template <class Real>
__device__ __forceinline__ uint32_t cell_number(const Cell<Real>& cell, const Level& level) {
  return cell.inside != 0 ? cell_number(cell.x, cell.y, level) : cell_count(level);
}

// How many of `count` ascending keys are less than `key`. `first_step` is the largest power of two
// that is at most `count`; where both are constants, the search unrolls and has no branch.
__device__ __forceinline__ int count_less(const uint32_t* keys, int count, int first_step,
                                          uint32_t key) {
  int less = keys[first_step - 1] < key ? count - first_step + 1 : 0;
#pragma unroll
  for (int step = first_step / 2; step > 0; step /= 2) {
    less += keys[less + step - 1] < key ? step : 0;
  }
  return less;
}

template <class Real>
__device__ __forceinline__ Record<Real> make_record(const Sample<Real>& sample, int source) {
  return {source, line_weights(sample.cell.fx, sample.cell.fy, sample.weight)};
}

}  // namespace warpgather::sorted_scatter
