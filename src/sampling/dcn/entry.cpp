// The public functions. Compiled once for each device, with its context as WARPGATHER_CONTEXT.
#include "core/allocator.h"
#include "sampling/attention/engine.h"
#include "sampling/dcn/problem.h"

namespace warpgather::dcn {

namespace engine = ms_deform_attn::engine;
using Context = WARPGATHER_CONTEXT;

size_t forward_workspace_bytes(const Inputs& inputs, const Context& context) {
  return engine::forward_workspace_bytes(checked_problem(inputs), context);
}

void forward(const Inputs& inputs, const Allocator<void*>& allocator, const Context& context) {
  const auto problem = checked_problem(inputs);
  engine::forward(problem, allocator.results(shape_of_output(inputs)), allocator.workspace,
                  context);
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const Context& context) {
  forward(inputs, allocator_of(output, workspace), context);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const Context& context) {
  return engine::backward_workspace_bytes(checked_problem(inputs), for_the_engine(gradients),
                                          context);
}

void backward(const Inputs& inputs, const TensorView& grad_output,
              const Allocator<Gradients>& allocator, const Context& context) {
  const auto problem = checked_problem(inputs);
  check_grad_output(inputs, grad_output);
  engine::backward(problem, grad_output.data, for_the_engine(allocator.results(inputs.input.sizes)),
                   allocator.workspace, context);
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const Context& context) {
  backward(inputs, grad_output, allocator_of(gradients, workspace), context);
}

}  // namespace warpgather::dcn
