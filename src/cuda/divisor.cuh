#pragma once

#include <bit>
#include <cstdint>

namespace warpgather {

// Divides numbers below 2^31 with a multiply and a shift; a GPU's division takes 20 instructions.
class Divisor {
 public:
  explicit Divisor(int64_t divisor)
      : divisor_(static_cast<uint32_t>(divisor)),
        shift_(std::bit_width(divisor_ - 1)),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << (31 + shift_)) - 1) / divisor_ + 1)) {}

  __host__ __device__ int value() const { return divisor_; }

  __device__ int quotient(uint32_t number) const {
    return __umulhi(2 * number, multiplier_) >> shift_;
  }

  // Splits the fastest-varying coordinate off a flat index.
  __device__ int take_remainder(int& index) const {
    const int rest = quotient(index);
    const int remainder = index - rest * divisor_;
    index = rest;
    return remainder;
  }

 private:
  uint32_t divisor_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace warpgather
