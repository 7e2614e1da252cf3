// Compiled once per instruction set, without fused multiply-add (see rounded_product).
#include "sampling/attention/cpu/samples.h"

#include "cpu/slab.h"
#include "cpu/softmax.h"
#include "sampling/attention/frame.h"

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

// Unlike a product with 0 or 1, this also drops a NaN.
template <class Real>
WARPGATHER_INLINE Real real_if(bool condition, Real real) {
  using Bits = std::conditional_t<sizeof(Real) == sizeof(float), uint32_t, uint64_t>;
  return same_bits<Real>(bits_if(condition, same_bits<Bits>(real)));
}

// From a point of DCN's kernel to its center, in pixels.
WARPGATHER_INLINE Pair<int32_t> radii_of(const DcnSampler& sampler, int64_t sample) {
  int x = static_cast<int>(sample) + static_cast<int>(sample >= sampler.removed_point);
  const int y = sampler.kernel_height.take_remainder(x);
  return {sampler.axes.x.radius - x * sampler.axes.x.dilation,
          sampler.axes.y.radius - y * sampler.axes.y.dilation};
}

// For each set of corners, all ones for those that are in it.
struct CornerMasks {
  uintptr_t at[1 << kCorners][kCorners];

  constexpr CornerMasks() : at() {
    for (int set = 0; set < 1 << kCorners; ++set) {
      for (int corner = 0; corner < kCorners; ++corner) at[set][corner] = -(set >> corner & 1);
    }
  }
};
alignas(kLineBytes) constexpr CornerMasks kCornerMasks;

}  // namespace

template <class Real>
SampleIterator<Real>::SampleIterator(const Problem& problem, const CpuTask& task,
                                     const Gradients& gradients)
    : block(block_in<Real>(task.scratch, problem)),
      quad_slots(kCorners / problem.taps()),
      problem_(problem),
      task_(task),
      heads_log2_(task.heads_log2),
      first_sample_(samples_on(task.levels, task.first_level).first),
      samples_(task.levels[task.last_level - 1].sample_end - first_sample_),
      first_query_(task.first_query) {
  slots = round_up(samples_, quad_slots);
  // A softmax needs the logits of the levels that are not this task's too.
  const int64_t room = problem.softmax ? round_up(problem.samples, quad_slots) : slots;
  most_queries_ = slots == 0 ? 0
                             : smaller(task.last_query - task.first_query,
                                       (block.capacity - block.kPadding) / room >> heads_log2_);
  query_heads_ahead = ms_deform_attn::kCpuPrefetchBlocks * most_queries_ * problem.heads;
  const auto dense = [&](int64_t width) {
    return Strides{.query = width * problem.samples * problem.heads + gradient_gap(width),
                   .head = width * problem.samples};
  };
  add_field(problem.locations, problem.locations_dtype, 2, problem.location_strides);
  add_field(problem.weights, problem.weights_dtype, 1, problem.weight_strides, problem.softmax);
  add_field(gradients.locations, problem.locations_dtype, 2, dense(2));
  add_field(gradients.weights, problem.weights_dtype, 1, dense(1));

  int64_t slot = 0;
  const auto add_slots = [&](const Level& level, int64_t entry, int64_t count) {
    for (const int64_t end = slot + count; slot < end; ++slot) {
      block.heights[slot] = level.height;
      block.widths[slot] = level.width;
      block.starts[slot] = level.start;
      if (problem.sampler.is<DcnSampler>()) {
        const auto [x, y] = radii_of(problem.sampler.as<DcnSampler>(), slot - entry * slots);
        block.radii[0][slot] = x;
        block.radii[1][slot] = y;
      }
      const uintptr_t stride = task.table.stride;
      const uintptr_t line = stride * level.width;
      const uintptr_t last = reinterpret_cast<uintptr_t>(task.table.rows) +
                             head_of(entry) * task.table.head_stride -
                             reinterpret_cast<uintptr_t>(task.table.outside);
      const uintptr_t corners[] = {last - line - stride, last - line, last - stride, last};
      const int taps = problem.taps();
      for (int tap = 0; tap < taps; ++tap) {
        block.first_rows[taps * slot + tap] = corners[kCorners - taps + tap];
      }
    }
  };
  for (int64_t entry = 0; entry < most_queries_ * heads(); ++entry) {
    for (int64_t level = task.first_level; level < task.last_level; ++level) {
      add_slots(task.levels[level], entry, samples_on(task.levels, level).count);
    }
    add_slots({}, entry, slots - samples_);  // On a map without pixels, whatever their location is.
  }
}

