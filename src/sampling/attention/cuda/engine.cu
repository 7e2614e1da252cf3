// The engine on CUDA: lays out the workspace and queues the kernels.
#include <algorithm>

#include "core/arena.h"
#include "core/dtype.h"
#include "cuda/cast.h"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/scatter/choice.h"
#include "sampling/attention/engine.h"

namespace warpgather::ms_deform_attn::engine {
namespace {

struct Plan {
  bool packs_value = false;
  Gradients gradients;  // None for the forward pass.
  std::optional<Scatter> scatter;

  // Null if the scatter is another.
  template <class Kernel>
  const Kernel* scatter_as() const {
    return scatter ? std::get_if<Kernel>(&scatter->kernel) : nullptr;
  }
};

struct Scratch {
  Level* levels;
  std::optional<std::byte*> packed_value;
  int32_t* sorted_queries;
  SampleResults sample_results;
  Result atomic_sums;  // The gradient itself, unless it has only 16 bits.
  Bins bins;
  sorted_scatter::Buffers sorted_buffers;
  size_t bytes;
};

// The problem, with its value in a dense copy.
Problem with_packed_value(Problem problem, const std::byte* copy) {
  const int64_t element = size_of(problem.value_dtype);
  const int64_t pixel = element * problem.heads * problem.channels;
  problem.value = {.data = copy,
                   .batch_stride = pixel * problem.pixels,
                   .pixel_stride = pixel,
                   .head_stride = element * problem.channels,
                   .channel_stride = element};
  problem.reads_in_place = true;
  return problem;
}

Plan forward_plan(const Problem& problem, const CudaContext& context) {
  problem.check.runs_on(problem.device, context);
  return {.packs_value = !problem.reads_in_place};
}

Plan backward_plan(const Problem& problem, const CudaContext& context, const Gradients& gradients,
                   const void* grad_output) {
  problem.check.runs_on(problem.device, context);
  check_gradients(problem, gradients);
  Plan plan{.packs_value = !problem.reads_in_place && wants_sample_gradients(gradients),
            .gradients = gradients};
  if (gradients.value != nullptr && !problem.is_empty() && problem.value_elements() > 0) {
    plan.scatter = choose_scatter(plan.packs_value ? with_packed_value(problem, nullptr) : problem,
                                  context, grad_output, gradients.value);
  }
  return plan;
}

int64_t softmax_stats_bytes(const Problem& problem) {
  return problem.query_heads() * 2 * size_of(real_dtype_for(problem.value_dtype));
}

Scratch lay_out(const Problem& problem, const Plan& plan, Workspace workspace = {}) {
  if (problem.is_empty()) return {};
  Arena arena(workspace.data());
  const auto take = [&](int64_t bytes) {
    return bytes == 0 ? nullptr : arena.take<std::byte>(bytes);
  };
  const int64_t elements = problem.value_elements();
  const int64_t real_bytes = size_of(real_dtype_for(problem.value_dtype));
  Scratch scratch{.levels = take_level_workspace(arena, problem.geometry)};
  if (plan.packs_value) scratch.packed_value = take(elements * size_of(problem.value_dtype));
  SampleResults& results = scratch.sample_results;
  results.gradients = plan.gradients;
  results.gradients.reference_points = take(reference_term_bytes(problem, plan.gradients));
  if (plan.gradients.weights != nullptr && spills_weight_gradients(problem)) {
    results.spilled_weight_gradients = take(problem.query_heads() * problem.samples * real_bytes);
  }
  if (plan.scatter) {
    if (problem.softmax && plan.scatter_as<PatchShape>() == nullptr) {
      results.softmax_stats = take(softmax_stats_bytes(problem));
    }
    if (const QuerySort::Key key = plan.scatter->sort.key; key != QuerySort::none) {
      const int64_t images = key == QuerySort::samples ? problem.batch : 1;
      scratch.sorted_queries = arena.take<int32_t>(images * problem.queries);
    }
    if (const auto* sorted = plan.scatter_as<sorted_scatter::Plan>()) {
      scratch.sorted_buffers = take_buffers(arena, *sorted);
    } else if (const auto* bands = plan.scatter_as<BandShape>()) {
      scratch.bins = take_bins(arena, problem, *bands);
    } else {
      const int64_t bytes = elements * real_bytes;
      scratch.atomic_sums = {
          .data = size_of(problem.value_dtype) == 2 ? take(bytes) : plan.gradients.value,
          .bytes = bytes};
    }
  }
  scratch.bytes = arena.bytes_needed();
  return scratch;
}

Scratch allocate_scratch(const Problem& problem, const Plan& plan,
                         const WorkspaceAllocator& allocate) {
  const Scratch counted = lay_out(problem, plan);
  const Workspace workspace = problem.check.workspace(allocate, counted.bytes);
  check_current_device(problem.check, problem.device);
  return workspace.empty() ? counted : lay_out(problem, plan, workspace);
}

Problem with_readable_value(const Problem& problem, const Scratch& scratch, cudaStream_t stream) {
  if (!scratch.packed_value) return problem;
  launch_pack(problem, *scratch.packed_value, stream);
  return with_packed_value(problem, *scratch.packed_value);
}

Launch prepare(const Problem& problem, const Scratch& scratch, Pass pass,
               const PassResults& results, cudaStream_t stream) {
  return {.problem = problem,
          .levels = make_level_source(problem.geometry, pass, results, scratch.levels, stream),
          .stream = stream};
}

void gather_and_scatter(const Launch& launch, const Plan& plan, const Scratch& scratch,
                        const void* grad_output) {
  const Problem& problem = launch.problem;
  const Gradients& gradients = plan.gradients;
  const SampleResults& results = scratch.sample_results;
  const Result& sums = scratch.atomic_sums;
  // Returns whether there was a kernel to launch.
  const auto sample_gradients = [&](const SampleResults& wanted, bool uses_pdl) {
    if (!wants_sample_gradients(wanted.gradients) && wanted.softmax_stats == nullptr) {
      clear_async(sums.data, sums.bytes, launch.stream);
      return false;
    }
    launch_sample_gradients(launch, gather_shape(problem, grad_output, true), grad_output, wanted,
                            sums, uses_pdl);
    return true;
  };
  const ScatterInputs inputs{grad_output, results.softmax_stats};
  const bool is_ordered = launch.order.queries != nullptr;  // By the kernel before.
  if (!plan.scatter) {
    sample_gradients(results, false);
  } else if (plan.scatter_as<SmallMapScatter>() != nullptr) {
    clear_async(sums.data, sums.bytes, launch.stream);
    launch_small_map(launch, grad_output, sums.data, gradients.weights);
  } else if (const auto* patches = plan.scatter_as<PatchShape>()) {
    launch_clear(sums.data, sums.bytes, launch.stream, is_ordered);
    launch_patches(launch, *patches, grad_output, results.gradients, sums.data);
  } else if (const auto* bands = plan.scatter_as<BandShape>()) {
    // Bands take unequal times, and the sample-gradient kernel fills the gaps. So a softmax has to
    // go ahead.
    const bool has_softmax = sample_gradients({.softmax_stats = results.softmax_stats}, false);
    if (bands->chunks > 0) launch_bins(launch, scratch.bins, inputs);
    launch_band_scatter(launch, *bands, scratch.bins, inputs, gradients.value,
                        has_softmax || bands->chunks > 0);
    sample_gradients({.gradients = results.gradients,
                      .spilled_weight_gradients = results.spilled_weight_gradients},
                     true);
  } else if (const auto* sorted = plan.scatter_as<sorted_scatter::Plan>()) {
    // A sort often leaves multiprocessors idle. It goes first, unless it needs the softmax.
    if (problem.softmax) sample_gradients(results, false);
    launch_sorted_scatter(launch, *sorted, scratch.sorted_buffers, inputs, gradients.value, [&] {
      if (!problem.softmax) sample_gradients(results, true);
    });
  } else {
    const bool has_sample_gradients = sample_gradients(results, is_ordered);
    launch_atomic_scatter(launch, inputs, sums.data, has_sample_gradients);
  }
  if (gradients.reference_points != nullptr) {
    launch_reference_gradient(launch, results.gradients.reference_points,
                              gradients.reference_points);
  }
}

}  // namespace

size_t forward_workspace_bytes(const Problem& problem, const CudaContext& context) {
  return lay_out(problem, forward_plan(problem, context)).bytes;
}

void forward(const Problem& problem, void* output, const WorkspaceAllocator& allocate,
             const CudaContext& context) {
  const Result result = checked_output(problem, output);
  const Scratch scratch = allocate_scratch(problem, forward_plan(problem, context), allocate);
  if (problem.is_empty()) return clear_async(result.data, result.bytes, context.stream);
  const Problem readable = with_readable_value(problem, scratch, context.stream);
  launch_forward(prepare(readable, scratch, Pass::forward, {}, context.stream),
                 gather_shape(readable, output, false), output);
}

size_t backward_workspace_bytes(const Problem& problem, const Gradients& gradients,
                                const CudaContext& context) {
  // The output's gradient, which is not known yet, may have any alignment.
  size_t bytes = 0;
  for (uintptr_t address = 2; address <= kVecBytes; address *= 2) {
    const Plan plan = backward_plan(problem, context, gradients, reinterpret_cast<void*>(address));
    bytes = std::max(bytes, lay_out(problem, plan).bytes);
  }
  return bytes;
}

void backward(const Problem& problem, const void* grad_output, const Gradients& gradients,
              const WorkspaceAllocator& allocate, const CudaContext& context) {
  const Plan plan = backward_plan(problem, context, gradients, grad_output);
  const Scratch scratch = allocate_scratch(problem, plan, allocate);
  if (problem.is_empty()) {
    for (const Result& result : gradient_results(problem, gradients))
      clear_async(result.data, result.bytes, context.stream);
    return;
  }

  Problem readable = with_readable_value(problem, scratch, context.stream);
  readable.has_aligned_pairs &= is_aligned(gradients.locations, problem.location_bytes);
  const Result& sums = scratch.atomic_sums;
  const auto [of_value, of_locations, of_weights, _] = gradient_results(problem, gradients);
  const Result reference_terms{scratch.sample_results.gradients.reference_points,
                               reference_term_bytes(problem, gradients)};
  // The sorts read these even if the levels are bad.
  void* stats = scratch.sample_results.softmax_stats;
  const Result softmax_stats{stats, stats == nullptr ? 0 : softmax_stats_bytes(problem)};
  const PassResults results{sums.bytes > 0 ? sums : of_value, of_locations, of_weights,
                            reference_terms, softmax_stats};
  Launch launch = prepare(readable, scratch, Pass::backward, results, context.stream);
  if (plan.scatter) {
    launch.order = launch_sort_queries(launch, plan.scatter->sort, scratch.sorted_queries);
  }
  gather_and_scatter(launch, plan, scratch, grad_output);
  if (sums.bytes > 0 && sums.data != gradients.value) {
    launch_cast(static_cast<const float*>(sums.data), gradients.value, problem.value_dtype,
                problem.value_elements(), context.stream);
  }
}

}  // namespace warpgather::ms_deform_attn::engine
