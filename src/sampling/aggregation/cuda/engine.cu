// The engine on CUDA: it lays out the workspace and queues the kernels.
#include <optional>

#include "sampling/aggregation/cuda/kernels.cuh"
#include "sampling/aggregation/cuda/tuning.h"
#include "sampling/aggregation/engine.h"

namespace warpgather::deformable_aggregation {
namespace {

using Plan = std::optional<sorted_scatter::Plan>;  // If the features' gradient is wanted.

struct Scratch {
  Level* levels;
  sorted_scatter::Buffers buffers;
  size_t bytes;
};

Plan plan_of(const Problem& problem, const Gradients& gradients, const CudaContext& context) {
  if (gradients.features == nullptr || problem.pixels == 0) return std::nullopt;
  return scatter_plan(problem, overrides_of(context).scatter);
}

Scratch lay_out(const Problem& problem, const Plan& plan, Workspace workspace = {}) {
  Arena arena(workspace.data());
  Scratch scratch{.levels = take_level_workspace(arena, problem.geometry)};
  if (plan) scratch.buffers = take_buffers(arena, *plan);
  scratch.bytes = arena.bytes_needed();
  return scratch;
}

Scratch allocate_scratch(const Problem& problem, const Plan& plan,
                         const WorkspaceAllocator& allocate) {
  return lay_out(problem, plan, kCheck.workspace(allocate, lay_out(problem, plan).bytes));
}

Launch prepare(const Problem& problem, const Scratch& scratch, Pass pass,
               const PassResults& results, cudaStream_t stream) {
  check_current_device(kCheck, problem.device);
  return {problem, make_level_source(problem.geometry, pass, results, scratch.levels, stream),
          stream};
}

}  // namespace

size_t workspace_bytes(const Problem& problem, const Gradients& gradients,
                       const CudaContext& context) {
  return lay_out(problem, plan_of(problem, gradients, context)).bytes;
}

void clear(const Problem& problem, const Result& result, const CudaContext& context) {
  check_current_device(kCheck, problem.device);
  clear_async(result.data, result.bytes, context.stream);
}

void aggregate(const Problem& problem, void* output, const WorkspaceAllocator& allocate,
               const CudaContext& context) {
  const Scratch scratch = allocate_scratch(problem, std::nullopt, allocate);
  launch_forward(prepare(problem, scratch, Pass::forward, {}, context.stream), output);
}

void find_gradients(const Problem& problem, const void* grad_output, const Gradients& gradients,
                    const WorkspaceAllocator& allocate, const CudaContext& context) {
  const Plan plan = plan_of(problem, gradients, context);
  const Scratch scratch = allocate_scratch(problem, plan, allocate);
  const auto [of_features, of_locations, of_weights] = gradient_results(problem, gradients);
  const Launch launch = prepare(problem, scratch, Pass::backward,
                                {of_features, of_locations, of_weights}, context.stream);
  const auto sample_gradients = [&] {
    if (!wants_sample_gradients(gradients)) return;
    launch_sample_gradients(launch, grad_output, gradients, plan.has_value());
  };
  if (!plan) return sample_gradients();
  launch_feature_gradient(launch, *plan, scratch.buffers, grad_output, gradients, sample_gradients);
}

}  // namespace warpgather::deformable_aggregation
