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
using ms_deform_attn::TableRows;

// One slab of the four rows of a quad.
template <class Real>
struct Quad {
  const uintptr_t* addresses;
  const Real* coefficients;
  int64_t channel;

  WARPGATHER_INLINE void advance() {
    addresses += kCorners;
    coefficients += kCorners;
  }

  // Corners count on into the later quads.
  template <class T>
  [[nodiscard]] WARPGATHER_INLINE T* row(int64_t corner) const {
    return reinterpret_cast<T*>(addresses[corner]) + channel;
  }

  // Those that belong to a row of T.
  template <class T>
  [[nodiscard]] WARPGATHER_INLINE Real* sums(int64_t corner, uintptr_t offset) const {
    constexpr size_t kElementBytes = sizeof(T), kWidening = sizeof(Real) / kElementBytes;
    return reinterpret_cast<Real*>(addresses[corner] * kWidening +
                                   (offset + channel * sizeof(Real)));
  }
};

// Into the L1 cache, for a later quad. The processor does not see that far ahead by itself.
template <class S, class T>
WARPGATHER_INLINE void prefetch_slab(const T* slab) {
  constexpr int64_t kBytes = int64_t{S::kLanes} * S::kParts * sizeof(T);
  for (int64_t line = 0; line + kLineBytes <= kBytes; line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(slab) + line);
  }
}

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

// Calls `body.template operator()<Slab>(first, quad, channels, step)` for each slab of each entry
// in the block. `quad` is the entry's first, and begins at `first` in the block's arrays.
// `channels` points at the slab in `dense`, which is shaped like the output.
template <class T, class Body>
WARPGATHER_INLINE void for_each_entry_slab(
    const Problem& problem, const SampleIterator<RealFor<std::remove_const_t<T>>>& iterator,
    T* dense, const Body& body) {
  const int64_t channels = problem.channels;
  const int64_t ahead = iterator.query_heads_ahead * channels;
  const int64_t entries = iterator.entries;
  const int64_t heads = iterator.heads();
  const int64_t corners = iterator.slots * problem.taps();
  const uintptr_t* addresses = iterator.block.addresses;
  using Real = RealFor<std::remove_const_t<T>>;
  const Real* coefficients = iterator.block.coefficients;
  for_each_slab<std::remove_const_t<T>>(channels, [&]<class S>(int64_t channel, int64_t step) {
    int64_t first = 0;
    for (int64_t entry = 0; entry < entries; entry += heads) {
      T* row = dense + iterator.query_head(entry) * channels;
      if (channel == 0) {
        prefetch(row, ahead, heads * channels);
        iterator.prefetch_samples_after(entry);
      }
      for (int64_t head = 0; head < heads; ++head, first += corners, row += channels) {
        body.template operator()<S>(first,
                                    Quad<Real>{addresses + first, coefficients + first, channel},
                                    row + channel, step);
      }
    }
  });
}

// From the first piece of a slab in the table to the second.
template <class S>
WARPGATHER_INLINE int64_t table_step(bool is_padded, int64_t step) {
  return is_padded ? S::kLanes * S::kPieceParts : step;
}

template <class T>
void forward_as(const Problem& problem, const CpuTask& task, T* output) {
  SampleIterator<RealFor<T>> iterator(problem, task);
  const int64_t quads = iterator.slots / iterator.quad_slots;
  const bool is_padded = task.table.is_padded;
  // With AVX-512 this loop is so short that prefetching costs up to 7%.
  const bool prefetches = kVectorBytes < kLineBytes && task.table.exceeds_l1;
  const int64_t later = problem.taps() * ms_deform_attn::kCpuPrefetchSamples;
  const auto gather = [=]<class S>(int64_t /*first*/, auto quad, T* target, int64_t step) {
    const int64_t row_step = table_step<S>(is_padded, step);
    S sum{};
    for (int64_t left = quads; left > 0; --left, quad.advance()) {
      for (int corner = 0; prefetches && corner < kCorners; ++corner) {
        prefetch_slab<S>(quad.template row<const T>(later + corner));
      }
      // Summed apart from `sum`, so that consecutive quads do not wait for each other.
      S blend = S::read(quad.template row<const T>(0), row_step);
      for (auto& part : blend.parts) part *= quad.coefficients[0];
      for (int corner = 1; corner < kCorners; ++corner) {
        blend.add(S::read(quad.template row<const T>(corner), row_step), quad.coefficients[corner]);
      }
      for (int part = 0; part < S::kParts; ++part) sum.parts[part] += blend.parts[part];
    }
    sum.write(target, step);
  };
  while (iterator.advance()) for_each_entry_slab(problem, iterator, output, gather);
}

