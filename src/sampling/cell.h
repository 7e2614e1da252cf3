// Bilinear interpolation, for CPU and CUDA. It has no branches, so that CPU loops over it
// vectorise.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "core/level.h"
#include "core/pair.h"

namespace warpgather {

// Corners are numbered 0 top left, 1 top right, 2 bottom left, 3 bottom right.
inline constexpr int kCorners = 4;
inline constexpr uint32_t kLeftCorners = 0b0101;
inline constexpr uint32_t kRightCorners = 0b1010;

// The 2x2 pixels around a location.
template <class Real>
struct Cell {
  int32_t x;  // Of the top left corner, from -1.
  int32_t y;
  int32_t row;      // That corner's row in the table, as if the map went on past its edges.
  uint32_t inside;  // A bit for each corner that is on the map; none for a skipped sample.
  uint32_t counts;  // Whether any is, which takes fewer instructions to find.
  Real fx;          // How far the location is from that corner, from 0 to 1.
  Real fy;
};

// Never fused with an addition that follows, so every device and instruction set finds the same
// cell. Host code that calls this is compiled with -ffp-contract=off.
template <class Real>
WARPGATHER_INLINE Real rounded_product(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == sizeof(float)) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

template <class Real>
WARPGATHER_INLINE int32_t floor_to_int(Real x) {
#ifdef __CUDA_ARCH__
  return static_cast<int32_t>(floor(x));
#elif defined(__SSE4_1__) || defined(__aarch64__)
  if constexpr (sizeof(Real) == sizeof(float)) {
    return static_cast<int32_t>(__builtin_floorf(x));
  } else {
    return static_cast<int32_t>(__builtin_floor(x));
  }
#else
  const auto truncated = static_cast<int32_t>(x);  // SSE2 has no floor.
  return truncated - static_cast<int32_t>(static_cast<Real>(truncated) > x);
#endif
}

WARPGATHER_INLINE constexpr int32_t corner_row(int32_t top_left, int32_t width, int corner) {
  // Unsigned, because the row of a corner that is off the map may wrap.
  return static_cast<int32_t>(static_cast<uint32_t>(top_left) + (corner & 1) +
                              (corner >= 2 ? width : 0));
}

// Negative if that corner is off the map.
template <class Real>
WARPGATHER_INLINE int32_t corner_row_or_none(const Cell<Real>& cell, int32_t width, int corner) {
  const int32_t row = corner_row(cell.row, width, corner);
  return (cell.inside & (1U << corner)) != 0 ? row : -1;
}

template <class Bits>
WARPGATHER_INLINE constexpr Bits bits_if(bool condition, Bits bits) {
#ifdef __CUDA_ARCH__
  return condition ? bits : 0;
#else
  return -static_cast<Bits>(condition) & bits;  // A choice would become a blend, or a masked load.
#endif
}

// `counts` is false for a sample that is skipped.
template <class Real>
WARPGATHER_INLINE Cell<Real> cell_at(Pair<int32_t> top_left, Pair<Real> fraction, bool counts,
                                     const Level& level) {
  const auto column = static_cast<uint32_t>(top_left.x);
  const auto line = static_cast<uint32_t>(top_left.y);
  const auto columns = static_cast<uint32_t>(level.width);
  const auto lines = static_cast<uint32_t>(level.height);
  const uint32_t across =
      bits_if(column < columns, kLeftCorners) | bits_if(column + 1 < columns, kRightCorners);
  const uint32_t down = bits_if(line < lines, 0b0011U) | bits_if(line + 1 < lines, 0b1100U);
  return {.x = top_left.x,
          .y = top_left.y,
          .row = static_cast<int32_t>(level.start + line * columns + column),
          .inside = bits_if(counts, across & down),
          .counts = static_cast<uint32_t>(counts),
          .fx = fraction.x,
          .fy = fraction.y};
}

template <class Real>
struct CornerValues {
  Real at[kCorners];
};

// A sample's weight, shared between the cell's two lines: the four coefficients in three numbers.
template <class Real>
struct LineWeights {
  Real fx;
  Real top;
  Real bottom;
};

template <class Real>
WARPGATHER_INLINE LineWeights<Real> line_weights(Real fx, Real fy, Real weight) {
  return {.fx = fx, .top = weight * (1 - fy), .bottom = weight * fy};
}

// What each corner is multiplied by.
template <class Real>
WARPGATHER_INLINE CornerValues<Real> corner_coefficients(const LineWeights<Real>& weights) {
  const auto [fx, top, bottom] = weights;
  return {{top * (1 - fx), top * fx, bottom * (1 - fx), bottom * fx}};
}

template <class Real>
struct SampleGradient {
  Real u;
  Real v;
  Real weight;
};

// `dots` holds each corner's row times the output's gradient, and 0 for a corner off the map.
// `scale` is how many pixels the sample moves for a unit of its location.
template <class Real>
WARPGATHER_INLINE SampleGradient<Real> sample_gradient(const Real* dots, Real fx, Real fy,
                                                       Real weight, Pair<Real> scale, bool counts) {
  const Real top = (1 - fx) * dots[0] + fx * dots[1];
  const Real bottom = (1 - fx) * dots[2] + fx * dots[3];
  const Real along_x = (1 - fy) * (dots[1] - dots[0]) + fy * (dots[3] - dots[2]);
  const Real along_y = (1 - fx) * (dots[2] - dots[0]) + fx * (dots[3] - dots[1]);
  const Real u = weight * scale.x * along_x;
  const Real v = weight * scale.y * along_y;
  const Real sample = (1 - fy) * top + fy * bottom;
  return {.u = counts ? u : 0, .v = counts ? v : 0, .weight = counts ? sample : 0};
}

}  // namespace warpgather
