// The public functions. Compiled once for each device, with its context as WARPGATHER_CONTEXT.
#include "sampling/attention/engine.h"
#include "sampling/geometric_kernel_attn/problem.h"

namespace warpgather::geometric_kernel_attn {

namespace engine = ms_deform_attn::engine;
using Context = WARPGATHER_CONTEXT;

size_t forward_workspace_bytes(const Inputs& inputs, const Context& context) {
  return engine::forward_workspace_bytes(checked_problem(inputs), context);
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const Context& context) {
  engine::forward(checked_problem(inputs), output, workspace, context);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const Context& context) {
  return engine::backward_workspace_bytes(checked_problem(inputs), for_the_engine(gradients),
                                          context);
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const Context& context) {
  engine::backward(checked_problem(inputs), grad_output, for_the_engine(gradients), workspace,
                   context);
}

}  // namespace warpgather::geometric_kernel_attn
