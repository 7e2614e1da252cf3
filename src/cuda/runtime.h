// Host-side helpers around the CUDA runtime.
#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "core/check.h"

namespace warpgather {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr int kVecBytes = 16;  // The widest load.
inline constexpr int kVec4Size = 4;

// Up to this many levels travel with a kernel, whose blocks each check them. More are put in the
// workspace by launches of their own.
inline constexpr int kInlineLevels = kWarpSize;

// See slice.cuh.
inline constexpr int kSliceLanes = 8;
inline constexpr int kLaneChannels = kVec4Size;
inline constexpr int kSliceChannels = kSliceLanes * kLaneChannels;

// Throws std::runtime_error; where the build does not suit the machine, with the remedy.
void check_cuda(cudaError_t status);

inline void clear_async(void* data, int64_t bytes, cudaStream_t stream) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(data, 0, bytes, stream));
}

// Of the current device.
int device_attribute(cudaDeviceAttr attribute);

inline int64_t multiprocessors() {
  return device_attribute(cudaDevAttrMultiProcessorCount);
}

// Of a block, on the current device.
inline int shared_memory_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

// No kernel with much dynamic shared memory has more static than this.
inline constexpr int kStaticSharedBytes = 1024;

inline int most_dynamic_shared_bytes() {
  return shared_memory_limit() - kStaticSharedBytes;
}

void check_current_device(const Checker& check, Device device);

unsigned checked_grid(const Checker& check, int64_t blocks);

}  // namespace warpgather
