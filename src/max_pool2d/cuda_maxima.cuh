// The forward walker. It takes the maxima across each row and then those down the rows, which
// visits taps in an order that settles ties and NaN as the definition's does.
//
// A tap outside the input reads the nearest one inside, position and all. That one is in the window
// too, and a repeat changes no result, so nothing tests for padding.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/cuda/packet.cuh"
#include "max_pool2d/cuda_kernels.h"

namespace warpgather::max_pool2d {

__device__ __forceinline__ int clamped(int value, Range range) {
  return max(range.first, min(value, range.last - 1));
}

template <class Real>
__device__ __forceinline__ bool beats(Real later, Real earlier) {
  return later > earlier || later != later;
}

__device__ __forceinline__ uint32_t blend(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}

// Words hold one float32 or two 16-bit elements. Returns all ones in each element that wins.
template <class T>
__device__ __forceinline__ uint32_t winning_halves(uint32_t later, uint32_t earlier) {
  uint32_t greater;
  uint32_t is_nan;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(greater) : "r"(later), "r"(earlier));
    asm("set.neu.u32.f16x2 %0, %1, %1;" : "=r"(is_nan) : "r"(later));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(greater) : "r"(later), "r"(earlier));
    asm("set.neu.u32.bf16x2 %0, %1, %1;" : "=r"(is_nan) : "r"(later));
#else
    const Packet<T, 2> a{earlier};
    const Packet<T, 2> b{later};
    greater = (b[0] > a[0] ? 0xffffU : 0) | (b[1] > a[1] ? 0xffff0000U : 0);
    is_nan = (isnan(b[0]) ? 0xffffU : 0) | (isnan(b[1]) ? 0xffff0000U : 0);
#endif
  }
  return greater | is_nan;
}

// The winners' values alone, in three instructions for four. The maximum would prefer +0 to -0.
template <class T>
__device__ __forceinline__ uint32_t greater_halves(uint32_t later, uint32_t earlier) {
#if __CUDA_ARCH__ >= 900
  uint32_t maxima;
  uint32_t stays;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(maxima) : "r"(later), "r"(earlier));
    asm("set.le.u32.f16x2 %0, %1, %2;" : "=r"(stays) : "r"(later), "r"(earlier));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(maxima) : "r"(later), "r"(earlier));
    asm("set.le.u32.bf16x2 %0, %1, %2;" : "=r"(stays) : "r"(later), "r"(earlier));
  }
  return blend(stays, earlier, maxima);
#else
  return blend(winning_halves<T>(later, earlier), later, earlier);
#endif
}

// A position sits in the low byte of its element's part of a word; the rest is room for carries.
// The compiler drops all work on positions that are never stored.
template <class T, int kWords, bool kKeepsPositions>
struct Winners {
  static constexpr uint32_t kEachElement = sizeof(T) == 2 ? 0x10001 : 1;

  uint32_t values[kWords];
  uint32_t positions[kWords];

  __device__ __forceinline__ Winners then(const Winners& later) const {
    Winners result = *this;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2 && !kKeepsPositions) {
        result.values[i] = greater_halves<T>(later.values[i], values[i]);
      } else if constexpr (sizeof(T) == 2) {
        const uint32_t wins = winning_halves<T>(later.values[i], values[i]);
        result.values[i] = blend(wins, later.values[i], values[i]);
        result.positions[i] = blend(wins, later.positions[i], positions[i]);
      } else {
        const bool wins = beats(__uint_as_float(later.values[i]), __uint_as_float(values[i]));
        result.values[i] = wins ? later.values[i] : values[i];
        result.positions[i] = wins ? later.positions[i] : positions[i];
      }
    }
    return result;
  }

  // Modulo 256.
  __device__ __forceinline__ Winners moved_by(int distance) const {
    Winners result = *this;
#pragma unroll
    for (int i = 0; i < kWords; ++i) result.positions[i] += (distance & 0xff) * kEachElement;
    return result;
  }
};

template <int kSize, int kStride>
struct MaximaWalker {
  // It takes as many rows of windows at once.
  static constexpr int kWidth = walker_width(Pass::forward, kStride, 0, false);
  static constexpr int kTaps = (kWidth - 1) * kStride + kSize;

  // `columns.load(y, tap)` gives values and their columns from the walker's left edge, and
  // `columns.store(y, winners)` takes a row of results. Only `rows` of the input may be read.
  template <class Columns>
  __device__ __forceinline__ static void walk(const Columns& columns, Range steps, Range rows,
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
