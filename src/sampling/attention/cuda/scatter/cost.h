// A linear model of the backward pass's time with each scatter. `python -m benchmarks.sweep` fits
// it to a sweep of sizes, and shows where it chooses badly.
#pragma once

#include "cuda/overrides.h"
#include "sampling/attention/cuda/scatter/choice.h"

namespace warpgather::ms_deform_attn {

// Of the atomic scatter, the bands or the patches.
ScatterWork work_of(const Problem& problem, const Scatter& scatter);

// On an H100.
double microseconds_of(ScatterKind kind, const ScatterWork& work);

}  // namespace warpgather::ms_deform_attn
