// Compiled once per instruction set, without fused multiply-add (see to_pixels).
#include "ms_deform_attn/cpu_samples.h"

#include "common/bilinear.h"
#include "common/cpu/slab.h"

namespace warpgather::WARPGATHER_ISA {

using ms_deform_attn::CpuTask;
using ms_deform_attn::Gradients;
using ms_deform_attn::Problem;
using ms_deform_attn::SampleBlock;

namespace {

template <class Real>
SampleBlock<Real> block_in(std::byte* scratch, const Problem& problem) {
  Arena arena(scratch);
  return {arena, problem};
}

}  // namespace

template <class Real>
SampleWalk<Real>::SampleWalk(const Problem& problem, const CpuTask& task)
    : block(block_in<Real>(task.scratch, problem)),
      samples((task.last_level - task.first_level) * problem.points),
      problem_(problem),
      task_(task),
      first_query_(task.first_query),
      most_queries_(smaller(task.last_query - task.first_query,
                            (block.capacity - block.kPadding) / samples)) {
  int64_t sample = 0;
  for (int64_t query = 0; query < most_queries_; ++query) {
    for (int64_t level = task.first_level; level < task.last_level; ++level) {
      for (int32_t point = 0; point < problem.points; ++point, ++sample) {
        block.heights[sample] = task.levels[level].height;
        block.widths[sample] = task.levels[level].width;
        block.starts[sample] = task.levels[level].start;
      }
    }
  }
}

template <class Real>
bool SampleWalk<Real>::advance() {
  first_query_ += queries;
  queries = smaller(most_queries_, task_.last_query - first_query_);
  if (queries == 0) return false;
  read_field(problem_.locations, problem_.locations_dtype, 2, block.locations);
  read_field(problem_.weights, problem_.weights_dtype, 1, block.weights);
  locate_corners();
  if (task_.table.is_cold) prefetch_corners();
  return true;
}

// Copies `width` numbers a sample into the block.
template <class Real>
void SampleWalk<Real>::read_field(const void* source, DType dtype, int64_t width,
                                  Real* target) const {
  const int64_t count = samples * width;
  const int64_t step = int64_t{problem_.heads} * problem_.samples * width;
  const int64_t first = (row(0) * problem_.samples + task_.first_level * problem_.points) * width;
  dispatch_float(dtype, [&]<class T>() {
    if constexpr (std::is_same_v<RealFor<T>, Real>) {
      for (int64_t query = 0; query < queries; ++query) {
        const T* numbers = static_cast<const T*>(source) + first + query * step;
        prefetch(numbers, queries * step, count);
        convert(numbers, target + query * count, count);
      }
    }
  });
}

template <class Real>
void SampleWalk<Real>::write_field(const Real* source, int64_t width, void* target,
                                   DType dtype) const {
  const int64_t count = samples * width;
  const int64_t step = problem_.heads * count;
  dispatch_float(dtype, [&]<class T>() {
    if constexpr (std::is_same_v<RealFor<T>, Real>) {
      for (int64_t query = 0; query < queries; ++query) {
        T* numbers = static_cast<T*>(target) + row(query) * count;
        prefetch(numbers, queries * step, count);
        convert(source + query * count, numbers, count);
      }
    }
  });
}

template <class Real>
void SampleWalk<Real>::locate_corners() {
  using Bits = std::conditional_t<sizeof(Real) == sizeof(float), uint32_t, uint64_t>;
  const SampleBlock<Real> b = block;  // A copy, which the stores below cannot alias.
  const int64_t count = queries * samples;
  WARPGATHER_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    const Cell<Real> cell =
        locate(b.locations[2 * i], b.locations[2 * i + 1], b.heights[i], b.widths[i], b.starts[i]);
    const Real weight = same_bits<Real>(bits_if(cell.inside != 0, same_bits<Bits>(b.weights[i])));
    const int32_t width = b.widths[i];
    const auto coefficients = corner_coefficients(line_weights(cell.fx, cell.fy, weight));
    b.fx[i] = cell.fx;
    b.fy[i] = cell.fy;
    b.inside[i] = cell.inside;
    for (int corner = 0; corner < kCorners; ++corner) {
      const int32_t row = corner_row(cell.row, width, corner);
      b.coefficients[corner * b.capacity + i] = coefficients.at[corner];
      b.rows[corner * b.capacity + i] = (cell.inside & (1U << corner)) != 0 ? row : -1;
    }
  }

  const auto table = reinterpret_cast<uintptr_t>(task_.table.rows);
  const auto outside = reinterpret_cast<uintptr_t>(task_.table.outside);
  const uint32_t stride = task_.table.stride;
  for (int corner = 0; corner < kCorners; ++corner) {
    const int32_t* rows = b.rows + corner * b.capacity;
    uintptr_t* addresses = b.addresses + corner * b.capacity;
    WARPGATHER_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      const uintptr_t address = table + uint64_t{static_cast<uint32_t>(rows[i])} * stride;
      addresses[i] = rows[i] < 0 ? outside : address;
    }
    for (int64_t i = 0; i < ms_deform_attn::kCpuPrefetchSamples; ++i)
      addresses[count + i] = outside;
  }
}

template <class Real>
void SampleWalk<Real>::prefetch_corners() const {
  const int64_t lines = ceil_div(problem_.channels * size_of(problem_.value_dtype), kLineBytes);
  const SampleBlock<Real> b = block;
  const int64_t count = queries * samples;
  for_each_run<4>(lines, [&]<int kLines>(int64_t line) {
    for (int64_t i = 0; i < count; ++i) {
      for (int corner = 0; corner < kCorners; ++corner) {
        prefetch(b.addresses[corner * b.capacity + i] + line * kLineBytes, kLines * kLineBytes);
      }
    }
  });
}

template <class Real>
void SampleWalk<Real>::write_gradients(const Gradients& gradients) {
  const SampleBlock<Real> b = block;
  const int64_t count = queries * samples;
  WARPGATHER_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    const SampleGradient<Real> gradient =
        sample_gradient(b.dots + kCorners * i, b.fx[i], b.fy[i], b.weights[i], b.heights[i],
                        b.widths[i], b.inside[i] != 0);
    b.locations[2 * i] = gradient.u;
    b.locations[2 * i + 1] = gradient.v;
    b.weights[i] = gradient.weight;
  }
  if (gradients.locations != nullptr) {
    write_field(b.locations, 2, gradients.locations, problem_.locations_dtype);
  }
  if (gradients.weights != nullptr) {
    write_field(b.weights, 1, gradients.weights, problem_.weights_dtype);
  }
}

template class SampleWalk<float>;
template class SampleWalk<double>;

}  // namespace warpgather::WARPGATHER_ISA
