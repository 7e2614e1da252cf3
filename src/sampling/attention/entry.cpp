// The public functions. Compiled once for each device, with its context as WARPGATHER_CONTEXT.
#include "sampling/attention/engine.h"

namespace warpgather::ms_deform_attn {

using Context = WARPGATHER_CONTEXT;

size_t forward_workspace_bytes(const Inputs& inputs, const Context& context) {
  return engine::forward_workspace_bytes(checked_problem(inputs), context);
}

void forward(const Inputs& inputs, void* output, Workspace workspace, const Context& context) {
  engine::forward(checked_problem(inputs), output, workspace, context);
}

size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                const Context& context) {
  return engine::backward_workspace_bytes(checked_problem(inputs), gradients, context);
}

void backward(const Inputs& inputs, const TensorView& grad_output, const Gradients& gradients,
              Workspace workspace, const Context& context) {
  engine::backward(checked_problem(inputs), grad_output, gradients, workspace, context);
}

}  // namespace warpgather::ms_deform_attn
