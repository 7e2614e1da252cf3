// The public functions. Compiled once for each kind of context.
#include "core/allocator.h"
#include "core/dtype.h"
#include "max_pool2d/engine.h"

namespace warpgather::max_pool2d {
namespace {

using Context = WARPGATHER_CONTEXT;

size_t checked_bytes(const Checker& check, const Problem& problem, const Context& context) {
  check.runs_on(problem.device, context);
  return problem.images == 0 ? 0 : workspace_bytes(problem, context);
}

}  // namespace

size_t forward_workspace_bytes(const Inputs& inputs, const Context& context) {
  return checked_bytes(kForwardCheck, forward_problem(inputs), context);
}

void forward(const Inputs& inputs, const Allocator<Outputs>& allocator, const Context& context) {
  const Problem problem = forward_problem(inputs);
  const Workspace workspace =
      kForwardCheck.workspace(allocator.workspace, checked_bytes(kForwardCheck, problem, context));
  const Outputs outputs =
      allocator.results(with_sides(inputs.input, problem.y.outputs, problem.x.outputs));
  const Result output =
      kForwardCheck.output(outputs.output, problem.output_count() * size_of(problem.dtype));
  if (output.bytes == 0) return;
  if (outputs.indices != nullptr && outputs.positions == nullptr) {
    kForwardCheck.fail("positions must point to memory if indices does, but is null");
  }
  find_maxima(problem, {inputs.input.data, output.data, outputs.positions}, inputs.launch,
              workspace, context);
  if (outputs.indices != nullptr) {
    write_indices(problem, outputs.positions, outputs.indices, context);
  }
}

void forward(const Inputs& inputs, const Outputs& outputs, Workspace workspace,
             const Context& context) {
  forward(inputs, allocator_of(outputs, workspace), context);
}

size_t backward_workspace_bytes(const BackwardInputs& inputs, const Context& context) {
  return checked_bytes(kBackwardCheck, backward_problem(inputs), context);
}

void backward(const BackwardInputs& inputs, const Allocator<void*>& allocator,
              const Context& context) {
  const Problem problem = backward_problem(inputs);
  const Workspace workspace = kBackwardCheck.workspace(
      allocator.workspace, checked_bytes(kBackwardCheck, problem, context));
  void* grad_input =
      allocator.results(with_sides(inputs.grad_output, problem.y.inputs, problem.x.inputs));
  const Result gradient =
      kBackwardCheck.output(grad_input, problem.input_count() * size_of(problem.dtype));
  if (gradient.bytes == 0) return;
  sum_gradients(problem, {inputs.grad_output.data, inputs.positions, gradient.data}, workspace,
                context);
}

void backward(const BackwardInputs& inputs, void* grad_input, Workspace workspace,
              const Context& context) {
  backward(inputs, allocator_of(grad_input, workspace), context);
}

}  // namespace warpgather::max_pool2d
