#include <stdexcept>

#include "call.h"

const char* warpgather_version() {
  return WARPGATHER_VERSION;
}

// From the build, since the core's string could fail to be allocated.
const char* warpgather_cuda_build() {
#ifdef WARPGATHER_HAS_CUDA
  return WARPGATHER_CUDA_BUILD;
#else
  return nullptr;
#endif
}

warpgather_status warpgather_check_cuda_build() {
  return warpgather::c::guarded("check_cuda_build", [](const auto& /*call*/) {
#ifdef WARPGATHER_HAS_CUDA
    warpgather::check_cuda_build();
#else
    throw std::runtime_error("warpgather: this build is for the CPU only");
#endif
  });
}

warpgather_status warpgather_cpu_isa(const char** name) {
  return warpgather::c::guarded(
      "cpu_isa", [&](const auto& call) { call.required("name", name) = warpgather::cpu_isa(); });
}
