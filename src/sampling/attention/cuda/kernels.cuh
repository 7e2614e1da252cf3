// The interface between the engine on CUDA and its kernels.
#pragma once

#include <functional>

#include "sampling/attention/cuda/patches/shape.h"
#include "sampling/attention/cuda/query_order.cuh"
#include "sampling/attention/cuda/scatter/bands/shape.h"
#include "sampling/attention/cuda/tuning.h"
#include "sampling/attention/problem.h"
#include "sampling/cuda/levels.cuh"

namespace warpgather::ms_deform_attn {

// Its problem's value can be read in place, if it is read at all.
struct Launch {
  const Problem& problem;
  LevelSource levels;
  QueryOrder order;
  cudaStream_t stream;
};

// Makes a dense copy of the value.
void launch_pack(const Problem& problem, void* target, cudaStream_t stream);

// `sorted` has room for the queries of one image, or of all if the key is their samples.
QueryOrder launch_sort_queries(const Launch& launch, const QuerySort& sort, int32_t* sorted);

void launch_forward(const Launch& launch, const GatherShape& shape, void* output);

// What the sample-gradient kernel writes. Any may be null.
struct SampleResults {
  Gradients gradients;  // For the references, each sample's terms: see sum_reference_terms.
  void* softmax_stats;  // A Softmax for each query head, for the scatter.
  void* spilled_weight_gradients;  // Scratch for each sample: see spills_weight_gradients.
};

// Also fills `to_clear` with zeros, for an atomic scatter that follows. With `uses_pdl`, it may
// run beside the kernel before it.
void launch_sample_gradients(const Launch& launch, const GatherShape& shape,
                             const void* grad_output, const SampleResults& results, Result to_clear,
                             bool uses_pdl);

void launch_reference_gradient(const Launch& launch, const void* terms, void* gradient);

struct ScatterInputs {
  const void* grad_output;
  const void* softmax_stats;
};

// Adds the value's gradient to `sums`, which has its shape and the type that is computed in.
void launch_atomic_scatter(const Launch& launch, const ScatterInputs& inputs, void* sums,
                           bool follows_sample_gradients);

// Does the same, and writes any gradient of the weights too.
void launch_small_map(const Launch& launch, const void* grad_output, void* sums,
                      void* grad_weights);

// Does the same, and writes what the sample-gradient kernel would: see SampleResults.
void launch_patches(const Launch& launch, const PatchShape& shape, const void* grad_output,
                    const Gradients& gradients, void* sums);

// Writes all of the value's gradient, in its own dtype. `bins` is room for what the shape needs.
void launch_band_scatter(const Launch& launch, const BandShape& shape, const Bins& bins,
                         const ScatterInputs& inputs, void* grad_value, bool uses_pdl);

void launch_bins(const Launch& launch, const Bins& bins, const ScatterInputs& inputs);

// Likewise. `beside_the_sort` is called once, to queue
// work that needs nothing from the sort.
void launch_sorted_scatter(const Launch& launch, const sorted_scatter::Plan& plan,
                           const sorted_scatter::Buffers& buffers, const ScatterInputs& inputs,
                           void* grad_value, const std::function<void()>& beside_the_sort);

}  // namespace warpgather::ms_deform_attn
