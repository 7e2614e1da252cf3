// The interface between the public functions on CUDA and their kernels.
#pragma once

#include <functional>

#include "sampling/aggregation/problem.h"
#include "sampling/cuda/levels.cuh"
#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::deformable_aggregation {

struct Launch {
  const Problem& problem;
  LevelSource levels;
  cudaStream_t stream;
};

void launch_forward(const Launch& launch, void* output);

// The gradients of locations and weights. If it `uses_pdl`, it may run beside the kernel before it.
void launch_sample_gradients(const Launch& launch, const void* grad_output,
                             const Gradients& gradients, bool uses_pdl);

// `beside_the_sort` is called once, to queue work that needs nothing from the sort.
void launch_feature_gradient(const Launch& launch, const sorted_scatter::Plan& plan,
                             const sorted_scatter::Buffers& buffers, const void* grad_output,
                             const Gradients& gradients,
                             const std::function<void()>& beside_the_sort);

}  // namespace warpgather::deformable_aggregation
