// The softmax of many short rows, and its gradient.
#pragma once

#include <cstdint>

#include "cpu/slab.h"

namespace warpgather::WARPGATHER_ISA {

// For x <= 0, or NaN. Within 3e-7 of the true value, in arithmetic that vectorises. `Floats` is
// float or a vector of them, and `Bits` as many integers.
template <class Bits = uint32_t, class Floats>
WARPGATHER_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves a whole number in the low bits.
  constexpr float kLog2High = 0x1.62e4p-1F;
  constexpr float kLog2Low = 0x1.7f7d1cp-20F;
  const Floats shifted = x * 0x1.715476p0F + kRounder;
  const Floats twos = shifted - kRounder;
  const Floats rest = x - twos * kLog2High - twos * kLog2Low;
  constexpr float kTaylor[] = {1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1};
  Floats series = Floats{} + 1.F / 720;
  for (const float coefficient : kTaylor) series = series * rest + coefficient;
  const auto power = same_bits<Floats>((same_bits<Bits>(shifted) + 127) << 23);
  return x < -87 ? Floats{} : series * power;
}

WARPGATHER_INLINE double exponential(double x) {
  return __builtin_exp(x);
}

template <int kLanes, class Real>
WARPGATHER_INLINE Vector<Real, kLanes> exponentials(Vector<Real, kLanes> x) {
  if constexpr (std::is_same_v<Real, float>) {
    return exponential<Vector<uint32_t, kLanes>>(x);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = exponential(double{x[lane]});
    return x;
  }
}

// Folds a vector at a time, in an order that is the same on every instruction set.
template <class Real, class Fold>
WARPGATHER_INLINE Real fold_row(const Real* row, int64_t count, Real neutral, const Fold& fold) {
  constexpr int kLanes = 16 / sizeof(Real);
  Vector<Real, kLanes> lanes = Vector<Real, kLanes>{} + neutral;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes = fold(lanes, load<kLanes>(row + i));
  Real result = lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) result = fold(result, Real{lanes[lane]});
  for (; i < count; ++i) result = fold(result, row[i]);
  return result;
}

template <class Real>
WARPGATHER_INLINE Real sum_row(const Real* row, int64_t count) {
  return fold_row(row, count, Real{0}, [](auto a, auto b) { return a + b; });
}

// In place, on `rows` rows of `count` logits that follow each other.
template <class Real>
WARPGATHER_INLINE void softmax_rows(Real* logits, int64_t rows, int64_t count) {
  for (Real* row = logits; row < logits + rows * count; row += count) {
    const Real largest = fold_row(row, count, row[0], [](auto a, auto b) { return a > b ? a : b; });
    for (int64_t i = 0; i < count; ++i) row[i] -= largest;
  }
  for (int64_t i = 0; i < rows * count; ++i) logits[i] = exponential(logits[i]);
  for (Real* row = logits; row < logits + rows * count; row += count) {
    const Real scale = 1 / sum_row(row, count);
    for (int64_t i = 0; i < count; ++i) row[i] *= scale;
  }
}

// Turns the gradients of one row's weights into those of its logits.
template <class Real>
WARPGATHER_INLINE void softmax_gradient(const Real* __restrict weights, Real* __restrict gradients,
                                        int64_t count) {
  for (int64_t i = 0; i < count; ++i) gradients[i] *= weights[i];
  const Real mean = sum_row(gradients, count);
  for (int64_t i = 0; i < count; ++i) gradients[i] -= weights[i] * mean;
}

}  // namespace warpgather::WARPGATHER_ISA
