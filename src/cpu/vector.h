// Vectors for code that is compiled once per instruction set, on GCC's and Clang's extensions.
//
// Such code lives in namespace WARPGATHER_ISA, and calls nothing from outside it that might not be
// inlined (see WARPGATHER_INLINE), which rules out most of the standard library.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "core/dtype.h"
#include "core/inline.h"

// Lets the compiler vectorise the next loop without proving that its arrays are distinct.
#ifdef __clang__
#define WARPGATHER_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define WARPGATHER_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace warpgather::WARPGATHER_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T, int kLanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};

template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

template <class V>
WARPGATHER_INLINE V load_bytes(const void* source) {
  V vector;
  std::memcpy(&vector, source, sizeof(V));
  return vector;
}

template <class V>
WARPGATHER_INLINE void store_bytes(void* target, V vector) {
  std::memcpy(target, &vector, sizeof(V));
}

template <class To, class From>
WARPGATHER_INLINE To same_bits(From from) {
  return __builtin_bit_cast(To, from);
}

// The bits of the nearest bfloat16, ties to even, in the low half of each lane.
template <int kLanes>
WARPGATHER_INLINE Vector<uint32_t, kLanes> bfloat16_bits(Vector<float, kLanes> x) {
  const auto bits = same_bits<Vector<uint32_t, kLanes>>(x);
  const auto rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return (bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16) | 0x40 : rounded;
}

// The same for float16.
template <int kLanes>
WARPGATHER_INLINE Vector<uint32_t, kLanes> float16_bits(Vector<float, kLanes> x) {
  using Bits = Vector<uint32_t, kLanes>;
  const Bits magnitude = same_bits<Bits>(x) & 0x7fffffff;
  const Bits normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Adding 0.5 rounds to a multiple of 2^-24, which is the spacing of the subnormals.
  const Bits subnormal = same_bits<Bits>(same_bits<decltype(x)>(magnitude) + 0.5F) - 0x3f000000;
  // A NaN keeps its payload, as in the processor's conversion, which a run's other elements take.
  const Bits beyond = magnitude > 0x7f800000 ? 0x7e00 | (magnitude >> 13 & 0x1ff) : Bits{} + 0x7c00;
  const Bits within = magnitude < (113 << 23) ? subnormal : normal;
  return (magnitude >= (143 << 23) ? beyond : within) | ((same_bits<Bits>(x) >> 16) & 0x8000);
}

template <int kLanes>
WARPGATHER_INLINE Vector<float, kLanes> from_float16_bits(Vector<uint32_t, kLanes> half) {
  using Bits = Vector<uint32_t, kLanes>;
  using Floats = Vector<float, kLanes>;
  const Bits normal = ((half & 0x7fff) << 13) + (112 << 23);
  const Bits subnormal = same_bits<Bits>(same_bits<Floats>(normal + (1 << 23)) - 0x1p-14F);
  const Bits exponent = half & 0x7c00;
  const Bits finite = exponent == 0 ? subnormal : normal;
  return same_bits<Floats>((exponent == 0x7c00 ? normal + (112 << 23) : finite) |
                           ((half & 0x8000) << 16));
}

// GCC converts a whole register in two halves, with several shuffles.
template <int kLanes>
WARPGATHER_INLINE Vector<uint32_t, kLanes> widen(Vector<uint16_t, kLanes> x) {
  using Wide = Vector<uint32_t, kLanes>;
#ifdef __AVX512F__
  if constexpr (kLanes == 16)
    return same_bits<Wide>(_mm512_maskz_cvtepu16_epi32(0xffff, same_bits<__m256i>(x)));
#endif
#ifdef __AVX2__
  if constexpr (kLanes == 8) return same_bits<Wide>(_mm256_cvtepu16_epi32(same_bits<__m128i>(x)));
#endif
  return __builtin_convertvector(x, Wide);
}

