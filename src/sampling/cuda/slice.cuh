// How scatters share out a row's channels: a group of kSliceLanes lanes works on a slice of them.
//
// With `kVector`, each lane has adjacent channels, which move in one instruction. Without, adjacent
// lanes have, so that each scalar access of a group fills a 32-byte sector.
#pragma once

#include "cuda/atomic.cuh"
#include "cuda/vec.cuh"

namespace warpgather {

// Which channel of the slice is this lane's i-th.
template <bool kVector>
__device__ __forceinline__ int slice_channel(int i) {
  const int lane = threadIdx.x % kSliceLanes;
  return kVector ? lane * kLaneChannels + i : i * kSliceLanes + lane;
}

// Zeros past the last of `channels`.
template <bool kVector, class T>
__device__ __forceinline__ Vec4<RealFor<T>> read_lane_channels(const T* slice, int channels) {
  Vec4<RealFor<T>> lane{};
  if constexpr (kVector) {
    if (slice_channel<true>(0) >= channels) return lane;
    const auto vec = Vec<T, kLaneChannels>::read(slice + slice_channel<true>(0));
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) lane.at[i] = vec[i];
  } else {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const int channel = slice_channel<false>(i);
      if (channel < channels) lane.at[i] = Vec<T, 1>::read(slice + channel)[0];
    }
  }
  return lane;
}

// `first` is this lane's first channel, from which `channels` are left; at least one.
template <bool kVector, class Real>
__device__ __forceinline__ void atomic_add_lane_channels(Real* first, const Vec4<Real>& sums,
                                                         int channels) {
  if constexpr (kVector) {
    atomic_add(first, sums);
  } else {
    __builtin_assume(__isGlobal(first));
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      if (i * kSliceLanes < channels) atomicAdd(first + i * kSliceLanes, sums.at[i]);
    }
  }
}

}  // namespace warpgather
