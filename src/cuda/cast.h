// What comes before and after atomic sums in float32.
#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "warpgather/tensor.h"

namespace warpgather {

// Zeroes whole, aligned vectors. With `uses_pdl`, it may run beside the kernel before it.
void launch_clear(void* sums, int64_t bytes, cudaStream_t stream, bool uses_pdl);

// Rounds float32 sums, aligned to 16 bytes, to a 16-bit dtype.
void launch_cast(const float* sums, void* target, DType dtype, int64_t count, cudaStream_t stream);

}  // namespace warpgather