// Reads `kLanes` elements, at any alignment, and widens them to the type that is computed in.
template <int kLanes, class T>
WARPGATHER_INLINE Vector<RealFor<T>, kLanes> load(const T* source) {
  if constexpr (std::is_floating_point_v<T>) {
    return load_bytes<Vector<T, kLanes>>(source);
#ifdef __AVX512F__
  } else if constexpr (std::is_same_v<T, Float16> && kLanes == 16) {
    return _mm512_maskz_cvtph_ps(0xffff, load_bytes<__m256i>(source));
#endif
#ifdef __F16C__
  } else if constexpr (std::is_same_v<T, Float16> && kLanes == 8) {
    return _mm256_cvtph_ps(load_bytes<__m128i>(source));
#endif
  } else {
    const auto bits = widen<kLanes>(load_bytes<Vector<uint16_t, kLanes>>(source));
    if constexpr (std::is_same_v<T, Float16>) {
      return from_float16_bits<kLanes>(bits);
    } else {
      return same_bits<Vector<float, kLanes>>(bits << 16);
    }
  }
}

// The reverse, rounding to nearest.
template <int kLanes, class T>
WARPGATHER_INLINE void store(T* target, Vector<RealFor<T>, kLanes> x) {
  using Narrow = Vector<uint16_t, kLanes>;
  if constexpr (std::is_floating_point_v<T>) {
    store_bytes(target, x);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_bytes(target, __builtin_convertvector(bfloat16_bits<kLanes>(x), Narrow));
#ifdef __AVX512F__
  } else if constexpr (kLanes == 16) {
    store_bytes(target, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __F16C__
  } else if constexpr (kLanes == 8) {
    store_bytes(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#endif
  } else {
    store_bytes(target, __builtin_convertvector(float16_bits<kLanes>(x), Narrow));
  }
}

// In each group of four lanes: two of a's, then two of b's, the even ones or the odd ones.
template <int kOdd, class V, int... kLane>
WARPGATHER_INLINE V alternate_lanes(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kLanes = sizeof...(kLane);
#ifdef __clang__
  return __builtin_shufflevector(
      a, b, (kLane % 4 / 2 * kLanes + kLane / 4 * 4 + kLane % 2 * 2 + kOdd)...);
#else
  return __builtin_shuffle(
      a, b, decltype(a < b){(kLane % 4 / 2 * kLanes + kLane / 4 * 4 + kLane % 2 * 2 + kOdd)...});
#endif
}

template <int kLanes, class V>
WARPGATHER_INLINE V add_neighbours(V a, V b) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  return alternate_lanes<0>(a, b, kAll) + alternate_lanes<1>(a, b, kAll);
}

template <class Real, class V, int... kLane>
WARPGATHER_INLINE auto add_halves(V x, std::integer_sequence<int, kLane...> /*half*/) {
  constexpr int kHalf = sizeof...(kLane);
  return Vector<Real, kHalf>{x[kLane]...} + Vector<Real, kHalf>{x[kHalf + kLane]...};
}

template <class Real, int kLanes>
WARPGATHER_INLINE Vector<Real, 4> add_groups_of_four(Vector<Real, kLanes> x) {
  if constexpr (kLanes == 4) {
    return x;
  } else {
    return add_groups_of_four<Real, kLanes / 2>(
        add_halves<Real>(x, std::make_integer_sequence<int, kLanes / 2>()));
  }
}

// Adds the sum of each vector's lanes to `sums[0]` to `sums[3]`. Taking four at once lets each
// shuffle serve two vectors.
template <int kLanes, class Real, class V>
WARPGATHER_INLINE void add_lane_sums(Real* sums, V a, V b, V c, V d) {
  if constexpr (kLanes < 4) {
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[0] += a[lane];
      sums[1] += b[lane];
      sums[2] += c[lane];
      sums[3] += d[lane];
    }
  } else {
    const V groups =
        add_neighbours<kLanes>(add_neighbours<kLanes>(a, b), add_neighbours<kLanes>(c, d));
    store<4>(sums, load<4>(sums) + add_groups_of_four<Real, kLanes>(groups));
  }
}

}  // namespace warpgather::WARPGATHER_ISA
