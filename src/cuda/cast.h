#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "warpgather/tensor.h"

namespace warpgather {

// Rounds float32 sums, aligned to 16 bytes, to a 16-bit dtype.
void launch_cast(const float* sums, void* target, DType dtype, int64_t count, cudaStream_t stream);

}  // namespace warpgather
