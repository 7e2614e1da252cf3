// The value's gradient by the sorted scatter: its sources are the rows of the output's gradient.
#include "common/cuda/sorted_scatter/launch.cuh"
#include "ms_deform_attn/cuda_kernels.cuh"
#include "ms_deform_attn/cuda_samples.cuh"

namespace warpgather::ms_deform_attn {
namespace {

// A level's samples are numbered by query, then by point.
template <class Real>
struct LevelSampler {
  Problem problem;
  Divisor points;

  __device__ __forceinline__ Sample<Real> read(sorted_scatter::Turn::Table table, int level,
                                               int index) const {
    const int point = points.take_remainder(index);
    const int64_t first = problem.row(table.image, 0, table.head) * problem.samples;
    const int64_t query_samples = int64_t{problem.heads} * problem.samples;
    return read_sample<Real>(problem,
                             first + level * problem.points + index * query_samples + point);
  }

  __device__ __forceinline__ int source(int index) const { return points.quotient(index); }
};

}  // namespace

void launch_sorted_scatter(const Launch& launch, const sorted_scatter::Plan& plan,
                           const sorted_scatter::Buffers& buffers, const void* grad_output,
                           void* grad_value) {
  const Problem& problem = launch.problem;
  const auto launch_as = [&]<class Real>() {
    sorted_scatter::launch<Real>(kCheck, plan, buffers, launch.levels,
                                 LevelSampler<Real>{problem, Divisor(problem.points)}, grad_output,
                                 grad_value, launch.stream);
  };
  if (problem.value_dtype == DType::float64) return launch_as.operator()<double>();
  launch_as.operator()<float>();
}

}  // namespace warpgather::ms_deform_attn
