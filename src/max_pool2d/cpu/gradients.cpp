// The backward pass. Gradients are summed in a ring of rows that stays in the cache, and each row
// is written once, when no more windows reach it.
#include "max_pool2d/cpu/direct_gradients.h"
#include "max_pool2d/cpu/lanes.h"
#include "max_pool2d/cpu/plane_gradients.h"
#include "max_pool2d/cpu/selected_gradients.h"

namespace warpgather::WARPGATHER_ISA::pooling {
namespace {

template <class T>
class GradientWorker {
  using L = Lanes<T>;
  using Real = typename L::Real;
  using Int = typename L::Int;
  using Reals = typename L::Reals;
  using Ints = typename L::Ints;
  using Unsigned = typename L::Unsigned;
  using Offset = std::make_unsigned_t<Int>;
  static constexpr int kLanes = L::kCount;

 public:
  WARPGATHER_INLINE GradientWorker(const Problem& problem, const BackwardData& data,
                                   const Scratch& scratch)
      : problem_(problem), data_(data), scratch_(scratch), output_count_(problem.output_count()) {
    std::memset(scratch.ring, 0, scratch.ring_rows * scratch.pitch * sizeof(Real));
    std::memset(first_taps(), 0, scratch.pitch * sizeof(Int));
    for (int32_t x = 0; x < problem.x.outputs; ++x) {
      for (int64_t channel = 0; channel < problem.channels; ++channel) {
        first_taps()[x * problem.channels + channel] =
            int64_t{problem.x.start(x)} * problem.channels + channel;
      }
    }
  }

  WARPGATHER_INLINE void run(RowRange rows) const {
    const Side& y = problem_.y;
    const int64_t end = rows.last * problem_.input_row();
    for (int64_t image = rows.first / y.inputs; image * y.inputs < rows.last; ++image) {
      const int64_t top = image * y.inputs;
      const Range own{static_cast<int32_t>(rows.first > top ? rows.first - top : 0),
                      static_cast<int32_t>(smaller<int64_t>(rows.last - top, y.inputs))};
      const Range windows = y.windows_over(own);
      int32_t unwritten = own.first;
      for (int32_t window = windows.first; window < windows.last; ++window) {
        const int64_t first = (image * y.outputs + window) * problem_.output_row();
        find_targets(first, y.start(window), own);
        for (; unwritten < y.start(window); ++unwritten) write_row(top, unwritten, end);
        add_gradients();
      }
      for (; unwritten < own.last; ++unwritten) write_row(top, unwritten, end);
    }
  }

 private:
  [[nodiscard]] WARPGATHER_INLINE Real* ring() const { return static_cast<Real*>(scratch_.ring); }
  // For each output in a row, the element in an input row under its first tap.
  [[nodiscard]] WARPGATHER_INLINE Offset* first_taps() const {
    return static_cast<Offset*>(scratch_.rows[0]);
  }
  [[nodiscard]] WARPGATHER_INLINE Offset* targets() const {
    return static_cast<Offset*>(scratch_.rows[1]);
  }
  [[nodiscard]] WARPGATHER_INLINE Real* gradients() const {
    return static_cast<Real*>(scratch_.rows[2]);
  }

  // A window whose argmax is not in the worker's own rows adds 0 to the ring's first element.
  WARPGATHER_INLINE void find_targets(int64_t first, int32_t top, Range own) const {
    const auto lanes = [](int64_t value) { return same_bits<Unsigned>(L::all(value)); };
    for (int64_t element = 0; element < problem_.output_row(); element += kLanes) {
      const int64_t index = first + element;
      const int64_t available = output_count_ - index;
      const auto positions =
          same_bits<Unsigned>(L::read_positions(problem_, data_.positions, index, available));
      const Unsigned rows =
          lanes(top) + (positions >> problem_.column_bits) * lanes(problem_.y.dilation);
      const Unsigned places = load_bytes<Unsigned>(first_taps() + element) +
                              (positions & problem_.column_mask()) *
                                  lanes(int64_t{problem_.x.dilation} * problem_.channels);
      const Ints is_own =
          (rows - lanes(own.first) < lanes(own.size())) & (places < lanes(problem_.input_row()));
      const Unsigned offsets =
          (rows & lanes(scratch_.ring_rows - 1)) * lanes(scratch_.pitch) + places;
      const Reals values = L::read(static_cast<const T*>(data_.grad_output) + index, available);
      store_bytes(targets() + element, same_bits<Ints>(offsets) & is_own);
      store_bytes(gradients() + element, same_bits<Ints>(values) & is_own);
    }
  }

  WARPGATHER_INLINE void add_gradients() const {
    const int64_t count = problem_.output_row();
#pragma GCC unroll 4
    for (int64_t element = 0; element < count; ++element) {
      ring()[targets()[element]] += gradients()[element];
    }
  }

  WARPGATHER_INLINE void write_row(int64_t top, int32_t row, int64_t end) const {
    Real* sums = ring() + (row & (scratch_.ring_rows - 1)) * scratch_.pitch;
    const int64_t first = (top + row) * problem_.input_row();
    for (int64_t element = 0; element < problem_.input_row(); element += kLanes) {
      const int64_t index = first + element;
      L::write(static_cast<T*>(data_.grad_input) + index, load_bytes<Reals>(sums + element),
               end - index);
      store_bytes(sums + element, Reals{});
    }
  }

  // Copies, which no store can alias.
  const Problem problem_;
  const BackwardData data_;
  const Scratch scratch_;
  const int64_t output_count_;
};

template <class T>
__attribute__((noinline, flatten)) void run_worker(const Problem& problem, const BackwardData& data,
                                                   RowRange rows, const Scratch& scratch) {
  GradientWorker<T>(problem, data, scratch).run(rows);
}

template <class T>
__attribute__((noinline, flatten)) void run_planes(const Problem& problem, const BackwardData& data,
                                                   int64_t first, int64_t groups,
                                                   const Scratch& scratch) {
  PlaneGradientWorker<T>(problem, data, scratch.planes).run(first, groups);
}

// Both workers add in the order of the windows, so it does not show which one took a plane.
void sum_gradients(const Problem& problem, const BackwardData& data, RowRange rows,
                   const Scratch& scratch) {
  const int64_t height = problem.y.inputs;
  const int64_t first = ceil_div(rows.first, height);
  const int64_t groups =
      scratch.planes.pitch == 0 ? 0 : (rows.last / height - first) / PlaneScratch::kPlanes;
  dispatch_float(problem.dtype, [&]<class T>() {
    if (selects_gradients(problem)) return select_gradients<T>(problem, data, rows);
    if (scatters_directly(problem) && rows.first < rows.last) {
      return (problem.has_wide_positions ? scatter_directly<T, uint32_t>
                                         : scatter_directly<T, uint8_t>)(problem, data, rows);
    }
    if (groups <= 0) return run_worker<T>(problem, data, rows, scratch);
    const int64_t last = first + groups * PlaneScratch::kPlanes;
    run_worker<T>(problem, data, {rows.first, first * height}, scratch);
    run_planes<T>(problem, data, first, groups, scratch);
    run_worker<T>(problem, data, {last * height, rows.last}, scratch);
  });
}

constexpr CpuGradientKernel kKernel{.run = sum_gradients};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA::pooling

namespace warpgather::max_pool2d {

template <>
const CpuGradientKernel& cpu_kernels<CpuGradientKernel, Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::pooling::kKernel;
}

}  // namespace warpgather::max_pool2d
