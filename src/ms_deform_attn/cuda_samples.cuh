// Reads a sample's location and weight, and writes their gradients, in any dtype and alignment.
#pragma once

#include "common/bilinear.h"
#include "common/cuda/packet.cuh"
#include "ms_deform_attn/problem.h"

namespace warpgather::ms_deform_attn {

template <class Real>
struct Sample {
  // The default is far off every map.
  Real u = -2;
  Real v = -2;
  Real weight = 0;

  __device__ __forceinline__ Cell<Real> cell_on(const Level& level) const {
    return locate(u, v, level.height, level.width, level.start);
  }
};

template <class Real>
__device__ __forceinline__ Sample<Real> read_sample(const Problem& problem, int64_t index) {
  if (problem.has_plain_samples) {
    const auto pair =
        Packet<Real, 2>::read(static_cast<const Real*>(problem.locations) + 2 * index);
    return {pair[0], pair[1], __ldg(static_cast<const Real*>(problem.weights) + index)};
  }
  Sample<Real> sample;
  with_stored_type<Real>(problem.locations_dtype, [&]<class T>() {
    const T* location = static_cast<const T*>(problem.locations) + 2 * index;
    sample.u = Packet<T, 1>::read(location)[0];
    sample.v = Packet<T, 1>::read(location + 1)[0];
  });
  with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
    sample.weight = Packet<T, 1>::read(static_cast<const T*>(problem.weights) + index)[0];
  });
  return sample;
}

template <class Real>
__device__ __forceinline__ void write_sample_gradient(const Problem& problem,
                                                      const Gradients& gradients, int64_t index,
                                                      const SampleGradient<Real>& gradient) {
  if (gradients.locations != nullptr) {
    with_stored_type<Real>(problem.locations_dtype, [&]<class T>() {
      T* location = static_cast<T*>(gradients.locations) + 2 * index;
      if (is_aligned(gradients.locations, 2 * sizeof(T))) {
        Packet<T, 2>::write(location, {gradient.u, gradient.v});
      } else {
        location[0] = narrow<T>(gradient.u);
        location[1] = narrow<T>(gradient.v);
      }
    });
  }
  if (gradients.weights != nullptr) {
    with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
      static_cast<T*>(gradients.weights)[index] = narrow<T>(gradient.weight);
    });
  }
}

}  // namespace warpgather::ms_deform_attn
