// How scatters share out a row's channels: a group of kSliceLanes lanes works on a slice of them.
//
// With `kVector`, each lane has adjacent channels, which move in one instruction. Without, adjacent
// lanes have, so that each scalar access of a group fills a 32-byte sector.
#pragma once

#include "cuda/vec.cuh"

namespace warpgather {

// Which channel of the slice is this lane's i-th.
template <bool kVector>
__device__ __forceinline__ int slice_channel(int i) {
  const int lane = threadIdx.x % kSliceLanes;
  return kVector ? lane * kLaneChannels + i : i * kSliceLanes + lane;
}

template <class Real>
struct alignas(16) LaneChannels {
  Real at[kLaneChannels];
};

// Zeros past the last of `channels`.
template <bool kVector, class T>
__device__ __forceinline__ LaneChannels<RealFor<T>> read_lane_channels(const T* slice,
                                                                       int channels) {
  LaneChannels<RealFor<T>> lane{};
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
__device__ __forceinline__ void atomic_add_lane_channels(Real* first,
                                                         const LaneChannels<Real>& sums,
                                                         int channels) {
  __builtin_assume(__isGlobal(first));
#if __CUDA_ARCH__ >= 900
  constexpr bool kHasVectorAtomics = true;
#else
  constexpr bool kHasVectorAtomics = false;  // A newer GPU may be running this architecture's PTX.
#endif
  if constexpr (kVector && kHasVectorAtomics) {
    using Four = std::enable_if_t<kVector, float4>;  // Defers the lookup of its atomicAdd.
    atomicAdd(reinterpret_cast<Four*>(first), Four{sums.at[0], sums.at[1], sums.at[2], sums.at[3]});
  } else {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const int channel = kVector ? i : i * kSliceLanes;
      if (channel < channels) atomicAdd(first + channel, sums.at[i]);
    }
  }
}

}  // namespace warpgather
