// The public functions. Compiled once for each kind of context.
#include "core/allocator.h"
#include "sampling/aggregation/engine.h"

namespace warpgather::deformable_aggregation {

using Context = WARPGATHER_CONTEXT;

size_t forward_workspace_bytes(const Inputs& inputs, const Context& context) {
  return backward_workspace_bytes(inputs, {}, context);
}

void forward(const Inputs& inputs, const Allocator<void*>& allocator, const Context& context) {
  const Problem problem = checked_problem(inputs);
  kCheck.runs_on(problem.device, context);
  const Result output = checked_output(problem, allocator.results(problem.output_shape()));
  if (problem.is_empty()) return clear(problem, output, context);
  aggregate(problem, output.data, allocator.workspace, context);
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const Context& context) {
  forward(inputs, allocator_of(output, workspace), context);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const Context& context) {
  const Problem problem = checked_problem(inputs);
  kCheck.runs_on(problem.device, context);
  return problem.is_empty() ? 0 : workspace_bytes(problem, gradients, context);
}

void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const Context& context) {
  const Problem problem = checked_problem(inputs);
  check_grad_output(problem, grad_output);
  kCheck.runs_on(problem.device, context);
  Gradients gradients = allocator.results(inputs.features.sizes);
  if (problem.is_empty()) {
    if (gradients.adds_to_features) gradients.features = nullptr;
    for (const Result& result : gradient_results(problem, gradients))
      clear(problem, result, context);
    return;
  }
  find_gradients(problem, grad_output.data, gradients, allocator.workspace, context);
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const Context& context) {
  backward(inputs, grad_output, allocator_of(gradients, workspace), context);
}

}  // namespace warpgather::deformable_aggregation
