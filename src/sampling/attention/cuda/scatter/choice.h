// Which kernel sums the value's gradient.
#pragma once

#include <variant>

#include "sampling/attention/cuda/tuning.h"
#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::ms_deform_attn {

struct AtomicScatter {
  bool sorts_queries;  // By where they sample.
};

struct SmallMapScatter {};

using Scatter = std::variant<AtomicScatter, SmallMapScatter, BandShape, sorted_scatter::Plan>;

// Only the pointers' alignment counts. It decides only between the first two, which need the same
// workspace, so `grad_output` may be null while that is being sized.
Scatter choose_scatter(const Problem& problem, const CudaContext& context, const void* grad_output,
                       const void* grad_value);

}  // namespace warpgather::ms_deform_attn
