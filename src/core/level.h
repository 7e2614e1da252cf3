#pragma once

#include <cstdint>

#include "core/inline.h"

namespace warpgather {

// One feature map in a table of rows: pixel (y, x) is row `start + y * width + x`.
struct alignas(16) Level {
  int32_t height;
  int32_t width;
  int32_t start;
  int32_t sample_end;  // How many of a query's samples are on this level and those before it.
};

WARPGATHER_INLINE bool is_on(const Level& level, int32_t row) {
  return static_cast<uint32_t>(row - level.start) <
         static_cast<uint32_t>(level.height * level.width);
}

struct SampleRange {
  int32_t first;
  int32_t count;
};

WARPGATHER_INLINE SampleRange samples_on(const Level* levels, int64_t level) {
  const int32_t first = level == 0 ? 0 : levels[level - 1].sample_end;
  return {.first = first, .count = levels[level].sample_end - first};
}

// Leaves room in 32 bits for a line of cells, and for steps past the last.
inline constexpr int64_t kMaxLevelSide = (int64_t{1} << 28) - 1;

WARPGATHER_INLINE constexpr bool is_valid_side(int64_t side) {
  return side >= 1 && side <= kMaxLevelSide;
}

WARPGATHER_INLINE constexpr bool level_fits(int64_t height, int64_t width, int64_t start,
                                            int64_t pixels) {
  return is_valid_side(height) && is_valid_side(width) && start >= 0 &&
         start <= pixels - height * width;
}

}  // namespace warpgather
