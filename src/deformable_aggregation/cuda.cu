// The public functions on CUDA: they lay out the workspace and queue the kernels.
#include <optional>

#include "deformable_aggregation/cuda_kernels.cuh"
#include "deformable_aggregation/cuda_tuning.h"

namespace warpgather::deformable_aggregation {
namespace {

struct Scratch {
  Level* levels;
  std::optional<sorted_scatter::Plan> plan;  // If the features' gradient is wanted.
  sorted_scatter::Buffers buffers;
  size_t bytes;
};

Scratch lay_out(const Problem& problem, const CudaContext& context, const Gradients& gradients,
                Workspace workspace = {}) {
  kCheck.runs_on(problem.device, context);
  if (problem.is_empty()) return {};
  Arena arena(workspace.data());
  Scratch scratch{.levels = take_level_workspace(arena, problem.geometry)};
  if (gradients.features != nullptr && problem.pixels > 0) {
    scratch.plan = scatter_plan(problem);
    scratch.buffers = take_buffers(arena, *scratch.plan);
  }
  scratch.bytes = arena.bytes_needed();
  return scratch;
}

Scratch checked_scratch(const Problem& problem, const CudaContext& context,
                        const Gradients& gradients, Workspace workspace) {
  const Scratch scratch = lay_out(problem, context, gradients, workspace);
  kCheck.workspace(workspace, scratch.bytes);
  check_current_device(kCheck, problem.device);
  return scratch;
}

Launch prepare(const Problem& problem, const Scratch& scratch, cudaStream_t stream) {
  return {problem, make_level_source(problem.geometry, scratch.levels, stream), stream};
}

}  // namespace

size_t forward_workspace_bytes(const Inputs& inputs, const CudaContext& context) {
  return lay_out(checked_problem(inputs), context, {}).bytes;
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const CudaContext& context) {
  const Problem problem = checked_problem(inputs);
  const Result result = checked_output(problem, output);
  const Scratch scratch = checked_scratch(problem, context, {}, workspace);
  if (problem.is_empty()) return clear_async(result.data, result.bytes, context.stream);
  launch_forward(prepare(problem, scratch, context.stream), output);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CudaContext& context) {
  return lay_out(checked_problem(inputs), context, gradients).bytes;
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context) {
  const Problem problem = checked_problem(inputs);
  check_grad_output(problem, grad_output);
  const Scratch scratch = checked_scratch(problem, context, gradients, workspace);
  if (problem.is_empty()) {
    for (const Result& result : gradient_results(problem, gradients)) {
      clear_async(result.data, result.bytes, context.stream);
    }
    return;
  }
  const Launch launch = prepare(problem, scratch, context.stream);
  const auto first_pass = [&] {
    if (!wants_sample_gradients(gradients)) return;
    launch_sample_gradients(launch, grad_output.data, gradients, scratch.plan.has_value());
  };
  if (!scratch.plan) return first_pass();
  launch_feature_gradient(launch, *scratch.plan, scratch.buffers, grad_output.data,
                          gradients.features, first_pass);
}

}  // namespace warpgather::deformable_aggregation
