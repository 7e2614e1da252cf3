// Runs an operator's passes on either backend. A `Backend` is made from the inputs' device, lives
// for one call, and has the core's `context` and a `workspace` for it.
#pragma once

#include "tensor.h"

namespace warpgather::binding {

// These find an operator's functions by the namespace of its `Inputs`. The output takes the table's
// dtype.
template <class Backend, class Inputs>
Tensor run_forward(const char* op, const Inputs& inputs, const TensorView& table) {
  const auto shape = output_shape(inputs);
  Backend backend(table.device);
  Tensor output = allocate(op, shape, table.dtype, table.device);
  forward(inputs, output.mutable_data_ptr(),
          backend.workspace(op, forward_workspace_bytes(inputs, backend.context)), backend.context);
  return output;
}

template <class Backend, class Inputs, class Gradients>
void run_backward(const char* op, const Inputs& inputs, Device device, const Tensor& grad_output,
                  const Gradients& gradients, bool repeatable) {
  Backend backend(device, repeatable);
  const Tensor dense_grad_output = dense(grad_output);
  backward(inputs, view_of(op, "grad_output", dense_grad_output), gradients,
           backend.workspace(op, backward_workspace_bytes(inputs, gradients, backend.context)),
           backend.context);
}

// Sets `data` if the gradient is wanted. One that is not comes back with no elements.
inline Tensor allocate_gradient(const char* op, const TensorView& input, bool wanted, void*& data) {
  constexpr std::array<int64_t, 1> kNothing{0};
  Tensor gradient = allocate(op, wanted ? input.sizes : kNothing, input.dtype, input.device);
  data = wanted ? gradient.mutable_data_ptr() : nullptr;
  return gradient;
}

}  // namespace warpgather::binding
