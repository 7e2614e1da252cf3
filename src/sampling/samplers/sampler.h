// A sampler says how a sample's location becomes rows of the table. It is a policy type in a file
// of its own, listed in any.h, and the kernels of both devices are written against it. It has:
//
//   kTaps                     The rows that a sample reads: kCorners, or 1.
//   locate<Real>(x, y, site)  The Cell. Without branches, so that CPU loops over it vectorise.
//   scale<Real>(level)        If it has corners: the pixels in a unit of its location.
//
// and whatever it sets differently from SamplerDefaults.
#pragma once

#include <cstdint>

#include "core/level.h"
#include "sampling/cell.h"

namespace warpgather {

// Which sample is being located.
struct Site {
  Level level;
  int32_t query;   // Of its image.
  int32_t sample;  // Of its query and head.
};

struct SamplerDefaults {
  static constexpr bool kTakesIntegers = false;    // As locations, besides floats.
  static constexpr bool kTakesReferences = false;  // Locations may be offsets: see Frame.
  static constexpr bool kTakesStrides = false;     // Locations and weights need not be dense.
  // The type of the locations for which it has specialized CUDA kernels, if there is one.
  using UsualCoordinate = void;
};

}  // namespace warpgather
