// The forward pass, separably: each input row's maxima across the windows go into a ring, once, and
// each output row is the maximum down some of the ring. That order settles ties and NaN as the
// definition's does.
#include "max_pool2d/cpu/direct_maxima.h"
#include "max_pool2d/cpu/indices.h"
#include "max_pool2d/cpu/lanes.h"

namespace warpgather::WARPGATHER_ISA::pooling {
namespace {

template <class T, bool kKeepsPositions>
class MaximaWorker {
  using L = Lanes<T>;
  using Real = typename L::Real;
  using Int = typename L::Int;
  using Reals = typename L::Reals;
  using Ints = typename L::Ints;
  using Unsigned = typename L::Unsigned;
  static constexpr int kLanes = L::kCount;
  static constexpr Real kLowest = -__builtin_inf();

  using ArgmaxVec = pooling::ArgmaxVec<T, kKeepsPositions>;

  struct RingRow {
    Real* values;
    Int* positions;

    WARPGATHER_INLINE void put(int64_t index, const ArgmaxVec& maxima) const {
      store_bytes(values + index, maxima.values);
      if constexpr (kKeepsPositions) store_bytes(positions + index, maxima.positions);
    }
    [[nodiscard]] WARPGATHER_INLINE ArgmaxVec get(int64_t index) const {
      return {load_bytes<Reals>(values + index),
              kKeepsPositions ? load_bytes<Ints>(positions + index) : Ints{}};
    }
  };

 public:
  WARPGATHER_INLINE MaximaWorker(const Problem& problem, const ForwardData& data,
                                 const Scratch& scratch)
      : problem_(problem), data_(data), scratch_(scratch), input_count_(problem.input_count()) {
    for (int64_t slot = 0; slot < scratch.ring_rows; ++slot) scratch.ring_contents[slot] = -1;
    if (kKeepsPositions && problem.channels == 1) {
      for (int32_t x = 0; x < round_up(problem.x.outputs, kLanes); ++x) {
        const Range taps = x < problem.x.outputs ? problem.x.taps(x) : Range{};
        first_taps()[x] = taps.size() > 0 ? taps.first : 0;
      }
    }
  }

  WARPGATHER_INLINE void run(RowRange rows) const {
    const Side& y = problem_.y;
    const int64_t end = rows.last * problem_.output_row();
    int64_t image = rows.first / y.outputs;
    auto output_y = static_cast<int32_t>(rows.first % y.outputs);
    for (int64_t row = rows.first; row < rows.last; ++row) {
      const Range taps = y.taps(output_y);
      const int64_t top = image * y.inputs + y.start(output_y);
      for (int64_t tap = taps.first; tap < taps.last; ++tap) enter(top + tap * y.dilation);
      down(top, taps, row * problem_.output_row(), end);
      if (++output_y == y.outputs) {
        output_y = 0;
        ++image;
      }
    }
  }

 private:
  [[nodiscard]] WARPGATHER_INLINE const T* input() const {
    return static_cast<const T*>(data_.input);
  }
  [[nodiscard]] WARPGATHER_INLINE Int* first_taps() const {
    return static_cast<Int*>(scratch_.rows[0]);
  }
  [[nodiscard]] WARPGATHER_INLINE RingRow ring_row(int64_t input_row) const {
    const int64_t offset = (input_row & (scratch_.ring_rows - 1)) * scratch_.pitch;
    return {static_cast<Real*>(scratch_.ring) + offset,
            static_cast<Int*>(scratch_.position_ring) + offset};
  }

  WARPGATHER_INLINE void enter(int64_t input_row) const {
    int64_t& contents = scratch_.ring_contents[input_row & (scratch_.ring_rows - 1)];
    if (contents == input_row) return;
    contents = input_row;
    const int64_t first = input_row * problem_.input_row();
    const RingRow target = ring_row(input_row);
    const Side& x = problem_.x;
    // Only `across_pixels` skips the padding, which may be far wider than the input.
    if (problem_.channels > 1 || x.kernel / kLanes > x.inputs) return across_pixels(first, target);

    const int64_t reach = round_up(x.outputs, kLanes) * x.stride + x.extent();
    if (x.stride > 2 || first < x.padding || first + reach > input_count_) {
      across_plane<0>(first, target);
    } else if (x.stride == 1) {
      across_plane<1>(first, target);
    } else {
      across_plane<2>(first, target);
    }
  }

  // Lanes are channels.
  WARPGATHER_INLINE void across_pixels(int64_t first, RingRow target) const {
    const Side& x = problem_.x;
    const int64_t channels = problem_.channels;
    for (int32_t output_x = 0; output_x < x.outputs; ++output_x) {
      const Range taps = x.taps(output_x);
      const int64_t left = first + x.start(output_x) * channels;
      for (int64_t channel = 0; channel < channels; channel += kLanes) {
        const auto read = [&](int64_t tap) {
          const int64_t index = left + tap * x.dilation * channels + channel;
          return L::read(input() + index, input_count_ - index);
        };
        ArgmaxVec maxima{Reals{} + kLowest, Ints{}};
        if (taps.size() > 0) maxima = {read(taps.first), L::all(taps.first)};
        for (int32_t tap = taps.first + 1; tap < taps.last; ++tap) {
          maxima.update(read(tap), L::all(tap));
        }
        target.put(output_x * channels + channel, maxima);
      }
    }
  }

