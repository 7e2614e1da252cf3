// The loops over channels. Compiled once per instruction set.
#include "sampling/attention/cpu/kernels.h"

#include <cstring>

#include "cpu/slab.h"
#include "sampling/attention/cpu/samples.h"

namespace warpgather::WARPGATHER_ISA {
namespace {

using ms_deform_attn::CpuTask;
using ms_deform_attn::Gradients;
using ms_deform_attn::Problem;

// The quads of one query head, from some channel on.
template <class Real>
class Quads {
 public:
  Quads(const SampleIterator<Real>& iterator, int64_t entry, int64_t channel)
      : addresses_(iterator.block.addresses + entry * iterator.slots),
        coefficients_(iterator.block.coefficients + entry * iterator.slots),
        corner_step_(iterator.quad_slots == 1 ? iterator.block.capacity : 1),
        channel_(channel) {}

  // A quad goes by its first slot.
  template <class T>
  [[nodiscard]] WARPGATHER_INLINE T* row(int64_t quad, int corner) const {
    return reinterpret_cast<T*>(addresses_[corner * corner_step_ + quad]) + channel_;
  }

  [[nodiscard]] WARPGATHER_INLINE Real coefficient(int64_t quad, int corner) const {
    return coefficients_[corner * corner_step_ + quad];
  }

  // Brings a later quad's slabs of `Row`s into the L1 cache. The processor does not see that far
  // ahead by itself.
  template <class Row, class S>
  WARPGATHER_INLINE void prefetch_after(int64_t quad) const {
    constexpr int64_t kBytes = int64_t{S::kLanes} * S::kParts * sizeof(Row);
    if constexpr (kBytes >= kLineBytes) {
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto* slab = row<const Row>(quad + ms_deform_attn::kCpuPrefetchSamples, corner);
        for (int64_t line = 0; line < kBytes; line += kLineBytes) {
          __builtin_prefetch(reinterpret_cast<const std::byte*>(slab) + line);
        }
      }
    }
  }

