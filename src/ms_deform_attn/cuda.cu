// CUDA entry points: lay out the workspace and queue the kernels.
#include "common/arena.h"
#include "common/cuda/narrow.h"
#include "common/dtype.h"
#include "ms_deform_attn/cuda_kernels.cuh"

namespace warpgather::ms_deform_attn {
namespace {

struct Scratch {
  Level* levels;
  // At most one of these two is used for the value's gradient.
  std::optional<sorted_scatter::Plan> sorted_plan;
  Result atomic_sums;  // The gradient itself, unless it has only 16 bits.
  sorted_scatter::Buffers sorted_buffers;
  size_t bytes;
};

Scratch lay_out(const Problem& problem, const CudaContext& context, void* grad_value,
                Workspace workspace = {}) {
  if (problem.is_empty()) return {};
  Arena arena(workspace.data());
  Scratch scratch{.levels = take_level_workspace(arena, problem.geometry)};
  if (const int64_t elements = problem.value_elements(); grad_value != nullptr && elements > 0) {
    scratch.sorted_plan = sorted_scatter_plan(problem, context.repeatable);
    if (scratch.sorted_plan) {
      scratch.sorted_buffers = take_buffers(arena, *scratch.sorted_plan);
    } else {
      scratch.atomic_sums = {
          .data = size_of(problem.value_dtype) == 2 ? arena.take<float>(elements) : grad_value,
          .bytes = elements * size_of(real_dtype_for(problem.value_dtype))};
    }
  }
  scratch.bytes = arena.bytes_needed();
  return scratch;
}

Launch prepare(const Problem& problem, const Scratch& scratch, cudaStream_t stream) {
  return {problem, make_level_source(problem.geometry, scratch.levels, stream), stream};
}

}  // namespace

size_t forward_workspace_bytes(const Inputs& inputs, const CudaContext& context) {
  return lay_out(checked_problem(inputs, context), context, nullptr).bytes;
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const CudaContext& context) {
  const Problem problem = checked_problem(inputs, context);
  const Result result = checked_output(problem, output);
  const Scratch scratch = lay_out(problem, context, nullptr, workspace);
  kCheck.workspace(workspace, scratch.bytes);
  check_current_device(kCheck, {"value", inputs.value});
  if (problem.is_empty()) return clear_async(result.data, result.bytes, context.stream);
  launch_forward(prepare(problem, scratch, context.stream), gather_shape(problem, output), output);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CudaContext& context) {
  return lay_out(checked_problem(inputs, context), context, gradients.value).bytes;
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context) {
  const Problem problem = checked_problem(inputs, context);
  check_grad_output(inputs, problem, grad_output);
  const Scratch scratch = lay_out(problem, context, gradients.value, workspace);
  kCheck.workspace(workspace, scratch.bytes);
  check_current_device(kCheck, {"value", inputs.value});
  if (problem.is_empty()) {
    for (const Result& result : gradient_results(problem, gradients))
      clear_async(result.data, result.bytes, context.stream);
    return;
  }

  const Launch launch = prepare(problem, scratch, context.stream);
  const Result& sums = scratch.atomic_sums;
  if (wants_sample_gradients(gradients)) {
    launch_sample_gradients(launch, gather_shape(problem, grad_output.data), grad_output.data,
                            gradients, sums);
  } else {
    clear_async(sums.data, sums.bytes, context.stream);
  }
  if (scratch.sorted_plan) {
    launch_sorted_scatter(launch, *scratch.sorted_plan, scratch.sorted_buffers, grad_output.data,
                          gradients.value);
  } else if (sums.bytes > 0) {
    launch_atomic_scatter(launch, scatter_shape(problem), grad_output.data, sums.data);
    if (sums.data == gradients.value) return;
    launch_narrow(static_cast<const float*>(sums.data), gradients.value, problem.value_dtype,
                  problem.value_elements(), context.stream);
  }
}

}  // namespace warpgather::ms_deform_attn