template <class Real>
void SampleIterator<Real>::add_field(const void* data, DType dtype, int64_t width, Strides strides,
                                     bool takes_all_levels) {
  if (data == nullptr) return;
  const int64_t size = size_of(dtype);
  const int64_t first = offset_of(0, strides) + (takes_all_levels ? 0 : first_sample_ * width);
  fields_[field_count_++] = {
      .first = static_cast<const std::byte*>(data) + first * size,
      .stride = strides.query * size,
      .ahead = ms_deform_attn::kCpuPrefetchBlocks * most_queries_ * strides.query * size,
      .bytes = ((heads() - 1) * strides.head +
                (takes_all_levels ? problem_.samples : samples_) * width) *
               size};
}

template <class Real>
bool SampleIterator<Real>::advance() {
  first_query_ += query_of(entries);
  entries = smaller(most_queries_, task_.last_query - first_query_) * heads();
  if (entries == 0) return false;
  first_query_head_ = problem_.query_head(task_.image, first_query_, task_.first_head);
  read_weights();
  problem_.has_integer_locations ? read_coordinates() : read_locations();
  problem_.sampler.visit([this]<class Sampler>(const Sampler& sampler) {
    if constexpr (std::is_same_v<Sampler, DcnSampler>) find_centers();
    if constexpr (Sampler::kTakesIntegers) {
      if (problem_.has_integer_locations) return locate(sampler, block.coordinates);
    }
    locate(sampler, block.locations);
  });
  if (problem_.taps() == kCorners) find_coefficients();
  problem_.taps() == 1 ? find_addresses<1>() : find_addresses<kCorners>();
  if (task_.table.is_cold) prefetch_rows();
  return true;
}

template <class Real>
template <class From, class To, class Body>
WARPGATHER_INLINE void SampleIterator<Real>::read_field(const From* source, int64_t width,
                                                        Strides strides, To* target,
                                                        const Body& body) const {
  const int64_t count = samples_ * width;
  const int64_t run = strides.head == count && slots == samples_ ? heads() : 1;
  source += offset_of(first_query_, strides) + first_sample_ * width;
  for (int64_t entry = 0; entry < entries; entry += run) {
    body(source + query_of(entry) * strides.query + head_of(entry) * strides.head,
         target + entry * slots * width, run * count);
  }
}

template <class Real>
void SampleIterator<Real>::read_reals(const void* source, DType dtype, int64_t width,
                                      Strides strides, Real* target) const {
  dispatch_computed_in<Real>(dtype, [&]<class T>() {
    read_field(static_cast<const T*>(source), width, strides, target,
               [](const T* from, Real* to, int64_t count) { convert(from, to, count); });
  });
}

template <class Real>
void SampleIterator<Real>::write_reals(const Real* source, int64_t width, void* target,
                                       DType dtype) const {
  const int64_t count = samples_ * width;
  const int64_t first_query = task_.image * problem_.queries + first_query_;
  dispatch_computed_in<Real>(dtype, [&]<class T>() {
    const int64_t run = slots == samples_ ? heads() : 1;
    for (int64_t entry = 0; entry < entries; entry += run) {
      T* numbers = static_cast<T*>(target) + query_head(entry) * count +
                   (first_query + query_of(entry)) * gradient_gap(width);
      convert(source + entry * slots * width, numbers, run * count);
    }
  });
}

template <class Real>
void SampleIterator<Real>::read_weights() {
  if (!problem_.softmax) {
    return read_reals(problem_.weights, problem_.weights_dtype, 1, problem_.weight_strides,
                      block.weights);
  }
  const int64_t count = problem_.samples;
  dispatch_computed_in<Real>(problem_.weights_dtype, [&]<class T>() {
    for (int64_t entry = 0; entry < entries; ++entry) {
      const T* logits = static_cast<const T*>(problem_.weights) +
                        offset_of(first_query_ + query_of(entry), problem_.weight_strides) +
                        head_of(entry) * problem_.weight_strides.head;
      convert(logits, block.logits + entry * count, count);
    }
  });
  softmax_rows(block.logits, entries, count);
  for (int64_t entry = 0; entry < entries; ++entry) {
    convert(block.logits + entry * count + first_sample_, block.weights + entry * slots, samples_);
  }
}

