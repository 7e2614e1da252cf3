// CUDA entry points: lay out the workspace and queue the kernels.
#include "common/arena.h"
#include "common/cuda/narrow.h"
#include "common/dtype.h"
#include "ms_deform_attn/cuda_kernels.cuh"

namespace warpgather::ms_deform_attn {
namespace {

struct Scratch {
  Level* levels;
  Result sums;  // Where the value's gradient is added up: itself, unless it has only 16 bits.
  size_t bytes;
};

Scratch lay_out(const Problem& problem, void* grad_value, Workspace workspace = {}) {
  if (problem.is_empty()) return {};
  Arena arena(workspace.data());
  Level* levels = take_level_workspace(arena, problem.geometry);
  const int64_t elements = grad_value != nullptr ? problem.value_elements() : 0;
  void* sums = size_of(problem.value_dtype) == 2 ? arena.take<float>(elements) : grad_value;
  return {.levels = levels,
          .sums = {sums, elements * size_of(real_dtype_for(problem.value_dtype))},
          .bytes = arena.bytes_needed()};
}

Launch prepare(const Problem& problem, const Scratch& scratch, cudaStream_t stream) {
  return {problem, make_level_source(problem.geometry, scratch.levels, stream), stream};
}

}  // namespace

size_t forward_workspace_bytes(const Inputs& inputs, const CudaContext& context) {
  return lay_out(checked_problem(inputs, context), nullptr).bytes;
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const CudaContext& context) {
  const Problem problem = checked_problem(inputs, context);
  const Result result = checked_output(problem, output);
  const Scratch scratch = lay_out(problem, nullptr, workspace);
  kCheck.workspace(workspace, scratch.bytes);
  check_current_device(kCheck, {"value", inputs.value});
  if (problem.is_empty()) return clear_async(result.data, result.bytes, context.stream);
  launch_forward(prepare(problem, scratch, context.stream), gather_shape(problem, output), output);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const CudaContext& context) {
  return lay_out(checked_problem(inputs, context), gradients.value).bytes;
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const CudaContext& context) {
  const Problem problem = checked_problem(inputs, context);
  check_grad_output(inputs, problem, grad_output);
  const Scratch scratch = lay_out(problem, gradients.value, workspace);
  kCheck.workspace(workspace, scratch.bytes);
  check_current_device(kCheck, {"value", inputs.value});
  if (problem.is_empty()) {
    for (const Result& result : gradient_results(problem, gradients))
      clear_async(result.data, result.bytes, context.stream);
    return;
  }

  const Launch launch = prepare(problem, scratch, context.stream);
  if (wants_sample_gradients(gradients)) {
    launch_sample_gradients(launch, gather_shape(problem, grad_output.data), grad_output.data,
                            gradients, scratch.sums);
  } else {
    clear_async(scratch.sums.data, scratch.sums.bytes, context.stream);
  }
  if (scratch.sums.bytes == 0) return;
  launch_scatter(launch, scatter_shape(problem), grad_output.data, scratch.sums.data);
  if (scratch.sums.data != gradients.value) {
    launch_narrow(static_cast<const float*>(scratch.sums.data), gradients.value,
                  problem.value_dtype, problem.value_elements(), context.stream);
  }
}

}  // namespace warpgather::ms_deform_attn
