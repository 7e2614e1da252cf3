// The public functions, on inputs that are already checked. Geometric kernel attention is these
// with another sampler.
#pragma once

#include <cstddef>

#include "sampling/attention/problem.h"

namespace warpgather::ms_deform_attn::engine {

size_t forward_workspace_bytes(const Problem& problem, const CpuContext& context);
size_t forward_workspace_bytes(const Problem& problem, const CudaContext& context);

void forward(const Problem& problem, void* output, Workspace workspace, const CpuContext& context);
void forward(const Problem& problem, void* output, Workspace workspace, const CudaContext& context);

size_t backward_workspace_bytes(const Problem& problem, const Gradients& gradients,
                                const CpuContext& context);
size_t backward_workspace_bytes(const Problem& problem, const Gradients& gradients,
                                const CudaContext& context);

void backward(const Problem& problem, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CpuContext& context);
void backward(const Problem& problem, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context);

}  // namespace warpgather::ms_deform_attn::engine
