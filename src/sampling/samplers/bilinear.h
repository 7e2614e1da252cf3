// Locations run from 0 to 1 between a map's outer edges, and the map is zero beyond them.
#pragma once

#include "sampling/samplers/sampler.h"

namespace warpgather {

struct BilinearSampler : SamplerDefaults {
  static constexpr int kTaps = kCorners;
  static constexpr bool kTakesReferences = true;
  using UsualCoordinate = float;

  template <class Real>
  WARPGATHER_INLINE static Pair<Real> scale(const Level& level) {
    return {static_cast<Real>(level.width), static_cast<Real>(level.height)};
  }

  template <class Real>
  WARPGATHER_INLINE static Cell<Real> locate(Real u, Real v, const Level& level) {
    const auto [width, height] = scale<Real>(level);
    Real x = rounded_product(u, width) - Real{0.5};
    Real y = rounded_product(v, height) - Real{0.5};
    // False for NaN. Only coordinates that pass are converted to integers.
    const bool counts = (x > Real{-1}) & (x < width) & (y > Real{-1}) & (y < height);
    x = counts ? x : Real{0};
    y = counts ? y : Real{0};
    const int32_t left = floor_to_int(x);
    const int32_t top = floor_to_int(y);
    return cell_at<Real>({left, top}, {x - static_cast<Real>(left), y - static_cast<Real>(top)},
                         counts, level);
  }

  template <class Real>
  WARPGATHER_INLINE static Cell<Real> locate(Real u, Real v, const Site& site) {
    return locate(u, v, site.level);
  }
};

}  // namespace warpgather
