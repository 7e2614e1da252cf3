#include <string>

#include "warpgather/c_api.h"
#include "warpgather/context.h"

const char* warpgather_version() {
  return WARPGATHER_VERSION;
}

const char* warpgather_cuda_build() {
#ifdef WARPGATHER_HAS_CUDA
  static const std::string description = warpgather::cuda_build();
  return description.c_str();
#else
  return nullptr;
#endif
}
