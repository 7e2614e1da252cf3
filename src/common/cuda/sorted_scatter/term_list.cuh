// The terms of a warp's rows, as one list.
//
// A row is a corner of two cells on each of two lines, so its records are two runs, and each lane
// looks up one run. Going through all 32 as one list makes a warp's time follow their total length,
// and not the longest.
#pragma once

#include "common/cuda/slice.cuh"
#include "common/cuda/sorted_scatter/turn.cuh"

namespace warpgather::sorted_scatter {

inline constexpr int kWarpRows = kWarpSize / 2;
// In a step, each group of lanes adds one term of the same row.
inline constexpr int kGroups = kWarpSize / kSliceLanes;

// The records that a row takes from one line of cells: as their right corner, and then their left.
struct Run {
  int begin = 0;
  int middle = 0;
  int end = 0;
};

template <class Offset>
__device__ __forceinline__ Run read_run(const void* offsets, int64_t index, int first_record) {
  const Offset* at = static_cast<const Offset*>(offsets) + index;
  return {first_record + __ldg(at), first_record + __ldg(at + 1), first_record + __ldg(at + 2)};
}

// The warp's runs, end to end. Even lanes have the line above their row, odd lanes its own, which
// is padded so that the row has whole steps.
template <class Real>
class TermList {
 public:
  struct Term {
    Record<Real> record;
    int run;
    bool is_right;
    bool is_padding;
    bool ends_row;

    __device__ __forceinline__ int source() const { return is_padding ? -1 : record.source; }

    __device__ __forceinline__ Real factor() const {
      const auto [fx, top, bottom] = record.weights;
      return (run % 2 == 0 ? bottom : top) * (is_right ? fx : 1 - fx);
    }
  };

  __device__ __forceinline__ TermList(const Record<Real>* records, const Run& run)
      : records_(records), run_(run) {
    int length = run.end - run.begin;
    const int above = __shfl_up_sync(kWholeWarp, length, 1);
    if (threadIdx.x % 2 == 1) length += -(above + length) & (kGroups - 1);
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
    term.ends_row = place + 1 == __shfl_sync(kWholeWarp, end_, term.run | 1);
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
