// The forward pass a window at a time, for windows that share little or are few in a row. They have
// no dilation, so each has an element inside the input.
#pragma once

#include "max_pool2d/cpu/lanes.h"

namespace warpgather::WARPGATHER_ISA::pooling {

template <class T, bool kKeepsPositions>
class DirectMaximaWorker {
  using L = Lanes<T>;
  using Real = typename L::Real;
  using Int = typename L::Int;
  using Reals = typename L::Reals;
  using Ints = typename L::Ints;
  using ArgmaxVec = pooling::ArgmaxVec<T, kKeepsPositions>;
  static constexpr int kLanes = L::kCount;
  static constexpr Real kLowest = -__builtin_inf();

  // Its part inside the input.
  struct Window {
    int64_t first;  // Its first element.
    Range rows;     // Of taps, as are the columns.
    Range columns;
  };

 public:
  WARPGATHER_INLINE DirectMaximaWorker(const Problem& problem, const ForwardData& data,
                                       const Scratch& scratch)
      : problem_(problem),
        data_(data),
        values_(static_cast<Real*>(scratch.rows[0])),
        positions_(static_cast<Int*>(scratch.rows[1])),
        input_count_(problem.input_count()) {}

  WARPGATHER_INLINE void run(RowRange rows) const {
    const Side& x = problem_.x;
    const Side& y = problem_.y;
    const int64_t end = rows.last * problem_.output_row();
    int64_t image = rows.first / y.outputs;
    auto output_y = static_cast<int32_t>(rows.first % y.outputs);
    for (int64_t output = rows.first * problem_.output_row(); output < end;) {
      const Range taps = y.taps(output_y);
      const int64_t top = (image * y.inputs + y.start(output_y) + taps.first) * x.inputs;
      for (int32_t output_x = 0; output_x < x.outputs; ++output_x, output += problem_.channels) {
        const Range columns = x.taps(output_x);
        const Window window{(top + x.start(output_x) + columns.first) * problem_.channels, taps,
                            columns};
        problem_.channels == 1 ? of_plane(window, output) : of_pixels(window, output, end);
      }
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

  [[nodiscard]] WARPGATHER_INLINE Reals read(int64_t index) const {
    return L::read(input() + index, input_count_ - index);
  }

  // Lanes are channels. A few taps at a time go through all of them, so that loads are sequential.
  WARPGATHER_INLINE void of_pixels(const Window& window, int64_t output, int64_t end) const {
    const int64_t channels = problem_.channels;
    int64_t left = int64_t{window.rows.size()} * window.columns.size();
    int64_t element = window.first;
    int32_t column = window.columns.first;
    Int row_bits = static_cast<Int>(window.rows.first) << problem_.column_bits;
    bool is_first = true;
    while (left > 0) {
      // Out of line, it would read all that it captures again after each store of positions.
      const auto take = [&]<int kTaps>() __attribute__((always_inline)) {
        int64_t elements[kTaps];
        Ints positions[kTaps];
        for (int tap = 0; tap < kTaps; ++tap) {
          elements[tap] = element;
          positions[tap] = L::all(row_bits | column);
          if (--left <= 0) continue;  // The last tap again changes nothing.
          element += channels;
          if (++column < window.columns.last) continue;
          column = window.columns.first;
          row_bits += Int{1} << problem_.column_bits;
          element += problem_.input_row() - window.columns.size() * channels;
        }
        const bool is_safe = elements[kTaps - 1] + channels + kLanes <= input_count_;
        for (int64_t channel = 0; channel < channels; channel += kLanes) {
          Reals taps[kTaps];
          if (is_safe) [[likely]] {
            for (int tap = 0; tap < kTaps; ++tap)
              taps[tap] = load<kLanes>(input() + elements[tap] + channel);
          } else {
            for (int tap = 0; tap < kTaps; ++tap) taps[tap] = read(elements[tap] + channel);
          }
          ArgmaxVec maxima{taps[0], positions[0]};
          if (!is_first) {
            maxima = {load_bytes<Reals>(values_ + channel),
                      kKeepsPositions ? load_bytes<Ints>(positions_ + channel) : Ints{}};
            maxima.update(taps[0], positions[0]);
          }
          for (int tap = 1; tap < kTaps; ++tap) maxima.update(taps[tap], positions[tap]);
          if (left > 0) {
            store_bytes(values_ + channel, maxima.values);
            if constexpr (kKeepsPositions) store_bytes(positions_ + channel, maxima.positions);
            continue;
          }
          const int64_t index = output + channel;
          L::write_maxima(static_cast<T*>(data_.output) + index, maxima.values, end - index);
          if constexpr (kKeepsPositions) {
            L::write_positions(problem_, data_.positions, index, maxima.positions, end - index);
          }
        }
      };
      if (left == 9) {
        take.template operator()<9>();
      } else {
        left <= 2 ? take.template operator()<2>() : take.template operator()<4>();
      }
      is_first = false;
    }
  }

  // Calls `body(vector, first)` on the window's elements in order, until it returns true. `first`
  // counts in the window. Lanes past a run of adjacent elements hold the lowest number.
  template <class Body>
  WARPGATHER_INLINE void for_each_vector(const Window& window, const Body& body) const {
    const int64_t width = window.columns.size();
    const bool is_one_run = width == problem_.x.inputs;
    const int64_t length = is_one_run ? width * window.rows.size() : width;
    const Ints is_inside = L::numbers() < L::all(length % kLanes);
    for (int64_t run = 0; run < (is_one_run ? 1 : window.rows.size()); ++run) {
      const int64_t first = window.first + run * problem_.x.inputs;
      int64_t done = 0;
      for (; done + kLanes <= length; done += kLanes) {
        if (body(load<kLanes>(input() + first + done), run * length + done)) return;
      }
      if (done < length &&
          body(is_inside ? read(first + done) : Reals{} + kLowest, run * length + done))
        return;
    }
  }

  // Lanes are adjacent elements. A second pass finds the argmax, if it or a zero's sign matters.
  WARPGATHER_INLINE void of_plane(const Window& window, int64_t output) const {
    Reals most = Reals{} + kLowest;
    Ints has_nan{};
    for_each_vector(window, [&](Reals some, int64_t /*first*/) {
      most = some > most ? some : most;
      has_nan |= some != some;  // NOLINT(misc-redundant-expression)
      return false;
    });
    most = L::largest_in_all(most);
    const bool is_nan = L::bits(has_nan) != 0;
    T* target = static_cast<T*>(data_.output) + output;
    if (!kKeepsPositions && !is_nan && most[0] != 0)
      return store<1>(target, Vector<Real, 1>{most[0]});

    int64_t argmax = 0;
    for_each_vector(window, [&](Reals some, int64_t first) {
      const uint32_t found =
          L::bits(is_nan ? some != some : some == most);  // NOLINT(misc-redundant-expression)
      if (found != 0) argmax = first + (is_nan ? 31 - __builtin_clz(found) : __builtin_ctz(found));
      return found != 0 && !is_nan;
    });
    const auto row = static_cast<uint32_t>(argmax) / static_cast<uint32_t>(window.columns.size());
    const auto column =
        static_cast<uint32_t>(argmax) % static_cast<uint32_t>(window.columns.size());
    *target = input()[window.first + int64_t{row} * problem_.x.inputs + column];
    if constexpr (kKeepsPositions) {
      const uint32_t position =
          (window.rows.first + row) << problem_.column_bits | (window.columns.first + column);
      if (problem_.has_wide_positions) {
        static_cast<uint32_t*>(data_.positions)[output] = position;
      } else {
        static_cast<uint8_t*>(data_.positions)[output] = position;
      }
    }
  }

  // Copies, which no store can alias.
  const Problem problem_;
  const ForwardData data_;
  Real* const values_;
  Int* const positions_;
  const int64_t input_count_;
};

}  // namespace warpgather::WARPGATHER_ISA::pooling
