#pragma once

#include "sampling/cuda/sorted_scatter/partition.cuh"

namespace warpgather::sorted_scatter {

// Writes every row of the partition's tables in `target`, from their records and offsets.
void launch_row_sums(const Checker& check, const Partition& partition, const void* source,
                     void* target, cudaStream_t stream);

}  // namespace warpgather::sorted_scatter
