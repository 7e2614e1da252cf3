// The loops over channels. Compiled once per instruction set.
#include "sampling/aggregation/cpu/kernels.h"

#include <cstring>

#include "cpu/slab.h"
#include "sampling/aggregation/cpu/samples.h"

namespace warpgather::WARPGATHER_ISA::aggregation {
namespace {

using deformable_aggregation::CpuTask;
using deformable_aggregation::Gradients;
using deformable_aggregation::SortedTerms;
using deformable_aggregation::Term;

// Rows that are read side by side, while as many more are prefetched.
constexpr int64_t kBatchTerms = 8;

// Calls `body.template operator()<T, W>()` with the types of the features and the weights.
template <class Body>
WARPGATHER_INLINE void dispatch_types(const Problem& problem, const Body& body) {
  dispatch_float(problem.features_dtype, [&]<class T>() {
    dispatch_computed_in<RealFor<T>>(problem.weights_dtype,
                                     [&]<class W>() { body.template operator()<T, W>(); });
  });
}

// Sums of rows of one image's table: of its features, or of its output's gradient.
template <class T, class W>
class RowSum {
  using Real = RealFor<T>;

 public:
  RowSum(const Problem& problem, const CpuTask& task, int64_t image, const T* table)
      : groups_(problem.groups),
        group_channels_(problem.group_channels),
        table_(table),
        weights_(static_cast<const W*>(problem.weights) +
                 image * problem.anchors * problem.samples() * problem.groups),
        sums_(static_cast<Real*>(task.scratch)) {}

  // The next sum starts from this row, and not from zero.
  void start_from(const T* row) {
    const int64_t end = groups_ * group_channels_;
    for (int64_t channel = 0; channel < end; channel += group_channels_) {
      for_each_run(group_channels_, [&]<int kChannels>(int64_t first) {
        Slab<T, kChannels>::read(row + channel + first).write_sums(sums_ + channel + first);
      });
    }
    is_new_ = false;
  }

  // With a `target` the sum ends there, and the next call starts another.
  void add(const Term<Real>* terms, int64_t count, T* target) {
    for (; count > kBatchTerms; terms += kBatchTerms, count -= kBatchTerms) {
      add_batch(terms, kBatchTerms, count, nullptr);
    }
    add_batch(terms, count, count, target);
  }

 private:
  void add_batch(const Term<Real>* terms, int64_t count, int64_t known, T* target) {
    const int64_t channels = groups_ * group_channels_;
    const T* rows[kBatchTerms];
    const T* later_rows[kBatchTerms];
    const W* weights[kBatchTerms];
    for (int64_t i = 0; i < count; ++i) {
      const Term<Real>& later = terms[smaller(i + kBatchTerms, known - 1)];
      rows[i] = table_ + terms[i].row * channels;
      later_rows[i] = table_ + later.row * channels;
      weights[i] = weights_ + terms[i].sample * groups_;
      __builtin_prefetch(weights_ + later.sample * groups_);
    }
    const bool is_first = is_new_;
    for (int64_t group = 0; group < groups_; ++group) {
      for_each_run(group_channels_, [&]<int kChannels>(int64_t first) {
        using S = Slab<T, kChannels>;
        const int64_t channel = group * group_channels_ + first;
        S sum = is_first ? S{} : S::read_sums(sums_ + channel);
        for (int64_t i = 0; i < count; ++i) {
          prefetch(later_rows[i], channel, kChannels);
          const Real factor = terms[i].factor * load<1>(weights[i] + group)[0];
          const S slab = S::read(rows[i] + channel);
          for (int part = 0; part < S::kParts; ++part) sum.parts[part] += slab.parts[part] * factor;
        }
        target == nullptr ? sum.write_sums(sums_ + channel) : sum.write(target + channel);
      });
    }
    is_new_ = target != nullptr;
  }

  int64_t groups_;
  int64_t group_channels_;
  const T* table_;
  const W* weights_;
  Real* sums_;
  bool is_new_ = true;
};

template <class T>
const T* image_features(const Problem& problem, int64_t image) {
  return static_cast<const T*>(problem.features) + image * problem.image_elements();
}

template <class T, class W>
void aggregate(const Problem& problem, const CpuTask& task, int64_t anchor, T* target) {
  using Real = RealFor<T>;
  const int64_t image = anchor / problem.anchors;
  const auto first_sample = static_cast<int32_t>(anchor % problem.anchors * problem.samples());
  RowSum<T, W> sum(problem, task, image, image_features<T>(problem, image));
  Term<Real> terms[VisibleSamples<Real>::kCapacity * kCorners];
  for (VisibleSamples<Real> samples(problem, task.levels, anchor); samples.advance();) {
    int64_t count = 0;
    for (const VisibleSample<Real>& sample : samples) {
      for (int corner = 0; corner < kCorners; ++corner) {
        terms[count] = {sample.rows[corner], first_sample + sample.weight_row,
                        sample.shares.at[corner]};
        count += sample.rows[corner] >= 0 ? 1 : 0;
      }
    }
    sum.add(terms, count, nullptr);
  }
  sum.add(nullptr, 0, target);
}

// One anchor's gradients of locations and weights.
template <class T, class W>
class AnchorGradients {
  using Real = RealFor<T>;

