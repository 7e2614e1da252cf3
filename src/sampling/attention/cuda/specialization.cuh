// The usual kinds of input have kernels of their own. They are the general kernels, compiled for a
// problem in which some fields are constants: see specialization_of.
#pragma once

#include "core/dtype.h"
#include "sampling/attention/cuda/tuning.h"

namespace warpgather::ms_deform_attn {

// For a value that is stored as T.
template <Specialization kSpec, class T, int kTaps>
__device__ __forceinline__ Problem specialized(Problem problem) {
  if constexpr (kSpec != Specialization::general) {
    constexpr bool kIsLayer = kSpec == Specialization::layer;
    problem.sampler = kTaps == 1 ? Sampler::pixel : Sampler::bilinear;
    problem.softmax = kIsLayer;
    problem.weights_dtype = kIsLayer ? dtype_of<T>() : DType::float32;
    problem.locations_dtype = kTaps == 1 ? DType::int64 : problem.weights_dtype;
    problem.weight_bytes = size_of(problem.weights_dtype);
    problem.location_bytes = 2 * size_of(problem.locations_dtype);
    problem.has_even_levels = true;
    problem.has_aligned_pairs = true;
    problem.has_short_indices = true;
    problem.references.exist = kIsLayer;
  }
  return problem;
}

}  // namespace warpgather::ms_deform_attn
