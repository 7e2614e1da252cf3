#include "sampling/geometric_kernel_attn/problem.h"

namespace warpgather::geometric_kernel_attn {

ms_deform_attn::Problem checked_problem(const Inputs& inputs) {
  return ms_deform_attn::checked_problem(Checker("geometric_kernel_attn"),
                                         {.value = inputs.value,
                                          .spatial_shapes = inputs.spatial_shapes,
                                          .level_start_index = inputs.level_start_index,
                                          .locations = inputs.locations,
                                          .weights = inputs.weights},
                                         AnySampler(PixelSampler{}));
}

std::array<int64_t, 3> output_shape(const Inputs& inputs) {
  return checked_problem(inputs).output_shape();
}

}  // namespace warpgather::geometric_kernel_attn
