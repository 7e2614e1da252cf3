// DCN is deformable attention's engine with the DCN sampler, on one level.
#pragma once

#include "sampling/attention/problem.h"
#include "warpgather/dcn.h"

namespace warpgather::dcn {

// It borrows the input's sizes.
ms_deform_attn::Problem checked_problem(const Inputs& inputs);

// Of inputs that have been checked, as is the next.
inline std::array<int64_t, 4> shape_of_output(const Inputs& inputs) {
  const std::span<const int64_t> sizes = inputs.weights.sizes;
  return {sizes[0], sizes[1], sizes[2], inputs.input.sizes[3]};
}

void check_grad_output(const Inputs& inputs, const TensorView& grad_output);

inline ms_deform_attn::Gradients for_the_engine(const Gradients& gradients) {
  return {.value = gradients.input, .locations = gradients.offsets, .weights = gradients.weights};
}

}  // namespace warpgather::dcn