 public:
  AnchorGradients(const Problem& problem, const CpuTask& task, int64_t anchor,
                  const void* grad_output, const Gradients& gradients)
      : problem_(problem),
        task_(task),
        anchor_(anchor),
        gradients_(gradients),
        features_(image_features<T>(problem, anchor / problem.anchors)),
        gradient_(static_cast<const T*>(grad_output) + anchor * problem.channels) {}

  void write() {
    clear(gradients_.locations, int64_t{2} * problem_.pairs() * size_of(problem_.locations_dtype));
    clear(gradients_.weights, int64_t{problem_.samples()} * problem_.groups * sizeof(W));
    int32_t pair = -1;
    Vector<Real, 2> location{};
    for (VisibleSamples<Real> samples(problem_, task_.levels, anchor_); samples.advance();) {
      for (const VisibleSample<Real>& sample : samples) {
        if (sample.pair != pair) {
          write_location(pair, location);
          pair = sample.pair;
          location = Vector<Real, 2>{};
        }
        location += visit(sample, *smaller(&sample + kBatchTerms / kCorners, samples.end() - 1));
      }
    }
    write_location(pair, location);
  }

 private:
  void clear(void* gradient, int64_t anchor_bytes) const {
    if (gradient == nullptr) return;
    std::memset(static_cast<std::byte*>(gradient) + anchor_ * anchor_bytes, 0, anchor_bytes);
  }

  [[nodiscard]] const T* row_of(int32_t row) const {
    return row < 0 ? static_cast<const T*>(task_.zeros)
                   : features_ + int64_t{row} * problem_.channels;
  }

  // Writes the gradients of a sample's weights, and returns what it adds to its location's.
  [[nodiscard]] Vector<Real, 2> visit(const VisibleSample<Real>& sample,
                                      const VisibleSample<Real>& later) const {
    const T* rows[kCorners];
    const T* later_rows[kCorners];
    for (int corner = 0; corner < kCorners; ++corner) {
      rows[corner] = row_of(sample.rows[corner]);
      later_rows[corner] = row_of(later.rows[corner]);
    }
    const int64_t groups = problem_.groups;
    const int64_t group_channels = problem_.group_channels;
    const int64_t first_weight = (anchor_ * problem_.samples() + sample.number) * groups;
    const W* weights = static_cast<const W*>(problem_.weights) +
                       (anchor_ * problem_.samples() + sample.weight_row) * groups;
    __builtin_prefetch(weights + (later.weight_row - sample.weight_row) * groups);
    const CornerValues<Real> shares = sample.shares;
    Real weighted[kCorners] = {};
    for (int64_t group = 0; group < groups; ++group) {
      Real dots[kCorners] = {};
      for_each_run(group_channels, [&]<int kChannels>(int64_t first) {
        using S = Slab<T, kChannels>;
        const int64_t channel = group * group_channels + first;
        const S gradient = S::read(gradient_ + channel);
        typename S::Part products[kCorners];
        for (int corner = 0; corner < kCorners; ++corner) {
          prefetch(later_rows[corner], channel, kChannels);
          products[corner] = gradient.dot_by_lane(S::read(rows[corner] + channel));
        }
        add_lane_sums<S::kLanes>(dots, products[0], products[1], products[2], products[3]);
      });
      const Real weight = load<1>(weights + group)[0];
      Real weight_gradient = 0;
      for (int corner = 0; corner < kCorners; ++corner) {
        weighted[corner] += weight * dots[corner];
        weight_gradient += shares.at[corner] * dots[corner];
      }
      if (gradients_.weights == nullptr) continue;
      store<1>(static_cast<W*>(gradients_.weights) + first_weight + group,
               Vector<Real, 1>{weight_gradient});
    }
    const SampleGradient<Real> gradient = sample_gradient(
        weighted, sample.fx, sample.fy, Real{1}, BilinearSampler::scale<Real>(*sample.level), true);
    return Vector<Real, 2>{gradient.u, gradient.v};
  }

