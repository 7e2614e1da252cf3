// The border between the engine on CUDA and its kernels.
#pragma once

#include <functional>

#include "common/cuda/levels.cuh"
#include "common/cuda/query_order.cuh"
#include "ms_deform_attn/cuda_tuning.h"
#include "ms_deform_attn/problem.h"

namespace warpgather::ms_deform_attn {

// Its problem's value can be read in place, if it is read at all.
struct Launch {
  const Problem& problem;
  LevelSource levels;
  const int32_t* sorted_queries;  // For the atomic scatter: see QueryOrder.
  cudaStream_t stream;
};

// Makes a dense copy of the value.
void launch_pack(const Problem& problem, void* target, cudaStream_t stream);

void launch_sort_queries(const Problem& problem, int32_t* sorted, cudaStream_t stream);

void launch_forward(const Launch& launch, const GatherShape& shape, void* output);

// What the backward pass's first kernel writes. Any may be null.
struct SampleResults {
  Gradients gradients;  // For the references, each sample's terms: see sum_reference_terms.
  void* softmax_rows;   // A Softmax for each row, for the scatter.
  void* spilled_weight_gradients;  // Scratch for each sample: see spills_weight_gradients.
};

// Also fills `to_clear` with zeros, for an atomic scatter that follows. If it `is_early`, it may
// run beside the kernel before it.
void launch_sample_gradients(const Launch& launch, const GatherShape& shape,
                             const void* grad_output, const SampleResults& results, Result to_clear,
                             bool is_early);

void launch_reference_gradient(const Launch& launch, const void* terms, void* gradient);

struct ScatterInputs {
  const void* grad_output;
  const void* softmax_rows;
};

// Adds the value's gradient to `sums`, which has its shape and the type that is computed in.
void launch_atomic_scatter(const Launch& launch, const ScatterInputs& inputs, void* sums,
                           bool follows_first_pass);

// Does the same, and writes any gradient of the weights too: see takes_small_map.
void launch_small_map(const Launch& launch, const void* grad_output, void* sums,
                      void* grad_weights);

// Writes all of the value's gradient, in its own dtype.
void launch_band_scatter(const Launch& launch, const BandShape& shape, const ScatterInputs& inputs,
                         void* grad_value, bool is_early);

// Likewise. `beside_the_sort` is called once, to queue
// work that needs nothing from the sort.
void launch_sorted_scatter(const Launch& launch, const sorted_scatter::Plan& plan,
                           const sorted_scatter::Buffers& buffers, const ScatterInputs& inputs,
                           void* grad_value, const std::function<void()>& beside_the_sort);

}  // namespace warpgather::ms_deform_attn
