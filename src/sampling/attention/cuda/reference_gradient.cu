// The gradient of the reference points. A thread adds up the samples' terms for one number.
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/frame.h"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kThreads = 128;

template <class Real>
__global__ void reference_gradient_kernel(const __grid_constant__ Problem problem,
                                          const Real* terms, Real* gradient) {
  const int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (element >= problem.reference_elements()) return;
  gradient[element] = sum_reference_terms(problem, terms, element);
}

}  // namespace

void launch_reference_gradient(const Launch& launch, const void* terms, void* gradient) {
  const Problem& problem = launch.problem;
  const unsigned blocks =
      checked_grid(problem.check, ceil_div(problem.reference_elements(), kThreads));
  const auto launch_as = [&]<class Real>() {
    launch_kernel(reference_gradient_kernel<Real>, Grid(blocks, kThreads, 0, launch.stream),
                  problem, static_cast<const Real*>(terms), static_cast<Real*>(gradient));
  };
  problem.value_dtype == DType::float64 ? launch_as.operator()<double>()
                                        : launch_as.operator()<float>();
}

}  // namespace warpgather::ms_deform_attn
