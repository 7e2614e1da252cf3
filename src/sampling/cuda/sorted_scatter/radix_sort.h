// CUB's stable sort, compiled once for all operators.
#pragma once

#include <cuda_runtime_api.h>

#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::sorted_scatter {

// Enough for up to `count` pairs.
size_t radix_sort_storage_bytes(int64_t count);

// Sorts `buffers.pairs[0]` by keys below `key_limit`. Returns which of the two has the result.
int radix_sort(const Buffers& buffers, int64_t count, int64_t key_limit, cudaStream_t stream);

}  // namespace warpgather::sorted_scatter
