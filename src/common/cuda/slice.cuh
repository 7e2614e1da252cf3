// How scatters share out a row's channels: a group of kSliceLanes lanes works on a slice of them.
//
// With `kVector`, each lane has adjacent channels, which move in one instruction. Without, adjacent
// lanes have, so that each scalar access of a group fills a 32-byte sector.
#pragma once

#include "common/cuda/packet.cuh"

namespace warpgather {

inline constexpr int kSliceLanes = 8;
inline constexpr int kLaneChannels = 4;
inline constexpr int kSliceChannels = kSliceLanes * kLaneChannels;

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
    const auto packet = Packet<T, kLaneChannels>::read(slice + slice_channel<true>(0));
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) lane.at[i] = packet[i];
  } else {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const int channel = slice_channel<false>(i);
      if (channel < channels) lane.at[i] = Packet<T, 1>::read(slice + channel)[0];
    }
  }
  return lane;
}

}  // namespace warpgather