template <class Real>
void SampleIterator<Real>::read_locations() {
  const SampleBlock<Real> b = block;  // A copy, which the stores below cannot alias.
  const ms_deform_attn::References references = problem_.references;
  read_reals(problem_.locations, problem_.locations_dtype, 2, problem_.location_strides,
             references.exist ? b.offsets : b.locations);
  if (!references.exist) return;

  const int64_t points = problem_.points;
  const int64_t first_query = task_.image * problem_.queries + first_query_;
  for (int64_t level = task_.first_level; level < task_.last_level; ++level) {
    const Real pixel_width = 1 / static_cast<Real>(task_.levels[level].width);
    const Real pixel_height = 1 / static_cast<Real>(task_.levels[level].height);
    for (int64_t entry = 0; entry < entries; ++entry) {
      const auto [x, y] =
          frame_of(references, first_query + query_of(entry), level, pixel_width, pixel_height);
      const int64_t first = entry * slots + (level - task_.first_level) * points;
      for (int64_t i = first; i < first + points; ++i) {
        store<2>(b.scales + 2 * i, Vector<Real, 2>{x.scale, y.scale});
        store<2>(b.origins + 2 * i, Vector<Real, 2>{x.origin, y.origin});
      }
    }
  }
  WARPGATHER_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < 2 * entries * slots; ++i) {
    b.locations[i] =
        ms_deform_attn::FrameAxis<Real>{b.origins[i], b.scales[i]}.location(b.offsets[i]);
  }
}

template <class Real>
void SampleIterator<Real>::read_coordinates() {
  const auto read = [&]<class Int>(const Int* source) {
    read_field(source, 2, problem_.location_strides, block.coordinates,
               [](const Int* __restrict from, int32_t* __restrict to, int64_t count) {
                 for (int64_t i = 0; i < count; ++i) to[i] = whole_coordinate(from[i]);
               });
  };
  if (problem_.locations_dtype == DType::int32)
    return read(static_cast<const int32_t*>(problem_.locations));
  read(static_cast<const int64_t*>(problem_.locations));
}

template <class Real>
void SampleIterator<Real>::find_centers() {
  const DcnSampler sampler = problem_.sampler.as<DcnSampler>();
  constexpr int kLanes = kVectorBytes / sizeof(int32_t);
  const int64_t each = heads() * slots;
  for (int64_t query = 0; query < query_of(entries); ++query) {
    auto line = static_cast<int>(first_query_ + query);
    const int column = sampler.output_width.take_remainder(line);
    const int32_t x = column * sampler.axes.x.stride + sampler.axes.x.first_center;
    const int32_t y = line * sampler.axes.y.stride + sampler.axes.y.first_center;
    // The last vector runs on into the next query, or into the padding.
    for (int64_t i = query * each; i < (query + 1) * each; i += kLanes) {
      store_bytes(block.centers[0] + i, Vector<int32_t, kLanes>{} + x);
      store_bytes(block.centers[1] + i, Vector<int32_t, kLanes>{} + y);
    }
  }
}

// The sampler is a copy, as the block is.
template <class Real>
template <class Sampler, class Number>
void SampleIterator<Real>::locate(Sampler sampler, const Number* locations) {
  const SampleBlock<Real> b = block;
  const int64_t count = entries * slots;
  WARPGATHER_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    const int32_t width = b.widths[i];
    Sampler own = sampler;
    if constexpr (std::is_same_v<Sampler, DcnSampler>) {
      // To this one, the sample is the first of the first query, which takes no divisions.
      own.axes = {{.radius = b.radii[0][i], .first_center = b.centers[0][i]},
                  {.radius = b.radii[1][i], .first_center = b.centers[1][i]}};
      own.removed_point = 1;
    }
    const Cell<Real> cell = own.template locate<Real>(
        locations[2 * i], locations[2 * i + 1], Site{{b.heights[i], width, b.starts[i], 0}, 0, 0});
    b.inside[i] = cell.inside;
    if constexpr (Sampler::kTaps == 1) {
      b.coefficients[i] = real_if(cell.inside != 0, b.weights[i]);
      b.rows[i] = cell.row;
    } else {
      b.fx[i] = cell.fx;
      b.fy[i] = cell.fy;
      b.rows[i] = corner_row(cell.row, width, kCorners - 1);
    }
  }
}

// Apart from `locate`, whose iterations would be too long for the processor to overlap.
template <class Real>
void SampleIterator<Real>::find_coefficients() {
  const SampleBlock<Real> b = block;
  const int64_t count = entries * slots;
  WARPGATHER_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    const Real weight = real_if(b.inside[i] != 0, b.weights[i]);
    const auto coefficients = corner_coefficients(line_weights(b.fx[i], b.fy[i], weight));
    for (int corner = 0; corner < kCorners; ++corner) {
      b.coefficients[kCorners * i + corner] = coefficients.at[corner];
    }
  }
}

