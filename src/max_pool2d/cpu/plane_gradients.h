// The backward pass of small planes, whose rows are too short to be worth a step each. Several
// planes are interleaved, so that windows with one argmax do not wait for each other's sums.
#pragma once

#include "max_pool2d/cpu/lanes.h"

namespace warpgather::WARPGATHER_ISA::pooling {

template <class T>
class PlaneGradientWorker {
  using L = Lanes<T>;
  using Real = typename L::Real;
  using Int = typename L::Int;
  using Reals = typename L::Reals;
  using Ints = typename L::Ints;
  using Unsigned = typename L::Unsigned;
  static constexpr int kLanes = L::kCount;
  static constexpr int kPlanes = PlaneScratch::kPlanes;

 public:
  WARPGATHER_INLINE PlaneGradientWorker(const Problem& problem, const BackwardData& data,
                                        const PlaneScratch& scratch)
      : problem_(problem),
        data_(data),
        scratch_(scratch),
        inputs_(int64_t{problem.y.inputs} * problem.x.inputs),
        outputs_(int64_t{problem.y.outputs} * problem.x.outputs) {
    std::memset(sums(), 0, scratch.sum_count * sizeof(Real));
    for (int64_t window = 0; window < scratch.pitch; ++window) {
      const bool exists = window < outputs_;
      tops()[window] =
          exists ? problem.y.start(static_cast<int32_t>(window / problem.x.outputs)) : 0;
      lefts()[window] =
          exists ? problem.x.start(static_cast<int32_t>(window % problem.x.outputs)) : 0;
    }
  }

  WARPGATHER_INLINE void run(int64_t first_plane, int64_t groups) const {
    const int64_t end = first_plane + groups * kPlanes;
    for (; first_plane < end; first_plane += kPlanes) {
      for (int plane = 0; plane < kPlanes; ++plane) find_targets(first_plane, plane);
      add_gradients();
      write(first_plane * inputs_, end * inputs_);
    }
  }

 private:
  [[nodiscard]] WARPGATHER_INLINE Real* sums() const { return static_cast<Real*>(scratch_.sums); }
  [[nodiscard]] WARPGATHER_INLINE Int* tops() const { return static_cast<Int*>(scratch_.tops); }
  [[nodiscard]] WARPGATHER_INLINE Int* lefts() const { return static_cast<Int*>(scratch_.lefts); }
  [[nodiscard]] WARPGATHER_INLINE Int* targets(int plane) const {
    return static_cast<Int*>(scratch_.targets) + plane * scratch_.pitch;
  }
  [[nodiscard]] WARPGATHER_INLINE Real* gradients(int plane) const {
    return static_cast<Real*>(scratch_.gradients) + plane * scratch_.pitch;
  }

  // A window without a argmax adds 0 to the first sum.
  WARPGATHER_INLINE void find_targets(int64_t first_plane, int plane) const {
    const auto lanes = [](int64_t value) { return same_bits<Unsigned>(L::all(value)); };
    const int64_t all_outputs = problem_.output_count();
    for (int64_t window = 0; window < outputs_; window += kLanes) {
      const int64_t index = (first_plane + plane) * outputs_ + window;
      const auto positions = same_bits<Unsigned>(
          L::read_positions(problem_, data_.positions, index, all_outputs - index));
      const Unsigned rows = load_bytes<Unsigned>(tops() + window) +
                            (positions >> problem_.column_bits) * lanes(problem_.y.dilation);
      const Unsigned columns = load_bytes<Unsigned>(lefts() + window) +
                               (positions & problem_.column_mask()) * lanes(problem_.x.dilation);
      const Ints is_inside =
          (rows < lanes(problem_.y.inputs)) & (columns < lanes(problem_.x.inputs));
      const Unsigned offsets = lanes(plane * inputs_) + rows * lanes(problem_.x.inputs) + columns;
      const Reals values =
          L::read(static_cast<const T*>(data_.grad_output) + index, all_outputs - index);
      store_bytes(targets(plane) + window, same_bits<Ints>(offsets) & is_inside);
      store_bytes(gradients(plane) + window, same_bits<Ints>(values) & is_inside);
    }
  }

  WARPGATHER_INLINE void add_gradients() const {
    for (int64_t window = 0; window < outputs_; ++window) {
#pragma GCC unroll 8
      for (int plane = 0; plane < kPlanes; ++plane)
        sums()[targets(plane)[window]] += gradients(plane)[window];
    }
  }

  WARPGATHER_INLINE void write(int64_t first, int64_t end) const {
    for (int64_t element = 0; element < kPlanes * inputs_; element += kLanes) {
      const int64_t index = first + element;
      L::write(static_cast<T*>(data_.grad_input) + index, load_bytes<Reals>(sums() + element),
               end - index);
      store_bytes(sums() + element, Reals{});
    }
  }

  // Copies, which no store can alias.
  const Problem problem_;
  const BackwardData data_;
  const PlaneScratch scratch_;
  const int64_t inputs_;
  const int64_t outputs_;
};

}  // namespace warpgather::WARPGATHER_ISA::pooling
