// What each device gives the public functions. Only `clear` gets a problem that is empty.
#pragma once

#include <cstddef>

#include "sampling/aggregation/problem.h"

namespace warpgather::deformable_aggregation {

// The forward pass needs what a backward pass without gradients does.
size_t workspace_bytes(const Problem&, const Gradients&, const CpuContext&);
size_t workspace_bytes(const Problem&, const Gradients&, const CudaContext&);

void clear(const Problem&, const Result&, const CpuContext&);
void clear(const Problem&, const Result&, const CudaContext&);

void aggregate(const Problem&, void* output, const WorkspaceAllocator&, const CpuContext&);
void aggregate(const Problem&, void* output, const WorkspaceAllocator&, const CudaContext&);

void find_gradients(const Problem&, const void* grad_output, const Gradients&,
                    const WorkspaceAllocator&, const CpuContext&);
void find_gradients(const Problem&, const void* grad_output, const Gradients&,
                    const WorkspaceAllocator&, const CudaContext&);

}  // namespace warpgather::deformable_aggregation