// `kGathers` gives the samples' gradients, and `kScatters` the value's.
template <bool kGathers, bool kScatters, class T>
void backward_as(const Problem& problem, const CpuTask& task, const T* grad_output,
                 const Gradients& gradients) {
  using Real = RealFor<T>;
  using Row = std::conditional_t<kGathers, T, Real>;
  SampleIterator<Real> iterator(problem, task, gradients);
  const int64_t quads = iterator.slots / iterator.quad_slots;
  const bool is_padded = kScatters || task.table.is_padded;
  const bool prefetches = task.table.exceeds_l1;
  const int64_t later = problem.taps() * ms_deform_attn::kCpuPrefetchSamples;
  const bool has_corners = problem.taps() == kCorners;
  const uintptr_t offset = kGathers ? task.table.sums_offset : 0;
  Real* const all_dots = iterator.block.dots;
  const auto work = [=]<class S>(int64_t first, auto quad, const T* source, int64_t step) {
    const int64_t row_step = table_step<S>(is_padded, step);
    const S gradient = S::read(source, step);
    S once = gradient;
    once.drop_overlap(step);
    // Single pixels may repeat within a quad. In one loop with the corners, the compiler would
    // share the products, and so fuse them with their additions in some instantiations only.
    for (int64_t i = 0; kScatters && !has_corners && i < kCorners * quads; ++i) {
      if (prefetches) prefetch_slab<S>(quad.template sums<Row>(later + i, offset));
      gradient.template add_to_sums<1>({quad.template sums<Row>(i, offset)},
                                       {quad.coefficients[i]});
    }
    if (!kGathers && !has_corners) return;
    Real* dots = all_dots + first;
    for (int64_t left = quads; left > 0; --left, quad.advance(), dots += kCorners) {
      for (int corner = 0; prefetches && corner < kCorners; ++corner) {
        if constexpr (kGathers) prefetch_slab<S>(quad.template row<const T>(later + corner));
        if (kScatters && has_corners)
          prefetch_slab<S>(quad.template sums<Row>(later + corner, offset));
      }
      typename S::Part products[kCorners];
      Real* sums[kCorners];
      Real factors[kCorners];
      for (int corner = 0; corner < kCorners; ++corner) {
        if constexpr (kGathers) {
          products[corner] =
              once.dot_by_lane(S::read(quad.template row<const T>(corner), row_step));
        }
        sums[corner] = quad.template sums<Row>(corner, offset);
        factors[corner] = quad.coefficients[corner];
      }
      if constexpr (kGathers) {
        add_lane_sums<S::kLanes>(dots, products[0], products[1], products[2], products[3]);
      }
      if (kScatters && has_corners) gradient.add_to_sums(sums, factors);
    }
  };
  while (iterator.advance()) {
    if (kGathers) std::memset(all_dots, 0, iterator.entries * quads * kCorners * sizeof(Real));
    for_each_entry_slab(problem, iterator, grad_output, work);
    if (kGathers) iterator.write_gradients(gradients);
  }
}

void forward(const Problem& problem, const CpuTask& task, void* output) {
  dispatch_float(problem.value_dtype,
                 [&]<class T>() { forward_as(problem, task, static_cast<T*>(output)); });
}

template <bool kGathers, bool kScatters>
void backward(const Problem& problem, const CpuTask& task, const void* grad_output,
              const Gradients& gradients) {
  dispatch_float(problem.value_dtype, [&]<class T>() {
    backward_as<kGathers, kScatters>(problem, task, static_cast<const T*>(grad_output), gradients);
  });
}