  void write_location(int32_t pair, Vector<Real, 2> gradient) const {
    if (pair < 0 || gradients_.locations == nullptr) return;
    dispatch_computed_in<Real>(problem_.locations_dtype, [&]<class L>() {
      store<2>(static_cast<L*>(gradients_.locations) + 2 * (anchor_ * problem_.pairs() + pair),
               gradient);
    });
  }

  const Problem& problem_;
  const CpuTask& task_;
  int64_t anchor_;
  Gradients gradients_;
  const T* features_;
  const T* gradient_;
};

// Calls `body(pixel, term)` for each corner of an image's samples, in order.
template <class Real, class Body>
void for_each_term(const Problem& problem, const Level* levels, int64_t image, const Body& body) {
  for (int32_t anchor = 0; anchor < problem.anchors; ++anchor) {
    const int32_t first_sample = anchor * problem.samples();
    for (VisibleSamples<Real> samples(problem, levels, image * problem.anchors + anchor);
         samples.advance();) {
      for (const VisibleSample<Real>& sample : samples) {
        for (int corner = 0; corner < kCorners; ++corner) {
          if (sample.rows[corner] < 0) continue;
          body(int64_t{sample.rows[corner]},
               Term<Real>{anchor, first_sample + sample.weight_row, sample.shares.at[corner]});
        }
      }
    }
  }
}

// A counting sort. Counts are kept two places on, so that filling leaves the starts in place.
template <class Real>
void sort_terms_as(const Problem& problem, const Level* levels, int64_t image,
                   const SortedTerms& sorted) {
  int32_t* starts = sorted.starts;
  auto* terms = static_cast<Term<Real>*>(sorted.terms);
  std::memset(starts, 0, (problem.pixels + int64_t{2}) * sizeof(*starts));
  for_each_term<Real>(problem, levels, image,
                      [=](int64_t pixel, const Term<Real>& /*term*/) { ++starts[pixel + 2]; });
  for (int64_t pixel = 0; pixel < problem.pixels; ++pixel) starts[pixel + 2] += starts[pixel + 1];
  for_each_term<Real>(problem, levels, image, [=](int64_t pixel, const Term<Real>& term) {
    terms[starts[pixel + 1]++] = term;
  });
}

void forward(const Problem& problem, const CpuTask& task, void* output) {
  dispatch_types(problem, [&]<class T, class W>() {
    for (int64_t anchor = task.first; anchor < task.last; ++anchor) {
      aggregate<T, W>(problem, task, anchor, static_cast<T*>(output) + anchor * problem.channels);
    }
  });
}

void sample_gradients(const Problem& problem, const CpuTask& task, const void* grad_output,
                      const Gradients& gradients) {
  dispatch_types(problem, [&]<class T, class W>() {
    for (int64_t anchor = task.first; anchor < task.last; ++anchor) {
      AnchorGradients<T, W>(problem, task, anchor, grad_output, gradients).write();
    }
  });
}

void sort_terms(const Problem& problem, const Level* levels, int64_t image,
                const SortedTerms& sorted) {
  dispatch_float(problem.features_dtype,
                 [&]<class T>() { sort_terms_as<RealFor<T>>(problem, levels, image, sorted); });
}

void sum_terms(const Problem& problem, const CpuTask& task, int64_t image,
               const SortedTerms& sorted, const void* grad_output, const Gradients& gradients) {
  dispatch_types(problem, [&]<class T, class W>() {
    const auto* terms = static_cast<const Term<RealFor<T>>*>(sorted.terms);
    RowSum<T, W> sum(
        problem, task, image,
        static_cast<const T*>(grad_output) + image * problem.anchors * problem.channels);
    T* rows = static_cast<T*>(gradients.features) + image * problem.image_elements();
    for (int64_t pixel = task.first; pixel < task.last; ++pixel) {
      const int32_t first = sorted.starts[pixel];
      const int32_t count = sorted.starts[pixel + 1] - first;
      T* row = rows + pixel * problem.channels;
      if (gradients.adds_to_features) {
        if (count == 0) continue;
        sum.start_from(row);
      }
      sum.add(terms + first, count, row);
    }
  });
}

constexpr deformable_aggregation::CpuKernels kKernels{.forward = forward,
                                                      .sample_gradients = sample_gradients,
                                                      .sort_terms = sort_terms,
                                                      .sum_terms = sum_terms};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA::aggregation

namespace warpgather::deformable_aggregation {

template <>
const CpuKernels& cpu_kernels<Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::aggregation::kKernels;
}

}  // namespace warpgather::deformable_aggregation
