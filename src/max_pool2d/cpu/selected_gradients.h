// The backward pass for small windows that do not overlap. An input gets its window's gradient if
// it is the argmax, and otherwise 0. Lanes are channels.
#pragma once

#include "max_pool2d/cpu/lanes.h"

namespace warpgather::WARPGATHER_ISA::pooling {

template <class T>
__attribute__((noinline, flatten)) void select_gradients(const Problem problem,
                                                         const BackwardData& data, RowRange rows) {
  using Bits = std::conditional_t<sizeof(T) == 2, int16_t, typename Lanes<T>::Int>;
  const Side& x = problem.x;
  const Side& y = problem.y;
  const int64_t channels = problem.channels;
  for (int64_t row = rows.first; row < rows.last; ++row) {
    Bits* target = static_cast<Bits*>(data.grad_input) + row * problem.input_row();
    const auto input_y = static_cast<int32_t>(row % y.inputs);
    const int32_t output_y = smaller((input_y + y.padding) / y.stride, y.outputs - 1);
    const int32_t row_tap = input_y - y.start(output_y);
    int32_t written = 0;
    const auto zero_before = [&](int32_t column) {
      if (written >= column) return;
      std::memset(target + written * channels, 0, (column - written) * channels * sizeof(T));
      written = column;
    };
    for (int32_t output_x = 0; row_tap < y.kernel && output_x < x.outputs; ++output_x) {
      const int64_t first =
          (row / y.inputs * y.outputs + output_y) * problem.output_row() + output_x * channels;
      const auto* gradients = static_cast<const Bits*>(data.grad_output) + first;
      const auto* positions = static_cast<const uint8_t*>(data.positions) + first;
      const Range taps = x.taps(output_x);
      zero_before(x.start(output_x));
      for (int32_t tap = taps.first; tap < taps.last; ++tap, ++written) {
        const auto position = static_cast<uint8_t>(row_tap << problem.column_bits | tap);
        Bits* pixel = target + written * channels;
        for (int64_t next = 0; next < channels; next += kSelectedChannels) {
          const int64_t channel = smaller(next, channels - kSelectedChannels);
          WARPGATHER_INDEPENDENT_ITERATIONS
#pragma GCC unroll 1  // Unrolled first, it is not vectorised.
          for (int64_t i = 0; i < kSelectedChannels; ++i) {
            pixel[channel + i] = gradients[channel + i] & -Bits{positions[channel + i] == position};
          }
        }
      }
    }
    zero_before(x.inputs);
  }
}

}  // namespace warpgather::WARPGATHER_ISA::pooling
