// Wraps two calls of the CUDA runtime at link time, so that this GPU has the limits of one of
// architecture PRETENDED, such as 86.
#include <cuda_runtime_api.h>

// Weak, because the libraries without CUDA are linked with the same flags.
extern "C" {
[[gnu::weak]] cudaError_t __real_cudaDeviceGetAttribute(int*, cudaDeviceAttr, int);
[[gnu::weak]] cudaError_t __real_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int);
#pragma weak cudaFuncGetAttributes
}

namespace {

struct Gpu {
  int multiprocessors;
  int block_kilobytes;
  int multiprocessor_kilobytes;
};

#if PRETENDED == 75
constexpr Gpu kGpu{40, 64, 64};  // T4
#elif PRETENDED == 80
constexpr Gpu kGpu{108, 163, 164};  // A100
#elif PRETENDED == 86
constexpr Gpu kGpu{82, 99, 100};  // RTX 3090
#elif PRETENDED == 120
constexpr Gpu kGpu{170, 99, 100};  // RTX 5090
#else
#error "The architecture must be 7.5, 8.0, 8.6 or 12.0"
#endif

}  // namespace

extern "C" cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute,
                                                     int device) {
  const cudaError_t status = __real_cudaDeviceGetAttribute(value, attribute, device);
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = PRETENDED / 10;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = kGpu.multiprocessors;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = kGpu.block_kilobytes << 10;
  if (attribute == cudaDevAttrMaxSharedMemoryPerMultiprocessor) {
    *value = kGpu.multiprocessor_kilobytes << 10;
  }
  return status;
}

// A launch cannot have more shared memory than was granted here.
extern "C" cudaError_t __wrap_cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute,
                                                   int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    cudaFuncAttributes own{};
    if (const cudaError_t status = cudaFuncGetAttributes(&own, kernel)) return status;
    if (static_cast<int>(own.sharedSizeBytes) + value > kGpu.block_kilobytes << 10) {
      return cudaErrorInvalidValue;
    }
  }
  return __real_cudaFuncSetAttribute(kernel, attribute, value);
}
