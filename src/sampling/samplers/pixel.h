// The samplers that take one pixel, for CPU and CUDA. A sample off the map takes the nearest edge.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "core/level.h"
#include "sampling/samplers/bilinear.h"

namespace warpgather {

// Truncates toward zero, and clamps to what any map can have. NaN counts as 0.
template <class Number>
WARPGATHER_INLINE int32_t whole_coordinate(Number x) {
  constexpr auto kBeyond = static_cast<Number>(kMaxLevelSide + 1);
  return static_cast<int32_t>(smaller(x > 0 ? x : Number{0}, kBeyond));
}

// Half a pixel is added where the bilinear sampler takes it away, so this is not its nearest pixel.
template <class Real>
WARPGATHER_INLINE int32_t discrete_coordinate(Real location, int32_t side) {
  return whole_coordinate(rounded_product(location, static_cast<Real>(side)) + Real{0.5});
}

// A cell whose top left corner is all that counts. A level without pixels has nothing inside.
template <class Real>
WARPGATHER_INLINE Cell<Real> locate_pixel(int32_t x, int32_t y, int32_t height, int32_t width,
                                          int32_t start) {
  x = smaller(x, width - 1);
  y = smaller(y, height - 1);
  return {.x = x,
          .y = y,
          .row = start + y * width + x,
          .inside = bits_if(height > 0, 1U),
          .fx = 0,
          .fy = 0};
}

}  // namespace warpgather
