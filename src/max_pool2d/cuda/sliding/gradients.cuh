// The backward sliding window: a gather, in a fixed order. It is bound by comparing positions, so
// each comparison tests two, as a pair of float16, and each addition runs under its predicate.
#pragma once

#include <cstdint>

#include "max_pool2d/cuda/kernels.h"

namespace warpgather::max_pool2d {

inline constexpr uint32_t kBothHalves = 0x10001;
// Set in the positions of a window that does not exist, so that they match no tap.
inline constexpr uint32_t kNowhere = 0x100 * kBothHalves;

// What a window sends back, for some channels. A position is in both halves of its word.
template <int kChannels>
struct Sent {
  float gradients[kChannels];
  uint32_t positions[kChannels];
};

__device__ __forceinline__ void add_if(uint32_t found, float term, uint32_t code, float& sum) {
  asm("{.reg .pred p; setp.eq.u32 p, %1, %2; @p add.f32 %0, %0, %3;}"
      : "+f"(sum)
      : "r"(found), "r"(code * kBothHalves), "f"(term));
}

__device__ __forceinline__ void add_if(uint32_t found, float term, uint32_t code, float& sum,
                                       uint32_t other_code, float& other_sum) {
  asm("{.reg .pred p, q; setp.eq.f16x2 p|q, %2, %3;\n"
      "@p add.f32 %0, %0, %4; @q add.f32 %1, %1, %4;}"
      : "+f"(sum), "+f"(other_sum)
      : "r"(found), "r"(code | other_code << 16), "f"(term));
}

// Adds to the one of `kCount` sums whose code was found.
template <int kCount, class Code, class Sum>
__device__ __forceinline__ void add_to_one(uint32_t found, float term, int count, const Code& code,
                                           const Sum& sum) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    if (i + 1 < count) {
      add_if(found, term, code(i), sum(i), code(i + 1), sum(i + 1));
    } else if (i < count) {
      add_if(found, term, code(i), sum(i));
    }
  }
}

template <int kSize, int kStride, int kWidth, int kChannels>
struct SlidingGradients {
  // How many windows before a step's own reach it.
  static constexpr int kEarlier = (kSize - 1) / kStride;
  static constexpr int kWindows = kEarlier + kWidth;
  static constexpr int kColumns = kWidth * kStride;

  // `columns.load(y, window)` gives what a window sends, and `columns.store(y, sums)` takes a row
  // of results. Both count from the first that concerns the sliding window, and either may lie
  // outside. `columns.prepare(y)` announces the next row of loads.
  template <class Columns>
  __device__ __forceinline__ static void slide_down(Columns& columns, Range steps, const Side& y) {
    Sums sums = {};
    int step = max(steps.first - kEarlier, 0);
    if (kLoadsAhead && step < y.outputs) columns.prepare(step);
    while (run_phases<0>(columns, steps, y, step, sums)) {
    }
  }

 private:
  // Such sliding windows have too few neighbours to hide the wait for memory.
  static constexpr bool kLoadsAhead = kStride == 1;
  static constexpr int kPhases = kEarlier + 1;
  static constexpr int kRows = kPhases * kStride;
  static constexpr uint32_t kRowPitch = row_pitch(kSize);
  using Sums = float[kRows][kColumns][kChannels];
  using Row = Sent<kChannels>[kWindows];

