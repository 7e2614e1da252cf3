// The terms of a warp's rows, as one list.
//
// A row is a corner of two cells on each of two lines, so its records are two runs, and each lane
// looks up one run. Going through all 32 as one list makes a warp's time follow their total length,
// and not the longest.
#pragma once

#include "sampling/cuda/sorted_scatter/partition.cuh"

namespace warpgather::sorted_scatter {

// The records that a row takes from one line of cells: as their right corner, and then their left.
struct Run {
  int begin = 0;
  int middle = 0;
  int end = 0;

  __device__ __forceinline__ int length() const { return end - begin; }
};

// Where a row of a level finds its runs. Even lanes look on the line above it, odd lanes on its
// own.
class RunFinder {
 public:
  __device__ __forceinline__ RunFinder(const Partition& partition, bool has_offsets, int table,
                                       int level_index, const Level& level, int row)
      : partition_(partition),
        has_offsets_(has_offsets),
        table_(table),
        first_record_(level_index * partition.plan.sizes.level_samples) {
    const uint32_t pixel = row - level.start;
    const uint32_t y = pixel / level.width;
    first_cell_ = cell_number(pixel - y * level.width - 1, y + threadIdx.x % 2 - 1, level) +
                  (has_offsets ? partition.first_offset(table, level_index, level)
                               : partition.first_key(table, level_index));
  }

  __device__ __forceinline__ Run in_chunk(int chunk) const {
    if (!has_offsets_) [[unlikely]] {
      return search(chunk);
    }
    return partition_.plan.sort == Sort::global ? read<int32_t>(0) : read<uint16_t>(chunk);
  }

 private:
  __device__ __forceinline__ Run search(int chunk) const {
    const Plan& plan = partition_.plan;
    const uint32_t* keys =
        partition_.keys + int64_t{table_} * plan.sizes.levels * plan.sizes.level_samples;
    const int first = first_record_ + chunk * plan.chunk_samples;
    const int end = min(first + plan.chunk_samples, first_record_ + plan.sizes.level_samples);
    Run run{.end = first};
#pragma unroll 1
    for (int cell = 0; cell < 3; ++cell) {
      run = {run.middle, run.end, run.end};
#pragma unroll 1
      for (int step = 1 << (31 - __clz(end - first)); step > 0; step /= 2) {
        if (run.end + step <= end && keys[run.end + step - 1] < first_cell_ + cell) run.end += step;
      }
    }
    return run;
  }

  template <class Offset>
  __device__ __forceinline__ Run read(int chunk) const {
    const Offset* at = static_cast<const Offset*>(partition_.offsets) + first_cell_ +
                       chunk * partition_.plan.chunk_offsets;
    const int first = first_record_ + chunk * partition_.plan.chunk_samples;
    return {first + __ldg(at), first + __ldg(at + 1), first + __ldg(at + 2)};
  }

  const Partition& partition_;
  bool has_offsets_;
  int table_;
  int first_record_;
  int64_t first_cell_;  // Its offset's index, or its key.
};

// The warp's runs, end to end, each followed by its lane's `padding`.
template <class Real>
class TermList {
 public:
  struct Term {
    Record<Real> record;
    int run;
    bool is_right;
    bool is_padding;
    bool ends_lines;  // It is the last of an odd lane and the lane before.

    __device__ __forceinline__ int source() const { return is_padding ? -1 : record.source; }

    __device__ __forceinline__ Real factor() const {
      const auto [fx, top, bottom] = record.weights;
      return (run % 2 == 0 ? bottom : top) * (is_right ? fx : 1 - fx);
    }
  };

  __device__ __forceinline__ TermList(const Record<Real>* records, const Run& run, int padding)
      : records_(records), run_(run) {
    const int length = run.length() + padding;
    end_ = length;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kWholeWarp, end_, distance);
      if (threadIdx.x % kWarpSize >= distance) end_ += before;
    }
    run_.begin -= end_ - length;
    size = __shfl_sync(kWholeWarp, end_, kWarpSize - 1);
  }

  // Called by the whole warp. Past the end, all is padding.
  __device__ __forceinline__ Term at(int place) const {
    Term term{};
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      term.run += __shfl_sync(kWholeWarp, end_, term.run + step - 1) <= place ? step : 0;
    }
    const int record = place + __shfl_sync(kWholeWarp, run_.begin, term.run);
    term.is_right = record < __shfl_sync(kWholeWarp, run_.middle, term.run);
    term.is_padding = record >= __shfl_sync(kWholeWarp, run_.end, term.run);
    term.ends_lines = place + 1 == __shfl_sync(kWholeWarp, end_, term.run | 1);
    if (!term.is_padding) term.record = records_[record];
    return term;
  }

  int size;

 private:
  const Record<Real>* records_;
  Run run_;  // Its `begin` less the terms before it.
  int end_;  // Of this lane's run, in the list.
};

}  // namespace warpgather::sorted_scatter
