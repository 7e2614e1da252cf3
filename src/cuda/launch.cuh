// Kernel launches. Programmatic dependent launch (PDL) lets a kernel start while the one before it
// in the stream is still running, from architecture 9.0 on.
#pragma once

#include "cuda/runtime.h"

namespace warpgather {

// Once all blocks have called this, a next kernel that was launched with PDL may start.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Such a kernel calls this before it touches what the one before writes. Some thread must call
// it in any case, or later work could overtake that kernel.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// What goes between <<< and >>>.
struct Grid {
  Grid(dim3 blocks, unsigned threads, size_t shared_bytes, cudaStream_t stream,
       bool uses_pdl = false)
      : config{.gridDim = blocks,
               .blockDim = threads,
               .dynamicSmemBytes = shared_bytes,
               .stream = stream},
        uses_pdl(uses_pdl) {}

  cudaLaunchConfig_t config;
  bool uses_pdl;
};

// Of the code that this GPU runs, which may be for an older one: 90 for architecture 9.0.
template <class Kernel>
int compiled_architecture(Kernel* kernel) {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}

// Not code for an older architecture, which has no wait in it. Graphs take it from CUDA 12.3 on.
template <class Kernel>
bool supports_pdl(Kernel* kernel) {
  constexpr int kFirstVersion = 12030;
  int driver = 0;
  check_cuda(cudaDriverGetVersion(&driver));
  return CUDART_VERSION >= kFirstVersion && driver >= kFirstVersion &&
         compiled_architecture(kernel) >= 90;
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
  constexpr size_t kSharedBytesWithoutOptIn = 48 * 1024;
  if (grid.config.dynamicSmemBytes + kStaticSharedBytes > kSharedBytesWithoutOptIn) {
    // All that there is, because another thread may be about to launch this kernel with more.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    most_dynamic_shared_bytes()));
  }
  cudaLaunchAttribute pdl{};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  grid.config.attrs = &pdl;
  grid.config.numAttrs = grid.uses_pdl && supports_pdl(kernel);
  check_cuda(cudaLaunchKernelEx(&grid.config, kernel, arguments...));
}

}  // namespace warpgather
