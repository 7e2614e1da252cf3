#pragma once

#include <cstdint>
#include <type_traits>

#include "core/inline.h"
#include "warpgather/tensor.h"

namespace warpgather {

// The 16-bit floats are only stored, never computed in.
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// The type in which coordinates and sums are computed for data stored as T.
template <class T>
using RealFor = std::conditional_t<std::is_same_v<T, double>, double, float>;

WARPGATHER_INLINE constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::float16 || dtype == DType::bfloat16) return 2;
  return dtype == DType::float32 || dtype == DType::int32 ? 4 : 8;
}

WARPGATHER_INLINE constexpr DType real_dtype_for(DType dtype) {
  return dtype == DType::float64 ? DType::float64 : DType::float32;
}

template <class T>
WARPGATHER_INLINE constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, Float16>) return DType::float16;
  if constexpr (std::is_same_v<T, BFloat16>) return DType::bfloat16;
  return sizeof(T) == sizeof(float) ? DType::float32 : DType::float64;
}

// Calls `body.template operator()<T>()` with the storage type of a floating-point dtype.
template <class Body>
inline __attribute__((always_inline)) void dispatch_float(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::float16: return body.template operator()<Float16>();
    case DType::bfloat16: return body.template operator()<BFloat16>();
    case DType::float64: return body.template operator()<double>();
    default: return body.template operator()<float>();
  }
}

// Likewise, for a dtype that is known to be computed in `Real`.
template <class Real, class Body>
inline __attribute__((always_inline)) void dispatch_computed_in(DType dtype, const Body& body) {
  dispatch_float(dtype, [&]<class T>() {
    if constexpr (std::is_same_v<RealFor<T>, Real>) body.template operator()<T>();
  });
}

}  // namespace warpgather
