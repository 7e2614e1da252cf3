// Which kernel sums the value's gradient.
#pragma once

#include <variant>

#include "sampling/attention/cuda/patches/shape.h"
#include "sampling/attention/cuda/scatter/bands/shape.h"
#include "sampling/attention/cuda/tuning.h"
#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::ms_deform_attn {

struct AtomicScatter {};
struct SmallMapScatter {};

struct Scatter {
  std::variant<AtomicScatter, SmallMapScatter, PatchShape, BandShape, sorted_scatter::Plan> kernel;
  QuerySort sort = {};
};

// Of the pointers, only the alignment counts.
Scatter choose_scatter(const Problem& problem, const CudaContext& context, const void* grad_output,
                       const void* grad_value);

}  // namespace warpgather::ms_deform_attn
