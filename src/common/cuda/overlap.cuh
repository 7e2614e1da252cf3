// Lets a kernel start while the one before it in the stream is still running (architecture 9.0 on).
#pragma once

#include "common/cuda/runtime.h"

namespace warpgather {

// Once all blocks have called this, a next kernel that was launched as early may start.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// An early kernel calls this before it touches what the one before writes. Some thread must call
// it in any case, or later work could overtake that kernel.
__device__ __forceinline__ void wait_for_kernel_before() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

struct Grid {
  unsigned blocks;
  int threads;
  int shared_bytes;
  cudaStream_t stream;
  bool is_early;
};

// Not code for an older architecture, which has no wait in it. Graphs take it from CUDA 12.3 on.
inline bool can_start_early(const void* kernel) {
  constexpr int kFirstVersion = 12030;
  int driver = 0;
  cudaFuncAttributes attributes{};
  check_cuda(cudaDriverGetVersion(&driver));
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return CUDART_VERSION >= kFirstVersion && driver >= kFirstVersion && attributes.ptxVersion >= 90;
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = grid.blocks,
      .blockDim = static_cast<unsigned>(grid.threads),
      .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
      .stream = grid.stream,
      .attrs = &early,
      .numAttrs = grid.is_early && can_start_early(reinterpret_cast<const void*>(kernel))};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace warpgather
