// The interface between the CPU entry points and the kernels that are compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/level.h"
#include "cpu/isa.h"
#include "sampling/aggregation/problem.h"

namespace warpgather::deformable_aggregation {

// Adds a row of a table to a sum, times `factor` and each group's weight.
template <class Real>
struct Term {
  int32_t row;
  int32_t sample;  // Whose weights, counted through the image.
  Real factor;
};

// The terms of one image's feature gradient, sorted by the pixel that they go to.
struct SortedTerms {
  int32_t* starts;  // [pixels + 2]: each pixel's first term, the end of the last, and a spare.
  void* terms;      // Room for all corners of all samples. Their rows are anchors.
};

// Anchors, counted through the batch, or pixels of one image.
struct CpuTask {
  int64_t first;
  int64_t last;
  const Level* levels;
  void* scratch;      // A row of sums.
  const void* zeros;  // A row of features.
};

struct CpuKernels {
  void (*forward)(const Problem&, const CpuTask&, void* output);
  void (*sample_gradients)(const Problem&, const CpuTask&, const void* grad_output,
                           const Gradients&);
  void (*sort_terms)(const Problem&, const Level* levels, int64_t image, const SortedTerms&);
  void (*sum_terms)(const Problem&, const CpuTask&, int64_t image, const SortedTerms&,
                    const void* grad_output, const Gradients&);
};

template <Isa kIsa>
const CpuKernels& cpu_kernels();

template <>
const CpuKernels& cpu_kernels<Isa::baseline>();
template <>
const CpuKernels& cpu_kernels<Isa::avx2>();
template <>
const CpuKernels& cpu_kernels<Isa::avx512>();

}  // namespace warpgather::deformable_aggregation
