#include "warpgather/c_api.h"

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