  // Lanes are windows. With a `kStride`, loads run over the row's ends, and those lanes are masked;
  // without, each lane is read by itself.
  template <int kStride>
  WARPGATHER_INLINE void across_plane(int64_t first, RingRow target) const {
    const Side& x = problem_.x;
    const T* row = input() + first;
    for (int32_t output_x = 0; output_x < x.outputs; output_x += kLanes) {
      const int64_t left = x.start(output_x);
      const auto take = [&](const auto& read) {
        ArgmaxVec maxima{read(left), Ints{}};
        if constexpr (kKeepsPositions) maxima.positions = load_bytes<Ints>(first_taps() + output_x);
        for (int32_t tap = 1; tap < x.kernel; ++tap) {
          maxima.update(read(left + tap * x.dilation), L::all(tap));
        }
        target.put(output_x, maxima);
      };
      if constexpr (kStride == 0) {
        take([&](int64_t column) {
          T some[kLanes];
          for (int lane = 0; lane < kLanes; ++lane, column += x.stride) {
            some[lane] = column >= 0 && column < x.inputs ? row[column] : lowest();
          }
          return load<kLanes>(some);
        });
      } else if (left >= 0 && left + (kLanes - 1) * kStride + x.extent() <= x.inputs) {
        take([&](int64_t column) { return every<kStride>(row + column); });
      } else {
        take([&](int64_t column) {
          const Ints columns = L::numbers() * kStride + static_cast<Int>(column);
          const Ints is_inside =
              same_bits<Unsigned>(columns) < same_bits<Unsigned>(L::all(x.inputs));
          return is_inside ? every<kStride>(row + column) : Reals{} + kLowest;
        });
      }
    }
  }

  WARPGATHER_INLINE static T lowest() {
    if constexpr (std::is_same_v<T, Float16>)
      return T{0xfc00};
    else if constexpr (std::is_same_v<T, BFloat16>)
      return T{0xff80};
    else
      return kLowest;
  }

  template <int kStride>
  WARPGATHER_INLINE static Reals every(const T* source) {
    if constexpr (kStride == 1) {
      return load<kLanes>(source);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return same_bits<Reals>(load_bytes<Unsigned>(source) << 16);
    } else {
      return even_lanes(load<kLanes>(source), load<kLanes>(source + kLanes),
                        std::make_integer_sequence<int, kLanes>());
    }
  }

  template <int... kLane>
  WARPGATHER_INLINE static Reals even_lanes(Reals a, Reals b,
                                            std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (2 * kLane)...);
#else
    return __builtin_shuffle(a, b, Ints{(2 * kLane)...});
#endif
  }

  WARPGATHER_INLINE void down(int64_t top, Range taps, int64_t first, int64_t end) const {
    for (int64_t element = 0; element < problem_.output_row(); element += kLanes) {
      const auto read = [&](int64_t tap) {
        ArgmaxVec found = ring_row(top + tap * problem_.y.dilation).get(element);
        found.positions |= static_cast<Int>(tap << problem_.column_bits);
        return found;
      };
      ArgmaxVec maxima{Reals{} + kLowest, Ints{}};
      if (taps.size() > 0) maxima = read(taps.first);
      for (int32_t tap = taps.first + 1; tap < taps.last; ++tap) {
        const ArgmaxVec later = read(tap);
        maxima.update(later.values, later.positions);
      }
      const int64_t index = first + element;
      L::write_maxima(static_cast<T*>(data_.output) + index, maxima.values, end - index);
      if constexpr (kKeepsPositions) {
        L::write_positions(problem_, data_.positions, index, maxima.positions, end - index);
      }
    }
  }

  // Copies, which no store can alias.
  const Problem problem_;
  const ForwardData data_;
  const Scratch scratch_;
  const int64_t input_count_;
};

template <class T, bool kKeepsPositions>
__attribute__((noinline, flatten)) void run_worker(const Problem& problem, const ForwardData& data,
                                                   RowRange rows, const Scratch& scratch) {
  MaximaWorker<T, kKeepsPositions>(problem, data, scratch).run(rows);
}

template <class T, bool kKeepsPositions>
__attribute__((noinline, flatten)) void run_direct(const Problem& problem, const ForwardData& data,
                                                   RowRange rows, const Scratch& scratch) {
  DirectMaximaWorker<T, kKeepsPositions>(problem, data, scratch).run(rows);
}

void find_maxima(const Problem& problem, const ForwardData& data, RowRange rows,
                 const Scratch& scratch) {
  dispatch_float(problem.dtype, [&]<class T>() {
    if (finds_maxima_directly(problem, Lanes<T>::kCount)) {
      if (data.positions == nullptr) return run_direct<T, false>(problem, data, rows, scratch);
      return run_direct<T, true>(problem, data, rows, scratch);
    }
    if (data.positions == nullptr) return run_worker<T, false>(problem, data, rows, scratch);
    run_worker<T, true>(problem, data, rows, scratch);
  });
}

void write_indices(const Problem& problem, const void* positions, int64_t* indices, RowRange rows) {
  const bool is_small = int64_t{problem.y.inputs} * problem.x.inputs <= UINT32_MAX;
  (is_small ? write_indices_as<float> : write_indices_as<double>)(problem, positions, indices,
                                                                  rows);
}

constexpr CpuMaximaKernel kKernel{.run = find_maxima, .write_indices = write_indices};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA::pooling

namespace warpgather::max_pool2d {

template <>
const CpuMaximaKernel& cpu_kernels<CpuMaximaKernel, Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::pooling::kKernel;
}

}  // namespace warpgather::max_pool2d
