// The operator's schemas, and its glue for either backend. A `Backend` is made from the inputs'
// device, lives for one call, and has the core's `context`.
#pragma once

#include <stdexcept>
#include <string>
#include <tuple>

#include <torch/csrc/stable/library.h>

#include "tensor.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::binding::msda {

namespace core = warpgather::ms_deform_attn;

inline constexpr const char* kOp = "ms_deform_attn";

// Borrows the geometry, and keeps alive the copies of tensors that the kernels cannot read in
// place.
class Arguments {
 public:
  Arguments(const Tensor& value, const Tensor& locations, const Tensor& weights,
            const std::optional<Tensor>& spatial_shapes, const std::optional<Tensor>& level_starts,
            const std::optional<IntList>& shape_list, const std::optional<IntList>& start_list)
      : value_(core::can_read_in_place(view_of(kOp, "value", value)) ? value : dense(value)),
        locations_(dense(locations)),
        weights_(dense(weights)),
        shapes_(kOp, "spatial_shapes", spatial_shapes, shape_list, 2),
        starts_(kOp, "level_start_index", level_starts, start_list, 1) {}

  [[nodiscard]] core::Inputs inputs() const {
    const auto& shapes = shapes_.view();
    if (!shapes) {
      throw std::invalid_argument(std::string(kOp) +
                                  ": spatial_shapes must be a tensor or a list, but got None");
    }
    return {.value = view_of(kOp, "value", value_),
            .spatial_shapes = *shapes,
            .level_start_index = starts_.view(),
            .locations = view_of(kOp, "locations", locations_),
            .weights = view_of(kOp, "weights", weights_)};
  }

 private:
  Tensor value_;
  Tensor locations_;
  Tensor weights_;
  IndexArgument shapes_;
  IndexArgument starts_;
};

template <class Backend>
Tensor forward(const Tensor& value, const Tensor& locations, const Tensor& weights,
               const std::optional<Tensor>& spatial_shapes,
               const std::optional<Tensor>& level_starts, const std::optional<IntList>& shape_list,
               const std::optional<IntList>& start_list) {
  const Arguments arguments(value, locations, weights, spatial_shapes, level_starts, shape_list,
                            start_list);
  const core::Inputs inputs = arguments.inputs();
  const auto shape = core::output_shape(inputs);
  const Device device = inputs.value.device;
  const Backend backend(device);
  Tensor output = allocate(kOp, shape, inputs.value.dtype, device);
  const OwnedWorkspace workspace(kOp, core::forward_workspace_bytes(inputs, backend.context),
                                 device);
  core::forward(inputs, output.mutable_data_ptr(), workspace.get(), backend.context);
  return output;
}

// A gradient that is not wanted comes back with no elements.
template <class Backend>
std::tuple<Tensor, Tensor, Tensor> backward(
    const Tensor& grad_output, const Tensor& value, const Tensor& locations, const Tensor& weights,
    const std::optional<Tensor>& spatial_shapes, const std::optional<Tensor>& level_starts,
    const std::optional<IntList>& shape_list, const std::optional<IntList>& start_list,
    bool wants_value, bool wants_locations, bool wants_weights, bool repeatable) {
  const Arguments arguments(value, locations, weights, spatial_shapes, level_starts, shape_list,
                            start_list);
  const core::Inputs inputs = arguments.inputs();
  core::output_shape(inputs);  // Checks the inputs before anything is allocated for them.
  const Device device = inputs.value.device;
  const Backend backend(device, repeatable);
  const Tensor dense_grad_output = dense(grad_output);

  const auto gradient_of = [&](const TensorView& input, bool wanted, void*& data) {
    constexpr std::array<int64_t, 1> kNothing{0};
    Tensor gradient = allocate(kOp, wanted ? input.sizes : kNothing, input.dtype, device);
    data = wanted ? gradient.mutable_data_ptr() : nullptr;
    return gradient;
  };
  core::Gradients gradients;
  std::tuple results{gradient_of(inputs.value, wants_value, gradients.value),
                     gradient_of(inputs.locations, wants_locations, gradients.locations),
                     gradient_of(inputs.weights, wants_weights, gradients.weights)};
  const OwnedWorkspace workspace(
      kOp, core::backward_workspace_bytes(inputs, gradients, backend.context), device);
  core::backward(inputs, view_of(kOp, "grad_output", dense_grad_output), gradients, workspace.get(),
                 backend.context);
  return results;
}

// `ms_deform_attn` is what traced and exported programs store, and Python gives it a derivative.
// `_ms_deform_attn_forward` is the same kernel without that Python layer, for eager calls.
template <class Library>
void define(Library& library) {
  // The lists hold the geometry when it comes as numbers, the shapes flattened.
  const std::string inputs =
      "Tensor value, Tensor locations, Tensor weights, Tensor? spatial_shapes, "
      "Tensor? level_start_index, SymInt[]? shape_list, SymInt[]? start_list";
  library.def(("ms_deform_attn(" + inputs + ") -> Tensor").c_str());
  library.def(("_ms_deform_attn_forward(" + inputs + ") -> Tensor").c_str());
  library.def(("_ms_deform_attn_backward(Tensor grad_output, " + inputs +
               ", bool wants_value, bool wants_locations, bool wants_weights,"
               " bool repeatable=False) -> (Tensor, Tensor, Tensor)")
                  .c_str());
}

template <class Backend, class Library>
void implement(Library& library) {
  library.impl("ms_deform_attn", with_runtime_errors<TORCH_BOX(&forward<Backend>)>);
  library.impl("_ms_deform_attn_forward", with_runtime_errors<TORCH_BOX(&forward<Backend>)>);
  library.impl("_ms_deform_attn_backward", with_runtime_errors<TORCH_BOX(&backward<Backend>)>);
}

}  // namespace warpgather::binding::msda
