// One lane's channels of a slice, in any row of one head.
#pragma once

#include "cuda/vec.cuh"
#include "sampling/attention/problem.h"

namespace warpgather::ms_deform_attn {

// It has four adjacent ones, which move `kWidth` at a time.
template <class Stored, int kWidth>
class LaneSlice {
 public:
  using T = Stored;
  static constexpr int kVecs = kLaneChannels / kWidth;

  struct alignas(16) Sums {
    float at[kVecs][kWidth];

    __device__ __forceinline__ float& operator[](int i) { return at[i / kWidth][i % kWidth]; }
  };

  struct Row {
    Vec<T, kWidth> vecs[kVecs];

    __device__ __forceinline__ void add_to(Sums& sums, float factor) const {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) sums[i] += factor * vecs[i / kWidth][i % kWidth];
    }
  };

  // A lane past the last channel repeats the work of the last that has any, which spares a test.
  __device__ __forceinline__ LaneSlice(const Problem& problem, int first_channel)
      : first_(min(first_channel, (problem.channels - 1) / kLaneChannels * kLaneChannels)),
        channels_(problem.channels - first_),
        row_bytes_(problem.heads * problem.channels * sizeof(T)) {}

  __device__ __forceinline__ Row read(const T* head, int row) const {
    Row found;
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      found.vecs[vec] = load_row<Vec<T, kWidth>>(head + first_, row, row_bytes_, true,
                                                 (has(vec) ? vec * kWidth : 0) * sizeof(T));
    }
    return found;
  }

  __device__ __forceinline__ void write_if(bool is_wanted, T* head, int row,
                                           const Sums& sums) const {
    T* target = offset_by(head + first_, row, row_bytes_);
    __builtin_assume(__isGlobal(target));
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      if (is_wanted & has(vec)) Vec<T, kWidth>::write(target + vec * kWidth, sums.at[vec]);
    }
  }

 private:
  __device__ __forceinline__ bool has(int vec) const {
    return vec == 0 || vec * kWidth < channels_;
  }

  int first_;
  int channels_;  // From this lane's first on.
  int32_t row_bytes_;
};

}  // namespace warpgather::ms_deform_attn