template <class Real>
template <int kTaps>
void SampleIterator<Real>::find_addresses() {
  const SampleBlock<Real> b = block;
  const int64_t count = entries * slots;
  const auto outside = reinterpret_cast<uintptr_t>(task_.table.outside);
  const uint32_t stride = task_.table.stride;
  if constexpr (kTaps == 1) {
    WARPGATHER_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      const uintptr_t row = b.first_rows[i] + uint64_t{b.rows[i]} * stride;
      b.addresses[i] = outside + bits_if(b.inside[i] != 0, row);
    }
  } else {
    constexpr int kLanes = smaller<int>(kCorners, kVectorBytes / sizeof(uintptr_t));
    using Addresses = Vector<uintptr_t, kLanes>;
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; ++i) {
      const uintptr_t offset = uint64_t{b.rows[i]} * stride;
      const uintptr_t* masks = kCornerMasks.at[b.inside[i]];
      for (int corner = 0; corner < kCorners; corner += kLanes) {
        const auto rows = load_bytes<Addresses>(b.first_rows + kCorners * i + corner) + offset;
        store_bytes(b.addresses + kCorners * i + corner,
                    outside + (rows & load_bytes<Addresses>(masks + corner)));
      }
    }
  }
  uintptr_t* padding = b.addresses + kTaps * count;
  for (int64_t i = 0; i < kTaps * ms_deform_attn::kCpuPrefetchSamples; ++i) padding[i] = outside;
}

template <class Real>
void SampleIterator<Real>::prefetch_rows() const {
  const int64_t bytes = problem_.channels * size_of(problem_.value_dtype);
  // Rows may start this far into a cache line.
  const int64_t first = reinterpret_cast<uintptr_t>(task_.table.rows) % kLineBytes;
  const int64_t step_bits = task_.table.stride | kLineBytes;
  const int64_t skipped = first | (kLineBytes - (step_bits & -step_bits));
  const int64_t lines = ceil_div(skipped + bytes, kLineBytes);
  const SampleBlock<Real> b = block;
  const int64_t count = entries * slots * problem_.taps();
  for_each_run<4>(lines, [&]<int kLines>(int64_t line) {
    for (int64_t quad = 0; quad < count; quad += kCorners) {
      for (int corner = 0; corner < kCorners; ++corner) {
        prefetch(b.addresses[quad + corner] + line * kLineBytes, kLines * kLineBytes);
      }
    }
  });
}

template <class Real>
template <class Sampler>
void SampleIterator<Real>::corner_gradients(Sampler sampler) {
  const SampleBlock<Real> b = block;
  const int64_t count = entries * slots;
  WARPGATHER_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    const SampleGradient<Real> gradient = sample_gradient(
        b.dots + kCorners * i, b.fx[i], b.fy[i], b.weights[i],
        sampler.template scale<Real>({b.heights[i], b.widths[i], 0, 0}), b.inside[i] != 0);
    b.locations[2 * i] = gradient.u;
    b.locations[2 * i + 1] = gradient.v;
    b.weight_gradients[i] = gradient.weight;
  }
}

// From the gradients of the locations to those of what they were made from.
template <class Real>
void SampleIterator<Real>::offset_gradients(Real* reference_terms) {
  const SampleBlock<Real> b = block;
  const ms_deform_attn::References references = problem_.references;
  for (int64_t entry = 0; reference_terms != nullptr && entry < entries; ++entry) {
    Real* terms = reference_terms + query_head(entry) * slots * references.numbers;
    for (int64_t i = entry * slots; i < (entry + 1) * slots; ++i, terms += references.numbers) {
      write_reference_terms(references, b.locations[2 * i], b.locations[2 * i + 1],
                            b.offsets[2 * i], b.offsets[2 * i + 1], b.inside[i] != 0, terms);
    }
  }
  const int64_t count = entries * slots;
  WARPGATHER_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    b.locations[2 * i] = real_if(b.inside[i] != 0, b.locations[2 * i] * b.scales[2 * i]);
    b.locations[2 * i + 1] =
        real_if(b.inside[i] != 0, b.locations[2 * i + 1] * b.scales[2 * i + 1]);
  }
}

template <class Real>
void SampleIterator<Real>::write_gradients(const Gradients& gradients) {
  const bool has_corners = problem_.taps() == kCorners;
  if (has_corners) {
    problem_.sampler.visit<SamplerWithTaps<kCorners>>(
        [this](const auto& sampler) { this->corner_gradients(sampler); });
  }
  if (problem_.references.exist) offset_gradients(static_cast<Real*>(gradients.reference_points));
  if (gradients.locations != nullptr) {
    write_reals(block.locations, 2, gradients.locations, problem_.locations_dtype);
  }
  if (gradients.weights == nullptr) return;
  Real* weight_gradients = has_corners ? block.weight_gradients : block.dots;
  for (int64_t entry = 0; problem_.softmax && entry < entries; ++entry) {
    softmax_gradient(block.weights + entry * slots, weight_gradients + entry * slots, samples_);
  }
  write_reals(weight_gradients, 1, gradients.weights, problem_.weights_dtype);
}

template class SampleIterator<float>;
template class SampleIterator<double>;

}  // namespace warpgather::WARPGATHER_ISA
