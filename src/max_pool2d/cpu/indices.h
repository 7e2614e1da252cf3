// From positions to indices, which must fit in the unsigned integers of `Lanes<Real>`.
#pragma once

#include "max_pool2d/cpu/lanes.h"

namespace warpgather::WARPGATHER_ISA::pooling {

// Lanes are channels, which fill a vector. There is no dilation, so each argmax is inside the
// input.
template <class Real>
WARPGATHER_INLINE void write_pixel_indices(const Problem& problem, const void* positions,
                                           int64_t* indices, RowRange rows) {
  using L = Lanes<Real>;
  using Unsigned = typename L::Unsigned;
  const auto width = same_bits<Unsigned>(L::all(problem.x.inputs));
  int64_t pixel = rows.first * problem.output_row();
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const int64_t top = problem.y.start(static_cast<int32_t>(row % problem.y.outputs));
    for (int32_t x = 0; x < problem.x.outputs; ++x, pixel += problem.channels) {
      const auto corner = same_bits<Unsigned>(L::all(top * problem.x.inputs + problem.x.start(x)));
      for (int32_t channel = 0; channel < problem.channels; channel += L::kCount) {
        const int64_t index = pixel + smaller(channel, problem.channels - L::kCount);
        const auto found =
            same_bits<Unsigned>(L::read_positions(problem, positions, index, L::kCount));
        L::write_widened(
            indices + index,
            corner + (found >> problem.column_bits) * width + (found & problem.column_mask()),
            L::kCount);
      }
    }
  }
}

// Otherwise lanes are consecutive outputs, however short the rows are.
template <class Real>
__attribute__((noinline, flatten)) void write_indices_as(const Problem problem,
                                                         const void* positions, int64_t* indices,
                                                         RowRange rows) {
  using L = Lanes<Real>;
  using Int = typename L::Int;
  using Ints = typename L::Ints;
  using Unsigned = typename L::Unsigned;
  const auto lanes = [](int64_t value) { return same_bits<Unsigned>(L::all(value)); };
  const Side& x = problem.x;
  const Side& y = problem.y;
  if (problem.channels >= L::kCount && x.dilation == 1 && y.dilation == 1) {
    return write_pixel_indices<Real>(problem, positions, indices, rows);
  }
  const int64_t first = rows.first * problem.output_row();
  const int64_t end = rows.last * problem.output_row();

  // An output's channel, and its window's first column and row before padding, are the digits of a
  // counter. Each digit runs up to its limit in steps of its unit.
  const int64_t counts[] = {problem.channels, x.outputs, y.outputs};
  const int64_t units[] = {1, x.stride, y.stride};
  Ints digits[3];
  Int steps[3];
  int64_t weight = 1;
  for (int place = 0; place < 3; weight *= counts[place++]) {
    for (int lane = 0; lane < L::kCount; ++lane) {
      digits[place][lane] = (first + lane) / weight % counts[place] * units[place];
    }
    steps[place] = L::kCount / weight % counts[place] * units[place];
  }

  for (int64_t index = first; index < end; index += L::kCount) {
    const auto found =
        same_bits<Unsigned>(L::read_positions(problem, positions, index, end - index));
    const Unsigned row = same_bits<Unsigned>(digits[2] - y.padding) +
                         (found >> problem.column_bits) * lanes(y.dilation);
    const Unsigned column = same_bits<Unsigned>(digits[1] - x.padding) +
                            (found & problem.column_mask()) * lanes(x.dilation);
    const Ints is_inside = (row < lanes(y.inputs)) & (column < lanes(x.inputs));
    L::write_widened(indices + index,
                     (row * lanes(x.inputs) + column) & same_bits<Unsigned>(is_inside),
                     end - index);
    Ints carry{};
    for (int place = 0; place < 3; ++place) {
      const Ints limit = L::all(counts[place] * units[place]);
      const Ints sum = digits[place] + steps[place] + (carry & static_cast<Int>(units[place]));
      carry = sum >= limit;
      digits[place] = sum - (carry & limit);
    }
  }
}

}  // namespace warpgather::WARPGATHER_ISA::pooling
