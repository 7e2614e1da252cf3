// The loops over channels. Compiled once per instruction set.
#include "ms_deform_attn/cpu_kernels.h"

#include <cstring>

#include "common/cpu/slab.h"
#include "ms_deform_attn/cpu_samples.h"

namespace warpgather::WARPGATHER_ISA {
namespace {

using ms_deform_attn::CpuTask;
using ms_deform_attn::Gradients;
using ms_deform_attn::Problem;

// The corners of one query's samples, from some channel on.
template <class Real>
class QueryCorners {
 public:
  QueryCorners(const SampleWalk<Real>& walk, int64_t query, int64_t channel)
      : addresses_(walk.block.addresses + query * walk.samples),
        coefficients_(walk.block.coefficients + query * walk.samples),
        capacity_(walk.block.capacity),
        channel_(channel) {}

  template <class T>
  [[nodiscard]] WARPGATHER_INLINE T* row(int64_t sample, int corner) const {
    return reinterpret_cast<T*>(addresses_[corner * capacity_ + sample]) + channel_;
  }

  [[nodiscard]] WARPGATHER_INLINE Real coefficient(int64_t sample, int corner) const {
    return coefficients_[corner * capacity_ + sample];
  }

  // Brings a later sample's slabs of `Row`s into the L1 cache. With narrow vectors a sample takes
  // so many instructions that the processor does not see that far ahead by itself.
  template <class Row, class S>
  WARPGATHER_INLINE void prefetch_after(int64_t sample) const {
    constexpr int64_t kBytes = int64_t{S::kLanes} * S::kParts * sizeof(Row);
    if constexpr (kVectorBytes < kLineBytes && kBytes >= kLineBytes) {
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto* slab = row<const Row>(sample + ms_deform_attn::kCpuPrefetchSamples, corner);
        for (int64_t line = 0; line < kBytes; line += kLineBytes) {
          __builtin_prefetch(reinterpret_cast<const std::byte*>(slab) + line);
        }
      }
    }
  }