// Calls `body.template operator()<Slab>(slab, padded, step)` for each slab of the tables' rows, and
// the same slab in a tensor like the value, whose memory is taken in order. Strides are in
// elements.
template <class Padded, class T, class Body>
WARPGATHER_INLINE void for_each_row_slab(const Problem& problem, const TableRows rows, T* tensor,
                                         int64_t pixel_stride, int64_t head_stride,
                                         const Body& body) {
  const int64_t padded_row = ms_deform_attn::padded_channels(problem.channels);
  const int64_t table = problem.pixels * padded_row;
  const uintptr_t ahead = ms_deform_attn::kCpuPrefetchRows * pixel_stride * sizeof(T);
  const auto take = [&]<class S>(int64_t channel, int64_t step) {
    const int64_t last_byte = (step + S::kLanes * (S::kParts - S::kPieceParts)) * sizeof(T) - 1;
    for (int64_t pixel = 0; pixel < rows.pixels; ++pixel) {
      uintptr_t later = 0;
      for (int64_t head = 0; head < rows.heads; ++head) {
        T* slab = tensor + pixel * pixel_stride + head * head_stride + channel;
        auto* padded = reinterpret_cast<Padded*>(rows.first) + head * table + pixel * padded_row;
        later = reinterpret_cast<uintptr_t>(slab) + ahead;
        prefetch(later, sizeof(T) * S::kLanes * S::kParts);
        body.template operator()<S>(slab, padded + channel, step);
      }
      prefetch(later + last_byte, 1);
    }
  };
  for_each_slab<std::remove_const_t<T>>(problem.channels, take);
}

void write_sums(const Problem& problem, const TableRows& sums, std::byte* target) {
  dispatch_float(problem.value_dtype, [&]<class T>() {
    const auto write = []<class S>(T* row, RealFor<T>* source, int64_t step) {
      S::read_sums(source).write(row, step);
      S{}.write_sums(source);
    };
    for_each_row_slab<RealFor<T>>(problem, sums, reinterpret_cast<T*>(target),
                                  int64_t{problem.heads} * problem.channels, problem.channels,
                                  write);
  });
}

template <class T>
void transpose(const Problem& problem, const std::byte* rows, int64_t count, T* target) {
  const int64_t padded = ms_deform_attn::padded_channels(problem.channels);
  const int64_t second_piece = padded - ms_deform_attn::piece_channels(problem.channels);
  const ms_deform_attn::StridedValue value = problem.value;
  for (int64_t place = 0; place < padded; ++place) {
    const int64_t channel = place < second_piece ? place : place - (padded - problem.channels);
    const std::byte* source = rows + channel * value.channel_stride;
    prefetch(source, count * value.pixel_stride, count * sizeof(T));
    for (int64_t pixel = 0; pixel < count; ++pixel) {
      target[pixel * padded + place] = load_bytes<T>(source + pixel * value.pixel_stride);
    }
  }
}

void pack(const Problem& problem, const std::byte* rows, const TableRows& target) {
  const ms_deform_attn::StridedValue value = problem.value;
  dispatch_float(problem.value_dtype, [&]<class T>() {
    if (problem.reads_in_place) {
      constexpr auto kSize = static_cast<int64_t>(sizeof(T));
      const auto copy = []<class S>(const T* source, T* row, int64_t step) {
        S::copy(source, step, row);
      };
      return for_each_row_slab<T>(problem, target, reinterpret_cast<const T*>(rows),
                                  value.pixel_stride / kSize, value.head_stride / kSize, copy);
    }
    const int64_t table = problem.pixels * ms_deform_attn::padded_channels(problem.channels);
    for (int64_t head = 0; head < target.heads; ++head) {
      transpose(problem, rows + head * value.head_stride, target.pixels,
                reinterpret_cast<T*>(target.first) + head * table);
    }
  });
}

constexpr ms_deform_attn::CpuKernels kKernels{.forward = forward,
                                              .sample_gradients = backward<true, false>,
                                              .scatter = backward<false, true>,
                                              .backward = backward<true, true>,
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
