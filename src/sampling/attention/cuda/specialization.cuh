// The usual kinds of input have kernels of their own. They are the general kernels, compiled for a
// problem in which some fields are constants: see specialization_of.
#pragma once

#include "core/dtype.h"
#include "sampling/attention/cuda/tuning.h"

namespace warpgather::ms_deform_attn {

// For a value that is stored as T. Unless the specialization is general, the sampler is known.
template <Specialization kSpec, class T, class Sampler>
__device__ __forceinline__ Problem specialized(Problem problem) {
  problem.has_integer_locations &= AnySampler::kMayTakeIntegers<Sampler>;
  problem.references.exist &= AnySampler::kMayTakeReferences<Sampler>;
  problem.has_dense_samples |= !AnySampler::kMayTakeStrides<Sampler>;
  problem.has_short_indices = kSpec != Specialization::general;
  if constexpr (kSpec != Specialization::general) {
    constexpr bool kIsLayer = kSpec == Specialization::layer;
    constexpr bool kHasIntegers = std::is_same_v<typename Sampler::UsualCoordinate, int64_t>;
    problem.softmax = kIsLayer;
    problem.weights_dtype = kIsLayer ? dtype_of<T>() : DType::float32;
    problem.locations_dtype = kHasIntegers ? DType::int64 : problem.weights_dtype;
    problem.weight_bytes = size_of(problem.weights_dtype);
    problem.location_bytes = 2 * size_of(problem.locations_dtype);
    problem.has_integer_locations = kHasIntegers;
    problem.has_dense_samples = true;
    problem.has_even_levels = true;
    problem.has_aligned_pairs = true;
    problem.references.exist = kIsLayer;
  }
  return problem;
}

// Calls `body.template operator()<kSpec>()`, with one that the sampler can have.
template <class Sampler, class Body>
void dispatch_specialization(Specialization spec, const Body& body) {
  using enum Specialization;
  if constexpr (Sampler::kTakesReferences) {
    if (spec == layer) return body.template operator()<layer>();
  }
  if constexpr (!std::is_void_v<typename Sampler::UsualCoordinate>) {
    if (spec == plain) return body.template operator()<plain>();
  }
  body.template operator()<general>();
}

// Calls `body.template operator()<Sampler, kSpec>()` for a scatter's kernel. The samplers that take
// one pixel share theirs, and only the bilinear one has specializations, if `kSpecializes`.
template <bool kSpecializes, class Body>
void dispatch_scatter(const Problem& problem, const Body& body) {
  using enum Specialization;
  problem.sampler.visit([&]<class S>(const S&) {
    if constexpr (kSpecializes && std::is_same_v<S, BilinearSampler>) {
      dispatch_specialization<S>(specialization_of(problem), [&]<Specialization kSpec>() {
        body.template operator()<S, kSpec>();
      });
    } else {
      body.template operator()<std::conditional_t<S::kTaps == 1, SamplerWithTaps<1>, S>, general>();
    }
  });
}

}  // namespace warpgather::ms_deform_attn
