#pragma once

#include <cstdint>
#include <span>

namespace warpgather::fuzzing {

inline constexpr int kOperators = 6;

struct Outcome {
  int op;
  bool ran_backward;
};

// Calls both passes of the operator that the bytes choose.
Outcome try_operator(std::span<const uint8_t> bytes);

}  // namespace warpgather::fuzzing
