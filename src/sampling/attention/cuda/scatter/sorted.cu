// The value's gradient by the sorted scatter: its sources are the rows of the output's gradient.
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"
#include "sampling/attention/cuda/specialization.cuh"
#include "sampling/cuda/sorted_scatter/launch.cuh"
#include "sampling/cuda/sorted_scatter/row_sums.cuh"

namespace warpgather::ms_deform_attn {
namespace {

// A level's samples are numbered by query, then by point, as if all had the most points.
template <class Real, class Sampler, Specialization kSpec>
struct LevelSamples {
  Problem general;
  const void* softmax_stats;
  Divisor points;

  template <int kCount>
  __device__ __forceinline__ void read(sorted_scatter::Partition::Table table, const Level* levels,
                                       int level_index, const int (&indices)[kCount],
                                       Sample<Real> (&samples)[kCount]) const {
    const Problem problem = specialized<kSpec, Real, Sampler>(general);
    LevelPoint wanted[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int query = indices[i];
      const int point = points.take_remainder(query);
      wanted[i] = {query, point};
    }
    read_level_samples<Sampler>(problem, softmax_stats, levels, level_index, table.image,
                                table.head, wanted, samples);
  }

  __device__ __forceinline__ int source(int index) const { return points.quotient(index); }
};

}  // namespace

void launch_sorted_scatter(const Launch& launch, const sorted_scatter::Plan& plan,
                           const sorted_scatter::Buffers& buffers, const ScatterInputs& inputs,
                           void* grad_value, const std::function<void()>& beside_the_sort) {
  const Problem& problem = launch.problem;
  const auto launch_as =
      [&]<class Real, class Sampler, Specialization kSpec = Specialization::general>() {
        const LevelSamples<Real, Sampler, kSpec> samples{problem, inputs.softmax_stats,
                                                         Divisor(problem.points)};
        sorted_scatter::launch<Real>(plan, buffers, launch.levels, samples, launch.stream,
                                     beside_the_sort,
                                     [&](const sorted_scatter::Partition& partition) {
                                       launch_row_sums(problem.check, partition, inputs.grad_output,
                                                       grad_value, launch.stream);
                                     });
      };
  // The sorts take long to compile, so the rarer inputs share theirs.
  if (problem.value_dtype == DType::float64) return launch_as.operator()<double, UnknownSampler>();
  if (constexpr auto kPlain = Specialization::plain; specialization_of(problem) == kPlain) {
    const AnySampler& sampler = problem.sampler;
    if (sampler.is<BilinearSampler>())
      return launch_as.operator()<float, BilinearSampler, kPlain>();
    if (sampler.is<PixelSampler>()) return launch_as.operator()<float, PixelSampler, kPlain>();
  }
  if (problem.taps() == 1) return launch_as.operator()<float, SamplerWithTaps<1>>();
  launch_as.operator()<float, SamplerWithTaps<kCorners>>();
}

}  // namespace warpgather::ms_deform_attn
