#pragma once

#include <bit>
#include <cstdint>

#include "core/inline.h"

namespace warpgather {

// Divides numbers below 2^31 with a multiply and a shift. A GPU's division takes 20 instructions,
// and a CPU's does not vectorise.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor)
      : divisor_(static_cast<uint32_t>(divisor)),
        shift_(static_cast<uint32_t>(std::bit_width(divisor_ - 1))),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << (31 + shift_)) - 1) / divisor_ + 1)) {}

  [[nodiscard]] WARPGATHER_INLINE int value() const { return static_cast<int>(divisor_); }

  [[nodiscard]] WARPGATHER_INLINE int quotient(uint32_t number) const {
#ifdef __CUDA_ARCH__
    const uint32_t high = __umulhi(2 * number, multiplier_);
#else
    const auto high = static_cast<uint32_t>(uint64_t{number} * multiplier_ >> 31);
#endif
    return static_cast<int>(high >> shift_);
  }

  // Splits the fastest-varying coordinate off a flat index.
  WARPGATHER_INLINE int take_remainder(int& index) const {
    const int rest = quotient(index);
    const int remainder = static_cast<int>(index - rest * divisor_);
    index = rest;
    return remainder;
  }

 private:
  uint32_t divisor_ = 0;
  uint32_t shift_ = 0;
  uint32_t multiplier_ = 0;
};

}  // namespace warpgather
