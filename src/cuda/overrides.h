// Lets the tests take small inputs through each kernel, and through the plans for smaller GPUs. The
// sweep that fits the scatters' cost model uses it too.
#pragma once

#include <array>
#include <cstdint>

#include "warpgather/context.h"

namespace warpgather {

// One that is ordered first sorts the queries by where they sample.
enum class ScatterKind : uint8_t {
  any,
  atomic,
  ordered_atomic,
  bands,
  binned_bands,
  patches,
  ordered_patches,
  sorted,
  globally_sorted,  // Also where a block could sort.
};

// The terms of the cost model: see work_of.
using ScatterWork = std::array<double, 9>;

struct CudaOverrides {
  ScatterKind scatter = ScatterKind::any;  // Where it is not possible, the atomic one.
  int lsh_shared_bytes = 0;                // In place of a block's limit, if it is less and not 0.
  ScatterWork* work = nullptr;             // Takes that of a forced scatter, if it is possible.
};

inline CudaOverrides overrides_of(const CudaContext& context) {
  return context.overrides == nullptr ? CudaOverrides{} : *context.overrides;
}

}  // namespace warpgather
