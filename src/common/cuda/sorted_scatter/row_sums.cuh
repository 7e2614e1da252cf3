#pragma once

#include "common/cuda/sorted_scatter/turn.cuh"

namespace warpgather::sorted_scatter {

// Writes every row of the turn's tables in `target`, from their records and offsets.
void launch_row_sums(const Checker& check, const Turn& turn, const void* source, void* target,
                     cudaStream_t stream);

}  // namespace warpgather::sorted_scatter
