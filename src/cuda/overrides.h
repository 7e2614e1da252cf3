// Lets the tests take small inputs through each kernel, and through the plans for smaller GPUs.
#pragma once

#include <cstdint>

#include "warpgather/context.h"

namespace warpgather {

enum class ForcedScatter : uint8_t {
  none,
  atomic,
  band,  // Wherever it is possible; otherwise the atomic scatter.
  sorted,
  globally_sorted,  // Also where a block could sort.
};

struct CudaOverrides {
  ForcedScatter scatter = ForcedScatter::none;
  int lsh_shared_bytes = 0;  // In place of a block's limit, if it is less and not 0.
};

inline CudaOverrides overrides_of(const CudaContext& context) {
  return context.overrides == nullptr ? CudaOverrides{} : *context.overrides;
}

}  // namespace warpgather
