// The backward walker: a gather, in a fixed order.
//
// It is separable too. Windows of one row that won in the same column won in the same row, that of
// the column's first maximum. So a column first sums their gradients, and then finds the row once.
#pragma once

#include <cstdint>

#include "max_pool2d/cuda_kernels.h"

namespace warpgather::max_pool2d {

// Matches no tap of a walker's window, in any byte.
inline constexpr uint32_t kNowhere = 0xffffffff;

// What a window sends back, for some channels. Positions are bytes.
template <int kChannels>
struct Sent {
  float gradients[kChannels];
  uint32_t positions[(kChannels + 3) / 4];
};

template <int kSize, int kStride, int kWidth, int kChannels>
struct GradientWalker {
  // How many windows before a step's own reach it.
  static constexpr int kEarlier = (kSize - 1) / kStride;
  static constexpr int kWindows = kEarlier + kWidth;
  static constexpr int kColumns = kWidth * kStride;

  // `columns.load(y, window)` gives what a window sends, and `columns.store(y, column, sums)` takes
  // results. Both count from the first that concerns the walker, and either may lie outside.
  template <class Columns>
  __device__ __forceinline__ static void walk(const Columns& columns, Range steps, const Side& y) {
    float sums[kSize][kColumns][kChannels] = {};
    for (int step = max(steps.first - kEarlier, 0); step < steps.last; ++step) {
      if (step < y.outputs) {
        Sent<kChannels> sent[kWindows];
#pragma unroll
        for (int window = 0; window < kWindows; ++window) sent[window] = columns.load(step, window);
#pragma unroll
        for (int column = 0; column < kColumns; ++column) {
#pragma unroll
          for (int channel = 0; channel < kChannels; ++channel) add(sent, column, channel, sums);
        }
      }
#pragma unroll
      for (int row = 0; row < kSize; ++row) {
        const int input_y = step * kStride - y.padding + row;
        const bool is_due = row < kStride && step >= steps.first && y.contains(input_y);
#pragma unroll
        for (int column = 0; column < kColumns; ++column) {
          if (is_due) columns.store(input_y, column, sums[row][column]);
#pragma unroll
          for (int channel = 0; channel < kChannels; ++channel) {
            sums[row][column][channel] =
                row + kStride < kSize ? sums[(row + kStride) % kSize][column][channel] : 0;
          }
        }
      }
    }
  }

 private:
  static constexpr uint32_t kRowPitch = kSize <= 2 ? 2 : kSize <= 4 ? 4 : 8;

  __device__ __forceinline__ static void add(const Sent<kChannels> (&sent)[kWindows], int column,
                                             int channel,
                                             float (&sums)[kSize][kColumns][kChannels]) {
    const auto has = [&](uint32_t positions, uint32_t field, uint32_t value) {
      return ((positions ^ (value * 0x01010101)) & (field << (channel % 4 * 8))) == 0;
    };
    float sum = 0;
    uint32_t winner = kNowhere;
#pragma unroll
    for (int window = 0; window < kWindows; ++window) {
      const int tap = column - (window - kEarlier) * kStride;
      const uint32_t positions = sent[window].positions[channel / 4];
      if (tap >= 0 && tap < kSize && has(positions, kRowPitch - 1, tap)) {
        sum += sent[window].gradients[channel];
        winner = positions;
      }
    }
#pragma unroll
    for (int row = 0; row < kSize; ++row) {
      if (has(winner, 256 - kRowPitch, row * kRowPitch)) sums[row][column][channel] += sum;
    }
  }
};

}  // namespace warpgather::max_pool2d
