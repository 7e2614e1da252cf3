// The forward sliding window. It takes the maxima across each row and then those down the rows,
// which visits taps in an order that settles ties and NaN as the definition's does.
//
// A tap outside the input reads the nearest one inside, position and all. That one is in the window
// too, and a repeat changes no result, so nothing tests for padding.
#pragma once

#include "max_pool2d/cuda/argmax.cuh"

namespace warpgather::max_pool2d {

template <int kSize, int kStride>
struct SlidingMaxima {
  // It takes as many rows of windows at once.
  static constexpr int kWidth = sliding_width(Pass::forward, kStride, 0, false);
  static constexpr int kTaps = (kWidth - 1) * kStride + kSize;

  // `columns.load(y, tap)` gives values and their columns from the sliding window's left edge, and
  // `columns.store(y, maxima)` takes a row of results. Only `rows` of the input may be read.
  template <class Columns>
  __device__ __forceinline__ static void slide_down(const Columns& columns, Range steps, Range rows,
                                                    int padding) {
    using Found = decltype(columns.load(0, 0));
    constexpr int kKept = kSize - kStride;
    constexpr int kRowPitch = row_pitch(kSize);

    Found maxima[kWidth][kTaps];
    const auto read_row = [&](int top, int slot) {
      const int y = clamped(top + slot, rows);
      Found taps[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) taps[tap] = columns.load(y, tap);
      slide(taps, [&](int x, const Found& found) {
        maxima[x][slot] = found.moved_by(y * kRowPitch - x * kStride);
      });
    };

#pragma unroll
    for (int slot = 0; slot < kKept; ++slot) read_row(steps.first * kStride - padding, slot);
#pragma unroll 2
    for (int step = steps.first; step < steps.last; step += kWidth) {
      const int top = step * kStride - padding;
#pragma unroll
      for (int slot = kKept; slot < kTaps; ++slot) read_row(top, slot);
      if constexpr (kStride == 1) columns.expect(top + kTaps);
      Found results[kWidth][kWidth];
#pragma unroll
      for (int x = 0; x < kWidth; ++x) {
        slide(maxima[x], [&](int below, const Found& found) {
          results[below][x] = found.moved_by(-(top + below * kStride) * kRowPitch);
        });
#pragma unroll
        for (int slot = 0; slot < kKept; ++slot) maxima[x][slot] = maxima[x][slot + kTaps - kKept];
      }
      columns.store(step, results[0]);
      if (kWidth > 1 && step + 1 < steps.last) columns.store(step + 1, results[kWidth - 1]);
    }
  }

 private:
  // One window, or two at stride 1, which share all taps but their ends.
  template <class Found, class Take>
  __device__ __forceinline__ static void slide(const Found (&taps)[kTaps], const Take& take) {
    Found shared = taps[kWidth - 1];
#pragma unroll
    for (int tap = kWidth; tap < kSize; ++tap) shared = shared.then(taps[tap]);
    if constexpr (kWidth == 1) {
      take(0, shared);
    } else {
      take(0, taps[0].then(shared));
      take(1, shared.then(taps[kSize]));
    }
  }
};

}  // namespace warpgather::max_pool2d
