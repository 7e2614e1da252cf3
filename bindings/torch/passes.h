// Runs an operator's passes on either backend. A `Backend` is made from the inputs' device, lives
// for one call, and has the core's `context` and a `workspace` for it.
#pragma once

#include "tensor.h"

namespace warpgather::binding {

// These find an operator's functions by the namespace of its `Inputs`.
template <class Backend, class Inputs, class Outputs>
void fill_outputs(const char* op, const Inputs& inputs, Device device, const Outputs& outputs) {
  Backend backend(device);
  forward(inputs, outputs, backend.workspace(op, forward_workspace_bytes(inputs, backend.context)),
          backend.context);
}

// For one output, which takes the table's dtype.
template <class Backend, class Inputs>
Tensor run_forward(const char* op, const Inputs& inputs, const TensorView& table) {
  Tensor output = allocate(op, output_shape(inputs), table.dtype, table.device);
  fill_outputs<Backend>(op, inputs, table.device, output.mutable_data_ptr());
  return output;
}

template <class Backend, class Inputs, class Gradients>
void run_backward(const char* op, const Inputs& inputs, Device device, const Tensor& grad_output,
                  const Gradients& gradients, bool repeatable) {
  Backend backend(device, repeatable);
  const Tensor dense_grad_output = dense(op, grad_output);
  backward(inputs, view_of(op, "grad_output", dense_grad_output), gradients,
           backend.workspace(op, backward_workspace_bytes(inputs, gradients, backend.context)),
           backend.context);
}

// Sets `data` if the result is wanted. One that is not comes back with no elements.
inline Tensor allocate_like(const char* op, const TensorView& input, bool wanted, void*& data) {
  constexpr std::array<int64_t, 1> kNothing{0};
  Tensor result = allocate(op, wanted ? input.sizes : kNothing, input.dtype, input.device);
  data = wanted ? result.mutable_data_ptr() : nullptr;
  return result;
}

}  // namespace warpgather::binding
