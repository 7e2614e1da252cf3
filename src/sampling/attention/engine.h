// The public functions, on inputs that are already checked. Geometric kernel attention and DCN are
// these with other samplers.
#pragma once

#include <cstddef>

#include "sampling/attention/problem.h"

namespace warpgather::ms_deform_attn::engine {

size_t forward_workspace_bytes(const Problem& problem, const CpuContext& context);
size_t forward_workspace_bytes(const Problem& problem, const CudaContext& context);

void forward(const Problem& problem, void* output, const WorkspaceAllocator& allocate,
             const CpuContext& context);
void forward(const Problem& problem, void* output, const WorkspaceAllocator& allocate,
             const CudaContext& context);

size_t backward_workspace_bytes(const Problem& problem, const Gradients& gradients,
                                const CpuContext& context);
size_t backward_workspace_bytes(const Problem& problem, const Gradients& gradients,
                                const CudaContext& context);

void backward(const Problem& problem, const void* grad_output, const Gradients& gradients,
              const WorkspaceAllocator& allocate, const CpuContext& context);
void backward(const Problem& problem, const void* grad_output, const Gradients& gradients,
              const WorkspaceAllocator& allocate, const CudaContext& context);

}  // namespace warpgather::ms_deform_attn::engine
