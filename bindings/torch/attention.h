// The glue that the attention operators share, for either backend. A `Backend` is made from the
// inputs' device, lives for one call, and has the core's `context` and a `workspace` for it.
#pragma once

#include <stdexcept>
#include <string>

#include "tensor.h"

namespace warpgather::binding {

// The start of their schemas. The lists hold the geometry when it comes as numbers, the shapes
// flattened.
inline constexpr const char* kAttentionArguments =
    "Tensor value, Tensor locations, Tensor weights, Tensor? spatial_shapes, "
    "Tensor? level_start_index, SymInt[]? shape_list, SymInt[]? start_list";

// Borrows the value and the geometry, and keeps alive any dense copies of the samples.
class AttentionArguments {
 public:
  AttentionArguments(const char* op, const Tensor& value, const Tensor& locations,
                     const Tensor& weights, const std::optional<Tensor>& spatial_shapes,
                     const std::optional<Tensor>& level_starts,
                     const std::optional<IntList>& shape_list,
                     const std::optional<IntList>& start_list)
      : op_(op),
        value_(view_of(op, "value", value)),
        locations_(dense(locations)),
        weights_(dense(weights)),
        shapes_(op, "spatial_shapes", spatial_shapes, shape_list, 2),
        starts_(op, "level_start_index", level_starts, start_list, 1) {}

  template <class Inputs>
  [[nodiscard]] Inputs inputs() const {
    const auto& shapes = shapes_.view();
    if (!shapes) {
      throw std::invalid_argument(std::string(op_) +
                                  ": spatial_shapes must be a tensor or a list, but got None");
    }
    return {.value = value_,
            .spatial_shapes = *shapes,
            .level_start_index = starts_.view(),
            .locations = view_of(op_, "locations", locations_),
            .weights = view_of(op_, "weights", weights_)};
  }

 private:
  const char* op_;
  TensorView value_;
  Tensor locations_;
  Tensor weights_;
  IndexArgument shapes_;
  IndexArgument starts_;
};

// These find an operator's functions by the namespace of its `Inputs`.
template <class Backend, class Inputs>
Tensor run_forward(const char* op, const Inputs& inputs) {
  const auto shape = output_shape(inputs);
  Backend backend(inputs.value.device);
  Tensor output = allocate(op, shape, inputs.value.dtype, inputs.value.device);
  forward(inputs, output.mutable_data_ptr(),
          backend.workspace(op, forward_workspace_bytes(inputs, backend.context)), backend.context);
  return output;
}

template <class Backend, class Inputs, class Gradients>
void run_backward(const char* op, const Inputs& inputs, const Tensor& grad_output,
                  const Gradients& gradients, bool repeatable) {
  Backend backend(inputs.value.device, repeatable);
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
