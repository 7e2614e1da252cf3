// Geometric kernel attention is deformable attention's engine with the pixel sampler.
#pragma once

#include "sampling/attention/problem.h"
#include "warpgather/geometric_kernel_attn.h"

namespace warpgather::geometric_kernel_attn {

ms_deform_attn::Problem checked_problem(const Inputs& inputs);

inline ms_deform_attn::Gradients for_the_engine(const Gradients& gradients) {
  return {.value = gradients.value, .weights = gradients.weights};
}

}  // namespace warpgather::geometric_kernel_attn
