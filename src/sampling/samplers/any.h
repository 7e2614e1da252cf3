// The list of samplers, and a value that holds any one of them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "sampling/samplers/bilinear.h"
#include "sampling/samplers/dcn.h"
#include "sampling/samplers/discrete.h"
#include "sampling/samplers/pixel.h"

namespace warpgather {

// What code knows of its sampler when it is compiled: its type, or one of these.
struct UnknownSampler {};
template <int kCount>
struct SamplerWithTaps {
  static constexpr int kTaps = kCount;
};

// A variant that kernels can take, which std::variant is not.
template <class... Samplers>
class SamplerVariant : Samplers... {
  template <class Known, class S>
  static constexpr bool kMayBe =
      std::is_same_v<Known, S> || std::is_same_v<Known, UnknownSampler> ||
      std::is_same_v<Known, SamplerWithTaps<S::kTaps>>;

 public:
  template <class Known>
  static constexpr bool kMayTakeIntegers =
      ((kMayBe<Known, Samplers> && Samplers::kTakesIntegers) || ...);
  template <class Known>
  static constexpr bool kMayTakeReferences =
      ((kMayBe<Known, Samplers> && Samplers::kTakesReferences) || ...);
  template <class Known>
  static constexpr bool kMayTakeStrides =
      ((kMayBe<Known, Samplers> && Samplers::kTakesStrides) || ...);

  template <class S>
  explicit SamplerVariant(const S& sampler) : S(sampler), index_(index_of<S>()), taps_(S::kTaps) {}

  [[nodiscard]] WARPGATHER_INLINE int taps() const { return taps_; }

  template <class S>
  [[nodiscard]] WARPGATHER_INLINE bool is() const {
    return index_ == index_of<S>();
  }

  template <class S>
  [[nodiscard]] WARPGATHER_INLINE const S& as() const {
    return *this;
  }

  // Calls `body(sampler)`. There is a branch only between those that it may be.
  template <class Known = UnknownSampler, class Body>
  WARPGATHER_INLINE void visit(const Body& body) const {
    visit_among<Known, Body, Samplers...>(body);
  }

 private:
  template <class S>
  WARPGATHER_INLINE static constexpr uint8_t index_of() {
    uint8_t index = 0;
    static_cast<void>(((std::is_same_v<S, Samplers> || (++index, false)) || ...));
    return index;
  }

#ifdef __CUDACC__
#pragma nv_exec_check_disable  // The body is for the host alone, or for the device alone.
#endif
  template <class Known, class Body, class First, class... Rest>
  WARPGATHER_INLINE void visit_among(const Body& body) const {
    constexpr bool kHasMore = (kMayBe<Known, Rest> || ...);
    if constexpr (kMayBe<Known, First>) {
      if (!kHasMore || is<First>()) return body(as<First>());
    }
    if constexpr (kHasMore) visit_among<Known, Body, Rest...>(body);
  }

  uint8_t index_;
  uint8_t taps_;
};

using AnySampler = SamplerVariant<BilinearSampler, DcnSampler, DiscreteSampler, PixelSampler>;

}  // namespace warpgather
