// RT-DETRv2's discrete sampling: one pixel, from locations that run from 0 to 1.
#pragma once

#include "sampling/samplers/pixel.h"

namespace warpgather {

struct DiscreteSampler : SamplerDefaults {
  static constexpr int kTaps = 1;

  // Half a pixel is added where the bilinear sampler takes it away, so this is not its nearest.
  template <class Real>
  WARPGATHER_INLINE static Cell<Real> locate(Real u, Real v, const Site& site) {
    return PixelSampler::locate<Real>(
        rounded_product(u, static_cast<Real>(site.level.width)) + Real{0.5},
        rounded_product(v, static_cast<Real>(site.level.height)) + Real{0.5}, site);
  }
};

}  // namespace warpgather
