// The gradient of a linear layer's bias. Only for CUDA: on the CPU, PyTorch's sum is as fast.
#pragma once

#include <cstdint>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::glue {

// All arrays are dense, and not empty. The matrix has float32 or 16 bits.
struct ColumnSums {
  const void* matrix;
  float* sums;
  float* partial_sums;  // [parts, columns]; not needed for one part.
  int64_t rows;
  int64_t columns;
  int32_t parts;  // Into which the rows are divided; at most 65535.
  DType dtype;
};

// The order of the additions depends only on the sizes and the alignment.
void run(const ColumnSums& sums, const CudaContext& context);

}  // namespace warpgather::glue
