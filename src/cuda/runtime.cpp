#include "cuda/runtime.h"

#include <stdexcept>
#include <string>

#include "warpgather/context.h"

namespace warpgather {
namespace {

std::string cuda_version(int encoded) {
  return std::to_string(encoded / 1000) + "." + std::to_string(encoded % 1000 / 10);
}

std::string unbuilt_gpu_message() {
  int device = 0;
  cudaDeviceProp properties{};
  cudaGetDevice(&device);
  cudaGetDeviceProperties(&properties, device);
  const std::string architecture =
      std::to_string(properties.major) + "." + std::to_string(properties.minor);
  return "found " + std::string(properties.name) + " (architecture " + architecture +
         "), but this build has " + cuda_build() +
         ". Rebuild with TORCH_CUDA_ARCH_LIST=" + architecture +
         " set; 7.5 is the oldest that works";
}

std::string old_driver_message() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return (driver == 0 ? "found no NVIDIA driver"
                      : "found an NVIDIA driver for CUDA " + cuda_version(driver)) +
         ", but this build has " + cuda_build() +
         ". Install a newer driver, or rebuild with CUDACXX set to the nvcc of a toolkit that the "
         "driver supports";
}

}  // namespace

std::string cuda_build() {
  return "CUDA " + cuda_version(CUDART_VERSION) + ", architectures " WARPGATHER_CUDA_ARCHITECTURES;
}

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call, which may be fine, would report this error again.
  std::string message = cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += ": " + unbuilt_gpu_message();
  } else if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion ||
             status == cudaErrorStubLibrary) {
    message += ": " + old_driver_message();
  }
  throw std::runtime_error("warpgather: CUDA error: " + message);
}

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int result = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&result, attribute, device));
  return result;
}

void check_current_device(const Checker& check, Device device) {
  Device current;
  check_cuda(cudaGetDevice(&current.ordinal));
  if (device != current) {
    check.fail(check.table_name(), " must be on the current device, ", current, ", but is on ",
               device);
  }
}

unsigned checked_grid(const Checker& check, int64_t blocks) {
  if (blocks > INT32_MAX) {
    check.fail("the inputs must fit in ", INT32_MAX, " thread blocks, but need ", blocks,
               "; split the batch");
  }
  return static_cast<unsigned>(blocks);
}

}  // namespace warpgather
