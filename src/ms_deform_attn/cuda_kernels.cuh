// The border between the CUDA entry points and the kernels.
#pragma once

#include "common/cuda/levels.cuh"
#include "ms_deform_attn/cuda_tuning.h"
#include "ms_deform_attn/problem.h"

namespace warpgather::ms_deform_attn {

struct Launch {
  const Problem& problem;
  LevelSource levels;
  cudaStream_t stream;
};

void launch_forward(const Launch& launch, const GatherShape& shape, void* output);

// Also fills `to_clear` with zeros, for an atomic scatter that follows.
void launch_sample_gradients(const Launch& launch, const GatherShape& shape,
                             const void* grad_output, const Gradients& gradients, Result to_clear);

// Adds the value's gradient to `sums`, which has its shape and the type that is computed in.
void launch_atomic_scatter(const Launch& launch, const ScatterShape& shape, const void* grad_output,
                           void* sums);

// Writes all of the value's gradient, in its own dtype.
void launch_sorted_scatter(const Launch& launch, const sorted_scatter::Plan& plan,
                           const sorted_scatter::Buffers& buffers, const void* grad_output,
                           void* grad_value);

}  // namespace warpgather::ms_deform_attn
