// Vectors of elements and of positions, for both CPU kernels. Rows are seldom whole vectors, so a
// vector may run on into the next row; these functions stop it at the end of the caller's memory.
#pragma once

#include "cpu/vector.h"
#include "max_pool2d/cpu/kernels.h"
#include "max_pool2d/cpu/tuning.h"

namespace warpgather::WARPGATHER_ISA::pooling {

using namespace max_pool2d;

template <class T>
struct Lanes {
  using Real = RealFor<T>;
  using Int = std::conditional_t<sizeof(Real) == 8, int64_t, int32_t>;
  static constexpr int kCount = kVectorBytes / sizeof(Real);
  using Reals = Vector<Real, kCount>;
  using Ints = Vector<Int, kCount>;
  using Unsigned = Vector<std::make_unsigned_t<Int>, kCount>;

  WARPGATHER_INLINE static Ints all(int64_t value) { return Ints{} + static_cast<Int>(value); }

  WARPGATHER_INLINE static Ints numbers() {
    Ints result;
    for (int lane = 0; lane < kCount; ++lane) result[lane] = lane;
    return result;
  }

  // A bit for each lane of a comparison.
  WARPGATHER_INLINE static uint32_t bits(Ints mask) {
#if defined(__AVX512F__)
    if constexpr (kCount == 16) return _mm512_movepi32_mask(same_bits<__m512i>(mask));
#elif defined(__AVX2__)
    if constexpr (kCount == 8) return _mm256_movemask_ps(same_bits<__m256>(mask));
#endif
    uint32_t bits = 0;
    for (int lane = 0; lane < kCount; ++lane) bits |= static_cast<uint32_t>(mask[lane] & 1) << lane;
    return bits;
  }

  // None is NaN.
  template <int kApart = kCount / 2>
  WARPGATHER_INLINE static Reals largest_in_all(Reals some) {
    const Reals others = exchanged<kApart>(some, std::make_integer_sequence<int, kCount>());
    some = others > some ? others : some;
    if constexpr (kApart > 1) return largest_in_all<kApart / 2>(some);
    return some;
  }

  WARPGATHER_INLINE static Reals read(const T* source, int64_t available) {
    if (available >= kCount) [[likely]] {
      return load<kCount>(source);
    }
    T some[kCount] = {};
    for (int lane = 0; lane < available; ++lane) some[lane] = source[lane];
    return load<kCount>(some);
  }

  WARPGATHER_INLINE static void write(T* target, Reals values, int64_t available) {
    if (available >= kCount) [[likely]] {
      return store<kCount>(target, values);
    }
    T some[kCount];
    store<kCount>(some, values);
    for (int lane = 0; lane < available; ++lane) target[lane] = some[lane];
  }

  // These were read as T, so a bfloat16 needs no rounding.
  WARPGATHER_INLINE static void write_maxima(T* target, Reals values, int64_t available) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (available >= kCount) [[likely]] {
        using Narrow = Vector<uint16_t, kCount>;
        return store_bytes(target,
                           __builtin_convertvector(same_bits<Unsigned>(values) >> 16, Narrow));
      }
    }
    write(target, values, available);
  }

  WARPGATHER_INLINE static Ints read_positions(const Problem& problem, const void* positions,
                                               int64_t index, int64_t available) {
    if (available >= kCount && !problem.has_wide_positions) [[likely]] {
      return from_bytes(static_cast<const uint8_t*>(positions) + index);
    }
    Int some[kCount] = {};
    for (int lane = 0; lane < kCount && lane < available; ++lane) {
      some[lane] = problem.position(positions, index + lane);
    }
    return load_bytes<Ints>(some);
  }

  WARPGATHER_INLINE static void write_positions(const Problem& problem, void* positions,
                                                int64_t index, Ints found, int64_t available) {
    if (available >= kCount && !problem.has_wide_positions) [[likely]] {
      return to_bytes(static_cast<uint8_t*>(positions) + index, found);
    }
    Int some[kCount];
    store_bytes(some, found);
    for (int lane = 0; lane < kCount && lane < available; ++lane) {
      if (problem.has_wide_positions) {
        static_cast<uint32_t*>(positions)[index + lane] = some[lane];
      } else {
        static_cast<uint8_t*>(positions)[index + lane] = some[lane];
      }
    }
  }

  WARPGATHER_INLINE static void write_widened(int64_t* target, Unsigned values, int64_t available) {
#ifdef __AVX2__
    // GCC would widen them through the stack.
    if (sizeof(Int) == 4 && available >= kCount) [[likely]] {
      for (int lane = 0; lane < kCount; lane += 4) {
        const Vector<uint32_t, 4> four{
            static_cast<uint32_t>(values[lane]), static_cast<uint32_t>(values[lane + 1]),
            static_cast<uint32_t>(values[lane + 2]), static_cast<uint32_t>(values[lane + 3])};
        store_bytes(target + lane, _mm256_cvtepu32_epi64(same_bits<__m128i>(four)));
      }
      return;
    }
#endif
    std::make_unsigned_t<Int> some[kCount];
    store_bytes(some, values);
    for (int lane = 0; lane < kCount && lane < available; ++lane) target[lane] = some[lane];
  }

 private:
  template <int kApart, int... kLane>
  WARPGATHER_INLINE static Reals exchanged(Reals some,
                                           std::integer_sequence<int, kLane...> /*lanes*/) {
    return Reals{some[kLane ^ kApart]...};
  }

  // GCC would convert between these widths one lane at a time.
  WARPGATHER_INLINE static Ints from_bytes(const uint8_t* source) {
#if defined(__AVX512F__)
    if constexpr (kCount == 16) {
      return same_bits<Ints>(_mm512_maskz_cvtepu8_epi32(0xffff, load_bytes<__m128i>(source)));
    }
#elif defined(__AVX2__)
    if constexpr (kCount == 8) {
      return same_bits<Ints>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
    }
#endif
    return __builtin_convertvector((load_bytes<Vector<uint8_t, kCount>>(source)), Ints);
  }

  WARPGATHER_INLINE static void to_bytes(uint8_t* target, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kCount == 8) {
      const auto words = same_bits<__m256i>(values);
      const __m128i halves =
          _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
      return _mm_storeu_si64(target, _mm_packus_epi16(halves, halves));
    }
#endif
    store_bytes(target, __builtin_convertvector(values, Vector<uint8_t, kCount>));
  }
};

// For each lane, the first of its largest numbers so far, or its last NaN.
template <class T, bool kKeepsPositions>
struct ArgmaxVec {
  using Reals = typename Lanes<T>::Reals;
  using Ints = typename Lanes<T>::Ints;

  Reals values;
  Ints positions;

  WARPGATHER_INLINE void update(Reals later, Ints later_positions) {
    const Ints is_nan = later != later;  // NOLINT(misc-redundant-expression)
    if constexpr (kKeepsPositions) {
      positions = ((later > values) | is_nan) ? later_positions : positions;
    }
    // All ones is a NaN, which no later number is greater than.
    values = same_bits<Reals>(same_bits<Ints>(later > values ? later : values) | is_nan);
  }
};

}  // namespace warpgather::WARPGATHER_ISA::pooling
