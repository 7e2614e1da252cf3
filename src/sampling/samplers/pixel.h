// Locations are pixel coordinates, as in geometric kernel attention. One off the map takes the
// nearest edge.
#pragma once

#include "sampling/samplers/sampler.h"

namespace warpgather {

// Truncates toward zero, and clamps to what any map can have. NaN counts as 0.
template <class Number>
WARPGATHER_INLINE int32_t whole_coordinate(Number x) {
  constexpr auto kBeyond = static_cast<Number>(kMaxLevelSide + 1);
  return static_cast<int32_t>(smaller(x > 0 ? x : Number{0}, kBeyond));
}

struct PixelSampler : SamplerDefaults {
  static constexpr int kTaps = 1;
  static constexpr bool kTakesIntegers = true;
  using UsualCoordinate = int64_t;

  // Only the cell's top left corner counts. A level without pixels has nothing inside.
  template <class Real, class Number>
  WARPGATHER_INLINE static Cell<Real> locate(Number x, Number y, const Site& site) {
    const Level& level = site.level;
    const int32_t column = smaller(whole_coordinate(x), level.width - 1);
    const int32_t line = smaller(whole_coordinate(y), level.height - 1);
    return {.x = column,
            .y = line,
            .row = level.start + line * level.width + column,
            .inside = bits_if(level.height > 0, 1U),
            .counts = bits_if(level.height > 0, 1U),
            .fx = 0,
            .fy = 0};
  }
};

}  // namespace warpgather