 private:
  const uintptr_t* addresses_;
  const Real* coefficients_;
  int64_t corner_step_;
  int64_t channel_;
};

// Calls `body.template operator()<Slab>(first, step)` for each slab of a row.
template <class T, class Body>
WARPGATHER_INLINE void for_each_slab(int64_t channels, const Body& body) {
  const int piece = ms_deform_attn::piece_channels(channels);
  const int64_t rest = piece == 0 ? 0 : channels % 32;
  for_each_run(channels - rest, [&]<int kChannels>(int64_t first) {
    body.template operator()<Slab<T, kChannels>>(first, kChannels);
  });
  if (piece == 16) body.template operator()<Slab<T, 16, 2>>(channels - rest, rest - piece);
  if (piece == 8) body.template operator()<Slab<T, 8, 2>>(channels - rest, rest - piece);
}

// Calls `body.template operator()<Slab>(entry, quads, channels, step)` for each slab of each entry
// in the block. `channels` points at the slab in `dense`, which is shaped like the output.
template <class T, class Body>
WARPGATHER_INLINE void for_each_entry_slab(
    const Problem& problem, const SampleIterator<RealFor<std::remove_const_t<T>>>& iterator,
    T* dense, const Body& body) {
  const int64_t channels = problem.channels;
  const int64_t ahead = iterator.query_heads_ahead * channels;
  const int64_t entries = iterator.entries;
  for_each_slab<std::remove_const_t<T>>(channels, [&]<class S>(int64_t channel, int64_t step) {
    for (int64_t entry = 0; entry < entries; ++entry) {
      T* row = dense + iterator.query_head(entry) * channels;
      if (channel == 0) {
        prefetch(row, ahead, channels);
        iterator.prefetch_samples_after(entry);
      }
      body.template operator()<S>(entry, Quads(iterator, entry, channel), row + channel, step);
    }
  });
}

template <class T>
void forward_as(const Problem& problem, const CpuTask& task, T* output) {
  SampleIterator<RealFor<T>> iterator(problem, task);
  const int64_t slots = iterator.slots;
  const int64_t step = iterator.quad_slots;
  const auto gather = [=]<class S>(int64_t /*entry*/, auto quads, T* target, int64_t piece_step) {
    S sum{};
    for (int64_t quad = 0; quad < slots; quad += step) {
      // With AVX-512 this loop is so short that prefetching costs up to 7%.
      if constexpr (kVectorBytes < kLineBytes) quads.template prefetch_after<T, S>(quad);
      // Summed apart from `sum`, so that consecutive quads do not wait for each other.
      S blend = S::read(quads.template row<const T>(quad, 0), piece_step);
      for (auto& part : blend.parts) part *= quads.coefficient(quad, 0);
      for (int corner = 1; corner < kCorners; ++corner) {
        const S pixel = S::read(quads.template row<const T>(quad, corner), piece_step);
        for (int part = 0; part < S::kParts; ++part) {
          blend.parts[part] += pixel.parts[part] * quads.coefficient(quad, corner);
        }
      }
      for (int part = 0; part < S::kParts; ++part) sum.parts[part] += blend.parts[part];
    }
    sum.write(target, piece_step);
  };
  while (iterator.advance()) for_each_entry_slab(problem, iterator, output, gather);
}

template <class T>
void sample_gradients_as(const Problem& problem, const CpuTask& task, const T* grad_output,
                         const Gradients& gradients) {
  SampleIterator<RealFor<T>> iterator(problem, task, gradients);
  const int64_t slots = iterator.slots;
  const int64_t step = iterator.quad_slots;
  RealFor<T>* dots = iterator.block.dots;
  const int64_t taps = problem.taps();
  const auto multiply = [=]<class S>(int64_t entry, auto quads, const T* source,
                                     int64_t piece_step) {
    S gradient = S::read(source, piece_step);
    gradient.drop_overlap(piece_step);
    for (int64_t quad = 0; quad < slots; quad += step) {
      quads.template prefetch_after<T, S>(quad);
      typename S::Part products[kCorners];
      for (int corner = 0; corner < kCorners; ++corner) {
        products[corner] =
            gradient.dot_by_lane(S::read(quads.template row<const T>(quad, corner), piece_step));
      }
      add_lane_sums<S::kLanes>(dots + taps * (entry * slots + quad), products[0], products[1],
                               products[2], products[3]);
    }
  };
  while (iterator.advance()) {
    std::memset(dots, 0, iterator.entries * slots * taps * sizeof(*dots));
    for_each_entry_slab(problem, iterator, grad_output, multiply);
    iterator.write_gradients(gradients);
  }
}

template <class T>
void scatter_as(const Problem& problem, const CpuTask& task, const T* grad_output) {
  SampleIterator<RealFor<T>> iterator(problem, task);
  const int64_t slots = iterator.slots;
  const int64_t step = iterator.quad_slots;
  const auto spread = [=]<class S>(int64_t /*entry*/, auto quads, const T* source,
                                   int64_t piece_step) {
    const S gradient = S::read(source, piece_step);
    for (int64_t quad = 0; quad < slots; quad += step) {
      quads.template prefetch_after<RealFor<T>, S>(quad);
      RealFor<T>* rows[kCorners];
      RealFor<T> factors[kCorners];
      for (int corner = 0; corner < kCorners; ++corner) {
        rows[corner] = quads.template row<RealFor<T>>(quad, corner);
        factors[corner] = quads.coefficient(quad, corner);
      }
      if (step == 1) {
        gradient.add_to_sums(rows, factors);
        continue;
      }
      // Single pixels may repeat within a quad.
      for (int corner = 0; corner < kCorners; ++corner) {
        gradient.template add_to_sums<1>({rows[corner]}, {factors[corner]});
      }
    }
  };
  while (iterator.advance()) for_each_entry_slab(problem, iterator, grad_output, spread);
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
      const auto* source = reinterpret_cast<const RealFor<T>*>(sums) +
                           pixel * ms_deform_attn::sum_channels(channels);
      T* row = reinterpret_cast<T*>(target) + pixel * step;
      prefetch(row, ms_deform_attn::kCpuPrefetchRows * step, channels);
      for_each_slab<T>(channels, [&]<class S>(int64_t channel, int64_t piece_step) {
        S::read_sums(source + channel).write(row + channel, piece_step);
      });
    }
  });
}

template <class T>
void transpose(const Problem& problem, const std::byte* rows, int64_t count, T* target) {
  const int64_t channels = problem.channels;
  const ms_deform_attn::StridedValue value = problem.value;
  for (int64_t first = 0; first < count; first += ms_deform_attn::kCpuTransposedPixels) {
    const int64_t last = smaller(first + ms_deform_attn::kCpuTransposedPixels, count);
    for (int64_t channel = 0; channel < channels; ++channel) {
      const std::byte* source = rows + channel * value.channel_stride;
      prefetch(source, last * value.pixel_stride, (last - first) * sizeof(T));
      for (int64_t pixel = first; pixel < last; ++pixel) {
        target[pixel * channels + channel] = load_bytes<T>(source + pixel * value.pixel_stride);
      }
    }
  }
}

void pack(const Problem& problem, const std::byte* rows, int64_t count, std::byte* target) {
  if (!problem.reads_in_place) {
    return dispatch_float(problem.value_dtype, [&]<class T>() {
      transpose(problem, rows, count, reinterpret_cast<T*>(target));
    });
  }
  const int64_t bytes = problem.channels * size_of(problem.value_dtype);
  const int64_t step = problem.value.pixel_stride;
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
