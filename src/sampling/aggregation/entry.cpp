// The public functions. Compiled once for each kind of context.
#include "sampling/aggregation/engine.h"

namespace warpgather::deformable_aggregation {
namespace {

using Context = WARPGATHER_CONTEXT;

size_t checked_bytes(const Problem& problem, const Gradients& gradients, const Context& context) {
  kCheck.runs_on(problem.device, context);
  return problem.is_empty() ? 0 : workspace_bytes(problem, gradients, context);
}

}  // namespace

size_t forward_workspace_bytes(const Inputs& inputs, const Context& context) {
  return checked_bytes(checked_problem(inputs), {}, context);
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const Context& context) {
  const Problem problem = checked_problem(inputs);
  kCheck.workspace(workspace, checked_bytes(problem, {}, context));
  const Result result = checked_output(problem, output);
  if (problem.is_empty()) return clear(problem, result, context);
  aggregate(problem, output, workspace, context);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const Context& context) {
  return checked_bytes(checked_problem(inputs), gradients, context);
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const Context& context) {
  const Problem problem = checked_problem(inputs);
  check_grad_output(problem, grad_output);
  kCheck.workspace(workspace, checked_bytes(problem, gradients, context));
  if (problem.is_empty()) {
    for (const Result& result : gradient_results(problem, gradients))
      clear(problem, result, context);
    return;
  }
  find_gradients(problem, grad_output.data, gradients, workspace, context);
}

}  // namespace warpgather::deformable_aggregation
