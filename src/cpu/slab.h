// A row of any length is worked on in slabs of 32, 16, ... 1 channels, each held in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/vector.h"

namespace warpgather::WARPGATHER_ISA {

template <class T, int kEach>
struct ZerosThenOthers {
  T at[2 * kEach];

  constexpr ZerosThenOthers() : at() {
    for (int i = kEach; i < 2 * kEach; ++i) at[i] = T{0x4000};
  }
};

// `kChannels` channels that are stored as T. Their order within `parts` depends on T, so only
// slabs of one T may be combined.
//
// A slab of two pieces has twice as many, of which the second lot starts `step` after the first.
// The two may overlap, and so cover any count up to that.
template <class T, int kChannels, int kPieces = 1>
struct Slab {
  using Real = RealFor<T>;
  static constexpr int kLanes = smaller<int>(kChannels, kVectorBytes / sizeof(Real));
  static constexpr int kPieceParts = kChannels / kLanes;
  static constexpr int kParts = kPieces * kPieceParts;
  using Part = Vector<Real, kLanes>;
  // A shift widens the even bfloat16 channels of a vector and a mask the odd ones, where keeping
  // them in order would take a shuffle as well.
  static constexpr bool kEvenThenOdd =
      std::is_same_v<T, BFloat16> && kPieceParts >= 2 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

  Part parts[kParts];

  WARPGATHER_INLINE static Slab read(const T* source, int64_t step = kChannels) {
    Slab slab;
    if constexpr (kEvenThenOdd) {
      for (int part = 0; part < kParts; part += 2) {
        const auto pairs = load_bytes<Vector<uint32_t, kLanes>>(source + first_channel(part, step));
        slab.parts[part] = same_bits<Part>(pairs << 16);
        slab.parts[part + 1] = same_bits<Part>(pairs & 0xffff0000);
      }
    } else {
      for (int part = 0; part < kParts; ++part) {
        slab.parts[part] = load<kLanes>(source + first_channel(part, step));
      }
    }
    return slab;
  }

  WARPGATHER_INLINE void write(T* target, int64_t step = kChannels) const {
    if constexpr (kEvenThenOdd) {
      for (int part = 0; part < kParts; part += 2) {
        store_bytes(target + first_channel(part, step),
                    bfloat16_bits<kLanes>(parts[part]) | bfloat16_bits<kLanes>(parts[part + 1])
                                                             << 16);
      }
    } else {
      for (int part = 0; part < kParts; ++part)
        store<kLanes>(target + first_channel(part, step), parts[part]);
    }
  }

  // Puts the pieces next to each other.
  WARPGATHER_INLINE static void copy(const T* source, int64_t step, T* target) {
    using Bytes = Vector<uint8_t, smaller<int>(kChannels * sizeof(T), kVectorBytes)>;
    for (int channel = 0; channel < kPieces * kChannels; channel += sizeof(Bytes) / sizeof(T)) {
      store_bytes(target + channel,
                  load_bytes<Bytes>(source + channel / kChannels * step + channel % kChannels));
    }
  }

  // For running sums in memory: unrounded, and in the slab's own order.
  WARPGATHER_INLINE static Slab read_sums(const Real* sums) {
    Slab slab;
    for (int part = 0; part < kParts; ++part) slab.parts[part] = load<kLanes>(sums + part * kLanes);
    return slab;
  }

  WARPGATHER_INLINE void write_sums(Real* sums) const {
    for (int part = 0; part < kParts; ++part) store<kLanes>(sums + part * kLanes, parts[part]);
  }

  WARPGATHER_INLINE void add(const Slab& other, Real factor) {
    for (int part = 0; part < kParts; ++part) parts[part] += other.parts[part] * factor;
  }

  WARPGATHER_INLINE void add_to(Real* sums) const { add_to_sums({sums}, {Real{1}}); }

  // Adds a multiple of the slab to each of `kRows` rows of sums. All are read before any is
  // written, so that no load waits to learn whether it overlaps a store; of a repeated row, one sum
  // is lost.
  template <int kRows>
  WARPGATHER_INLINE void add_to_sums(Real* const (&rows)[kRows],
                                     const Real (&factors)[kRows]) const {
    for (int part = 0; part < kParts; ++part) {
      Part sums[kRows];
      for (int row = 0; row < kRows; ++row) {
        sums[row] = load<kLanes>(rows[row] + part * kLanes) + parts[part] * factors[row];
      }
      for (int row = 0; row < kRows; ++row) store<kLanes>(rows[row] + part * kLanes, sums[row]);
    }
  }

  // The dot product, but for the last sum over lanes.
  [[nodiscard]] WARPGATHER_INLINE Part dot_by_lane(const Slab& other) const {
    Part sum{};  // Of two products, the compiler could fuse either with the addition.
    for (int part = 0; part < kParts; ++part) sum += parts[part] * other.parts[part];
    return sum;
  }

  // Zeroes what the second piece repeats of the first.
  WARPGATHER_INLINE void drop_overlap(int64_t step) {
    if constexpr (kPieces == 2) {
      const auto is_new = Slab<T, kChannels>::read(kZerosThenOthers.at + step);
      for (int part = 0; part < kPieceParts; ++part) {
        Part& second = parts[kPieceParts + part];
        second = is_new.parts[part] != 0 ? second : Part{};
      }
    }
  }

 private:
  static constexpr ZerosThenOthers<T, kChannels> kZerosThenOthers{};

  WARPGATHER_INLINE static int64_t first_channel(int part, int64_t step) {
    return part / kPieceParts * step + part % kPieceParts * kLanes;
  }
};

// Covers `count` elements by calling `body.template operator()<kSize>(first)` for runs of
// `kLongest` elements, and then of the smaller powers of two.
template <int kLongest = 32, class Body>
WARPGATHER_INLINE void for_each_run(int64_t count, const Body& body, int64_t first = 0) {
  for (; first + kLongest <= count; first += kLongest) body.template operator()<kLongest>(first);
  if constexpr (kLongest > 1) {
    if (first < count) for_each_run<kLongest / 2>(count, body, first);
  }
}

// Copies between a stored type and the type that it is computed in, either way.
template <class From, class To>
WARPGATHER_INLINE void convert(const From* source, To* target, int64_t count) {
  for_each_run<kVectorBytes / sizeof(RealFor<To>)>(count, [&]<int kLanes>(int64_t first) {
    store<kLanes>(target + first, load<kLanes>(source + first));
  });
}

inline constexpr int64_t kLineBytes = 64;

// Hardware prefetchers lose track of one head's rows, which lie a kilobyte or so apart. This asks
// for the L2 cache, which can await more lines at once than the L1 can.
WARPGATHER_INLINE void prefetch(uintptr_t address, uintptr_t bytes) {
  for (uintptr_t offset = 0; offset < bytes; offset += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
    asm volatile("");  // GCC deletes calls to a function that does nothing but prefetch.
  }
}

// The `count` elements from `data + ahead`, which may be past the end of the tensor.
template <class T>
WARPGATHER_INLINE void prefetch(const T* data, int64_t ahead, int64_t count) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) + ahead * sizeof(T);
  prefetch(address - address % kLineBytes, address % kLineBytes + count * sizeof(T));
}

}  // namespace warpgather::WARPGATHER_ISA
