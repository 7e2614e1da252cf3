// The backward pass in the gradient itself, which is zeroed a little ahead of the windows. They
// have no dilation, so each argmax is inside the input.
#pragma once

#include "max_pool2d/cpu/lanes.h"

namespace warpgather::WARPGATHER_ISA::pooling {

// `rows` are not empty.
template <class T, class Position>
__attribute__((noinline, flatten)) void scatter_directly(const Problem problem,
                                                         const BackwardData& data, RowRange rows) {
  constexpr int64_t kZeroedAtOnce = (16 << 10) / sizeof(T);
  const Side& x = problem.x;
  const Side& y = problem.y;
  const int64_t channels = problem.channels;
  const int64_t input_row = problem.input_row();
  const auto* gradients = static_cast<const T*>(data.grad_output);
  const auto* positions = static_cast<const Position*>(data.positions);
  // Elements are counted from the worker's first.
  T* const own = static_cast<T*>(data.grad_input) + rows.first * input_row;
  const int64_t count = (rows.last - rows.first) * input_row;
  int64_t zeroed = 0;
  const auto zero_before = [&](int64_t element) {
    const int64_t end = smaller(element + kZeroedAtOnce, count);
    std::memset(own + zeroed, 0, (end - zeroed) * sizeof(T));
    zeroed = end;
  };

  const auto windows_over = [&](int64_t row) {
    const auto within = static_cast<int32_t>(row % y.inputs);
    const Range windows = y.windows_over({within, within + 1});
    const int64_t first = row / y.inputs * y.outputs;
    return RowRange{first + smaller(windows.first, y.outputs), first + windows.last};
  };
  const int64_t first_window = windows_over(rows.first).first;
  const int64_t end = windows_over(rows.last - 1).last * problem.output_row();
  int64_t image_top = first_window / y.outputs * y.inputs - rows.first;
  auto output_y = static_cast<int32_t>(first_window % y.outputs);
  int64_t output = first_window * problem.output_row();
  while (output < end) {
    const int64_t top = image_top + y.start(output_y);
    if (const int64_t reach = (top + y.kernel) * input_row; reach > zeroed && zeroed < count) {
      zero_before(reach);
    }
    const auto add = [&](int64_t first_tap) {
      const uint32_t position = positions[output];
      const int64_t element = first_tap + (position >> problem.column_bits) * input_row +
                              (position & problem.column_mask()) * channels;
      if (static_cast<uint64_t>(element) < static_cast<uint64_t>(count)) [[likely]] {
        if constexpr (sizeof(T) == 2) {
          own[element] = gradients[output];
        } else {
          own[element] += gradients[output];
        }
      }
      ++output;
    };
    int64_t first_tap = top * input_row - x.padding * channels;
    if (channels == 1) {
      for (int32_t left = x.outputs; left > 0; --left, first_tap += x.stride) add(first_tap);
    } else {
      for (int32_t left = x.outputs; left > 0; --left, first_tap += x.stride * channels) {
        for (int64_t channel = 0; channel < channels; ++channel) add(first_tap + channel);
      }
    }
    if (++output_y == y.outputs) {
      output_y = 0;
      image_top += y.inputs;
    }
  }
  zero_before(count);
}

}  // namespace warpgather::WARPGATHER_ISA::pooling
