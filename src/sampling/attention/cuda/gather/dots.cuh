// The dot products of a round's rows with the output's gradient. Each lane gets those of its own
// sample.
#pragma once

#include "cuda/mma.cuh"
#include "sampling/attention/cuda/gather/rows.cuh"

namespace warpgather::ms_deform_attn {

template <class G>
struct StagedRows {
  TapRows<G::kTaps> rows;
};

template <class G>
using RowStaging = WarpStaging<StagedRows<G>, G::kLanes>;

template <class G>
struct Dots {
  typename G::Real at[G::kTaps];
};

// One lane's channels of a slice of the output's gradient.
template <class G>
struct GradientSlice {
  typename RowReader<G>::RowVec at[G::kVecs];

  __device__ __forceinline__ void read(const typename G::T* row, int slice, int channels) {
#pragma unroll
    for (int vec = 0; vec < G::kVecs; ++vec) {
      const int channel = slice + G::channel(vec);
      at[vec] = {};
      if (channel < channels) at[vec] = RowReader<G>::RowVec::read_now(row + channel);
    }
  }
};

// At each step of the sum over the group a lane keeps half of the samples and sends the others to
// its partner, so it takes one shuffle per product.
template <class G>
__device__ __forceinline__ Dots<G> shuffled_dots(const RowReader<G>& reader,
                                                 const GradientSlice<G>& gradient,
                                                 const RowStaging<G>& staging, int left) {
  constexpr int kHalf = G::kLanes / 2;
  Dots<G> dots[G::kLanes] = {};
  for_each_staged<dot_loads_in_flight(G::kTaps, sizeof(typename G::T))>(
      reader, staging, left, [&](int source, const auto& /*staged*/, const auto& vecs) {
#pragma unroll
        for (int tap = 0; tap < G::kTaps; ++tap) {
          auto& dot = dots[source].at[tap];
#pragma unroll
          for (int vec = 0; vec < G::kVecs; ++vec) {
#pragma unroll
            for (int i = 0; i < G::kWidth; ++i) dot += gradient.at[vec][i] * vecs.at[tap][vec][i];
          }
#pragma unroll
          for (int apart = 1; apart < kHalf; apart *= 2) {
            if ((source + 1) % (2 * apart) == 0)
              dot = reduce_scatter(dots[source - apart].at[tap], dot, apart);
          }
        }
      });
  Dots<G>& own = dots[G::kLanes - 1];
  if constexpr (kHalf > 0) {
#pragma unroll
    for (int tap = 0; tap < G::kTaps; ++tap) {
      own.at[tap] = reduce_scatter(dots[kHalf - 1].at[tap], own.at[tap], kHalf);
    }
  }
  return own;
}

#if __CUDA_ARCH__ >= 800
// Lane 4g + t gets [g, 2t] + [g + 8, 2t + 1] of the product.
template <class T>
__device__ __forceinline__ float two_matrix_entries(uint4 left, uint2 right) {
  MmaSums sums{};
  mma<T>(sums, left, right);
  return sums.at[0][0] + sums.at[1][1];
}

// On the tensor cores, where one instruction does the work of 18. Groups 2j and 2j + 1 must be of
// one subwarp. Each gives half of its gradient as a column, and lane j of each gets its group's
// dot.
template <class G>
__device__ __forceinline__ Dots<G> mma_dots(const RowReader<G>& reader,
                                            const GradientSlice<G>& gradient,
                                            const RowStaging<G>& staging, int left) {
  const uint32_t group = threadIdx.x % kWarpSize / G::kLanes;
  const uint4 words = gradient.at[0].words;
  const uint2 column = group % 2 == 0 ? uint2{words.x, words.z} : uint2{words.y, words.w};
  // A sample's dots take the place of its rows.
  const WarpStaging<Dots<G>, G::kLanes> results(staging);
  for_each_staged<dot_loads_in_flight(G::kTaps, sizeof(typename G::T))>(
      reader, staging, left, [&](int source, const auto& /*staged*/, const auto& vecs) {
        Dots<G> dots;
#pragma unroll
        for (int tap = 0; tap < G::kTaps; ++tap) {
          dots.at[tap] = two_matrix_entries<typename G::T>(vecs.at[tap][0].words, column);
        }
        if (threadIdx.x % G::kLanes == group / 2) results.write(source, dots);
      });
  __syncwarp();
  return results.read(threadIdx.x % G::kLanes);
}
#endif

template <class G>
__device__ __forceinline__ Dots<G> tap_dots(const RowReader<G>& reader,
                                            const GradientSlice<G>& gradient,
                                            const RowStaging<G>& staging, int left) {
#if __CUDA_ARCH__ >= 800
  if constexpr (has_mma_dots(G::kSpec, G::kWidth, G::kLanes, G::kTaps)) {
    return mma_dots(reader, gradient, staging, left);
  } else
#endif
  {
    return shuffled_dots(reader, gradient, staging, left);
  }
}

}  // namespace warpgather::ms_deform_attn