  // The rows of sums form a ring. With a copy of the code for each phase, no sum has to move.
  // Returns whether steps are left.
  template <int kPhase, class Columns>
  __device__ __forceinline__ static bool run_phases(Columns& columns, Range steps, const Side& y,
                                                    int& step, Sums& sums) {
    constexpr int kTop = kPhase * kStride;
    if (step < y.outputs) {
      if constexpr (!kLoadsAhead) columns.prepare(step);
      Row sent;
#pragma unroll
      for (int window = 0; window < kWindows; ++window) sent[window] = columns.load(step, window);
      if constexpr (kLoadsAhead) columns.prepare(min(step + 1, y.outputs - 1));
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        kSize > 3 ? add_separably(sent, channel, kTop, sums) : add(sent, channel, kTop, sums);
      }
    }
#pragma unroll
    for (int row = 0; row < kStride; ++row) {
      const int input_y = step * kStride - y.padding + row;
      if (step >= steps.first && y.contains(input_y)) columns.store(input_y, sums[kTop + row]);
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
#pragma unroll
        for (float& sum : sums[kTop + row][column]) sum = 0;
      }
    }
    if (++step == steps.last) return false;
    if constexpr (kPhase + 1 == kPhases) {
      return true;
    } else {
      return run_phases<kPhase + 1>(columns, steps, y, step, sums);
    }
  }

  __device__ __forceinline__ static int left_of(int window) {
    return (window - kEarlier) * kStride;
  }
  __device__ __forceinline__ static Range columns_of(int window) {
    return {max(left_of(window), 0), min(left_of(window) + kSize, kColumns)};
  }

  __device__ __forceinline__ static void add(const Row& sent, int channel, int top, Sums& sums) {
#pragma unroll
    for (int window = 0; window < kWindows; ++window) {
      const Range columns = columns_of(window);
      const auto column = [&](int tap) { return columns.first + tap / kSize; };
      add_to_one<kSize * kSize>(
          sent[window].positions[channel], sent[window].gradients[channel], columns.size() * kSize,
          [&](int tap) { return tap % kSize * kRowPitch + column(tap) - left_of(window); },
          [&](int tap) -> float& {
            return sums[(top + tap % kSize) % kRows][column(tap)][channel];
          });
    }
  }

  // Windows of one row that won in the same column won in the same row, that of the column's first
  // maximum. So a column first sums their gradients, and then finds the row once.
  __device__ __forceinline__ static void add_separably(const Row& sent, int channel, int top,
                                                       Sums& sums) {
    constexpr uint32_t kColumnBits = (kRowPitch - 1) * kBothHalves;
    float column_sums[kColumns];
#pragma unroll
    for (float& sum : column_sums) sum = -0.0F;  // Unlike 0, the compiler need not add it.
    uint32_t rows[kColumns] = {};
#pragma unroll
    for (int window = 0; window < kWindows; ++window) {
      const uint32_t positions = sent[window].positions[channel];
      const uint32_t found = positions & (kColumnBits | kNowhere);
      const Range columns = columns_of(window);
#pragma unroll
      for (int column = 0; column < kColumns; column += 2) {
        const auto reaches = [&](int some) { return some >= columns.first && some < columns.last; };
        const int tap = column - left_of(window);
        if (reaches(column) && reaches(column + 1)) {
          asm("{.reg .pred p, q; setp.eq.f16x2 p|q, %4, %5;\n"
              "@p add.f32 %0, %0, %6; @p mov.b32 %1, %7;\n"
              "@q add.f32 %2, %2, %6; @q mov.b32 %3, %7;}"
              : "+f"(column_sums[column]), "+r"(rows[column]), "+f"(column_sums[column + 1]),
                "+r"(rows[column + 1])
              : "r"(found), "r"(tap | (tap + 1) << 16), "f"(sent[window].gradients[channel]),
                "r"(positions));
        } else if (reaches(column) || reaches(column + 1)) {
          const int only = reaches(column) ? column : column + 1;
          asm("{.reg .pred p; setp.eq.u32 p, %2, %3; @p add.f32 %0, %0, %4; @p mov.b32 %1, %5;}"
              : "+f"(column_sums[only]), "+r"(rows[only])
              : "r"(found), "r"((only - left_of(window)) * kBothHalves),
                "f"(sent[window].gradients[channel]), "r"(positions));
        }
      }
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      add_to_one<kSize>(
          rows[column] & ~kColumnBits, column_sums[column], kSize,
          [](int row) { return row * kRowPitch; },
          [&](int row) -> float& { return sums[(top + row) % kRows][column][channel]; });
    }
  }
};

}  // namespace warpgather::max_pool2d