 private:
  const uintptr_t* addresses_;
  const Real* coefficients_;
  int64_t capacity_;
  int64_t channel_;
};

// Calls `body.template operator()<Slab>(query, corners, channels)` for each slab of each query in
// the block. `channels` points at the slab in `dense`, which is shaped like the output.
template <class T, class Body>
WARPGATHER_INLINE void for_each_query_slab(const Problem& problem,
                                           const SampleWalk<RealFor<std::remove_const_t<T>>>& walk,
                                           T* dense, const Body& body) {
  const int64_t channels = problem.channels;
  const int64_t block_step = walk.queries * problem.heads * channels;
  for (int64_t query = 0; query < walk.queries; ++query) {
    T* row = dense + walk.row(query) * channels;
    prefetch(row, block_step, channels);
    for_each_run(channels, [&]<int kChannels>(int64_t channel) {
      body.template operator()<Slab<std::remove_const_t<T>, kChannels>>(
          query, QueryCorners(walk, query, channel), row + channel);
    });
  }
}

template <class T>
void forward_as(const Problem& problem, const CpuTask& task, T* output) {
  SampleWalk<RealFor<T>> walk(problem, task);
  const int64_t samples = walk.samples;
  const auto gather = [samples]<class S>(int64_t /*query*/, auto corners, T* target) {
    S sum{};
    for (int64_t sample = 0; sample < samples; ++sample) {
      corners.template prefetch_after<T, S>(sample);
      // Summed apart from `sum`, so that consecutive samples do not wait for each other.
      S blend = S::read(corners.template row<const T>(sample, 0));
      for (auto& part : blend.parts) part *= corners.coefficient(sample, 0);
      for (int corner = 1; corner < kCorners; ++corner) {
        const S pixel = S::read(corners.template row<const T>(sample, corner));
        for (int part = 0; part < S::kParts; ++part) {
          blend.parts[part] += pixel.parts[part] * corners.coefficient(sample, corner);
        }
      }
      for (int part = 0; part < S::kParts; ++part) sum.parts[part] += blend.parts[part];
    }
    sum.write(target);
  };
  while (walk.advance()) for_each_query_slab(problem, walk, output, gather);
}

template <class T>
void sample_gradients_as(const Problem& problem, const CpuTask& task, const T* grad_output,
                         const Gradients& gradients) {
  SampleWalk<RealFor<T>> walk(problem, task);
  const int64_t samples = walk.samples;
  RealFor<T>* dots = walk.block.dots;
  const auto multiply = [samples, dots]<class S>(int64_t query, auto corners, const T* source) {
    const S gradient = S::read(source);
    for (int64_t sample = 0; sample < samples; ++sample) {
      corners.template prefetch_after<T, S>(sample);
      typename S::Part products[kCorners];
      for (int corner = 0; corner < kCorners; ++corner) {
        products[corner] =
            gradient.dot_by_lane(S::read(corners.template row<const T>(sample, corner)));
      }
      add_lane_sums<S::kLanes>(dots + kCorners * (query * samples + sample), products[0],
                               products[1], products[2], products[3]);
    }
  };
  while (walk.advance()) {
    std::memset(dots, 0, walk.queries * samples * kCorners * sizeof(*dots));
    for_each_query_slab(problem, walk, grad_output, multiply);
    walk.write_gradients(gradients);
  }
}

template <class T>
void scatter_as(const Problem& problem, const CpuTask& task, const T* grad_output) {
  SampleWalk<RealFor<T>> walk(problem, task);
  const int64_t samples = walk.samples;
  const auto spread = [samples]<class S>(int64_t /*query*/, auto corners, const T* source) {
    const S gradient = S::read(source);
    for (int64_t sample = 0; sample < samples; ++sample) {
      corners.template prefetch_after<RealFor<T>, S>(sample);
      RealFor<T>* rows[kCorners];
      RealFor<T> factors[kCorners];
      for (int corner = 0; corner < kCorners; ++corner) {
        rows[corner] = corners.template row<RealFor<T>>(sample, corner);
        factors[corner] = corners.coefficient(sample, corner);
      }
      gradient.add_to_sums(rows, factors);
    }
  };
  while (walk.advance()) for_each_query_slab(problem, walk, grad_output, spread);
}

void forward(const Problem& problem, const CpuTask& task, void* output) {
  dispatch_float(problem.value_dtype,
                 [&]<class T>() { forward_as(problem, task, static_cast<T*>(output)); });
}

void sample_gradients(const Problem& problem, const CpuTask& task, const void* grad_output,
                      const Gradients& gradients) {
  dispatch_float(problem.value_dtype, [&]<class T>() {
    sample_gradients_as(problem, task, static_cast<const T*>(grad_output), gradients);
  });
}

void scatter(const Problem& problem, const CpuTask& task, const void* grad_output) {
  dispatch_float(problem.value_dtype,
                 [&]<class T>() { scatter_as(problem, task, static_cast<const T*>(grad_output)); });
}

void write_sums(const Problem& problem, const std::byte* sums, int64_t count, std::byte* target) {
  const int64_t channels = problem.channels;
  const int64_t step = problem.heads * channels;
  dispatch_float(problem.value_dtype, [&]<class T>() {
    for (int64_t pixel = 0; pixel < count; ++pixel) {
      const auto* source = reinterpret_cast<const RealFor<T>*>(sums) + pixel * channels;
      T* row = reinterpret_cast<T*>(target) + pixel * step;
      prefetch(row, ms_deform_attn::kCpuPrefetchRows * step, channels);
      for_each_run(channels, [&]<int kChannels>(int64_t channel) {
        Slab<T, kChannels>::read_sums(source + channel).write(row + channel);
      });
    }
  });
}

void pack(const Problem& problem, const std::byte* rows, int64_t count, std::byte* target) {
  const int64_t bytes = problem.channels * size_of(problem.value_dtype);
  const int64_t step = problem.pixel_stride;
  for (int64_t pixel = 0; pixel < count; ++pixel) {
    const std::byte* row = rows + pixel * step;
    prefetch(row, ms_deform_attn::kCpuPrefetchRows * step, bytes);
    for_each_run<kVectorBytes>(bytes, [&]<int kBytes>(int64_t first) {
      store_bytes(target + pixel * bytes + first, load_bytes<Vector<uint8_t, kBytes>>(row + first));
    });
  }
}

constexpr ms_deform_attn::CpuKernels kKernels{.forward = forward,
                                              .sample_gradients = sample_gradients,
                                              .scatter = scatter,
                                              .write_sums = write_sums,
                                              .pack = pack};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA

namespace warpgather::ms_deform_attn {

template <>
const CpuKernels& cpu_kernels<Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::kKernels;
}

}  // namespace warpgather::ms_deform_attn
