// A machine that the build does not suit is told what was found, what was built, and the remedy.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <string>

#include "dense_tensor.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::testing {
namespace {

// The kernel must not get to run: the pointers are the host's.
std::string launch_error() {
  const Device gpu{0};
  const DenseTensor value(DType::float32, {1, 1, 1, 1});
  const DenseTensor locations(DType::float32, {1, 1, 1, 1, 1, 2});
  const DenseTensor weights(DType::float32, {1, 1, 1, 1, 1});
  DenseTensor shapes(DType::int32, {1, 2});
  shapes.set(0, std::array{1, 1});
  float output = 0;
  try {
    ms_deform_attn::forward(
        {value.view(gpu), shapes.view(), std::nullopt, locations.view(gpu), weights.view(gpu)},
        &output, {}, CudaContext{});
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "no error";
}

TEST(CudaErrors, ADriverThatIsMissingOrTooOld) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaErrorInsufficientDriver) {
    GTEST_SKIP() << "this machine's driver suits the build";
  }
  const std::string message = launch_error();
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "NVIDIA driver", message);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "this build has " + cuda_build(), message);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "Install a newer driver", message);
}

TEST(CudaErrors, AGpuForWhichNoCodeWasBuilt) {
  cudaDeviceProp gpu{};
  if (cudaGetDeviceProperties(&gpu, 0) != cudaSuccess || gpu.major < 8 ||
      !cuda_build().ends_with("architectures 7.5")) {
    GTEST_SKIP() << "needs a build for 7.5 alone, on a newer GPU";
  }
  const std::string message = launch_error();
  const std::string architecture = std::to_string(gpu.major) + "." + std::to_string(gpu.minor);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, gpu.name, message);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "this build has " + cuda_build(), message);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "TORCH_CUDA_ARCH_LIST=" + architecture, message);
}

}  // namespace
}  // namespace warpgather::testing
