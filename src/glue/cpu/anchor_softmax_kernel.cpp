// A vector holds some groups of one sample. Compiled once per instruction set.
#include "glue/cpu/anchor_softmax_kernel.h"

#include "cpu/softmax.h"

namespace warpgather::WARPGATHER_ISA {
namespace {

using glue::AnchorSoftmax;
using glue::SampleView;

// Of one anchor.
template <class T, int kGroups>
class Groups {
  using Real = RealFor<T>;
  using Reals = Vector<Real, kGroups>;

 public:
  Groups(const AnchorSoftmax& softmax, int64_t anchor, int64_t first_group)
      : softmax_(softmax),
        image_(anchor / softmax.anchors),
        anchor_(anchor % softmax.anchors),
        first_group_(first_group),
        weights_(static_cast<Real*>(softmax.weights) + anchor * softmax.samples() * softmax.groups +
                 first_group) {
    for_each([&](Reals logits, auto...) { largest_ = logits > largest_ ? logits : largest_; });
  }

  WARPGATHER_INLINE void write_weights() const {
    Sum sum;
    for_each([&](Reals logits, Real factor, Real* weights, auto) {
      const Reals terms = unscaled(logits);
      sum.add(terms);
      store<kGroups>(weights, terms * factor);
    });
    const Reals scale = 1 / sum.total();
    for (int64_t sample = 0; sample < softmax_.samples(); ++sample) {
      Real* weights = weights_ + sample * softmax_.groups;
      store<kGroups>(weights, load<kGroups>(weights) * scale);
    }
  }

  WARPGATHER_INLINE void write_gradients() const {
    Sum sum;
    Sum products;
    for_each([&](Reals logits, Real factor, const Real* gradients, auto) {
      const Reals terms = unscaled(logits);
      sum.add(terms);
      products.add(terms * (load<kGroups>(gradients) * factor));
    });
    const Reals scale = 1 / sum.total();
    const Reals mean = products.total() * scale;
    T* first = first_of(softmax_.grad_logits);
    for_each([&](Reals logits, Real factor, const Real* gradients, int64_t offset) {
      store<kGroups>(first + offset,
                     unscaled(logits) * scale * (load<kGroups>(gradients) * factor - mean));
    });
  }

 private:
  // In two stages, since an anchor may have very many samples.
  class Sum {
   public:
    WARPGATHER_INLINE void add(Reals terms) {
      recent_ += terms;
      if (++count_ % 256 != 0) return;
      earlier_ += recent_;
      recent_ = Reals{};
    }
    [[nodiscard]] WARPGATHER_INLINE Reals total() const { return earlier_ + recent_; }

   private:
    Reals earlier_{};
    Reals recent_{};
    int64_t count_ = 0;
  };

  [[nodiscard]] WARPGATHER_INLINE T* first_of(const SampleView& view) const {
    return view.of_anchor<T>(image_, anchor_) + first_group_ * view.group;
  }

  [[nodiscard]] WARPGATHER_INLINE Reals unscaled(Reals logits) const {
    return exponentials<kGroups, Real>(logits - largest_);
  }

  // Calls `body(logits, factor, weights, offset of the logits' gradient)` for each sample.
  template <class Body>
  WARPGATHER_INLINE void for_each(const Body& body) const {
    const AnchorSoftmax s = softmax_;  // A copy, which stores cannot alias.
    const T* logits = first_of(s.logits);
    const Real* factors =
        s.factors.data == nullptr ? nullptr : s.factors.of_anchor<Real>(image_, anchor_);
    Real* weights = weights_;
    for (int64_t point = 0; point < s.points; ++point) {
      for (int64_t camera = 0; camera < s.cameras; ++camera) {
        const auto pair = [&](const SampleView& view) {
          return point * view.point + camera * view.camera;
        };
        const Real factor = factors == nullptr ? 1 : factors[pair(s.factors)];
        for (int64_t scale = 0; scale < s.scales; ++scale, weights += s.groups) {
          body(load<kGroups>(logits + pair(s.logits) + scale * s.logits.scale), factor, weights,
               pair(s.grad_logits) + scale * s.grad_logits.scale);
        }
      }
    }
  }

  const AnchorSoftmax& softmax_;
  int64_t image_;
  int64_t anchor_;
  int64_t first_group_;
  Real* weights_;
  Reals largest_ = Reals{} - static_cast<Real>(__builtin_inf());
};

template <class T>
void softmax_anchor(const AnchorSoftmax& softmax, int64_t anchor) {
  const auto run = [&]<int kGroups>(int64_t first) {
    const Groups<T, kGroups> groups(softmax, anchor, first);
    softmax.is_backward() ? groups.write_gradients() : groups.write_weights();
  };
  constexpr int kWidest = smaller<int>(8, kVectorBytes / sizeof(RealFor<T>));
  int64_t first = 0;
  if (softmax.logits.group == 1 && (!softmax.is_backward() || softmax.grad_logits.group == 1)) {
    for (; first + kWidest <= softmax.groups; first += kWidest) {
      run.template operator()<kWidest>(first);
    }
  }
  for (; first < softmax.groups; ++first) run.template operator()<1>(first);
}

void softmax_anchors(const AnchorSoftmax& softmax, int64_t first, int64_t last) {
  dispatch_float(softmax.dtype, [&]<class T>() {
    for (int64_t anchor = first; anchor < last; ++anchor) softmax_anchor<T>(softmax, anchor);
  });
}

constexpr glue::CpuKernels kKernels{.softmax = softmax_anchors};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA

namespace warpgather::glue {

template <>
const CpuKernels& cpu_kernels<Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::kKernels;
}

}  // namespace warpgather::glue
