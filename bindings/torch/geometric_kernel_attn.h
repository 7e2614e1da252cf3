// The operator's schemas, and its glue for either backend.
#pragma once

#include <string>
#include <tuple>

#include "attention.h"
#include "registration.h"
#include "warpgather/geometric_kernel_attn.h"

namespace warpgather::binding::geometric_kernel_attn {

namespace core = warpgather::geometric_kernel_attn;

inline constexpr const char* kOp = "geometric_kernel_attn";

template <class Backend>
Tensor forward(const Tensor& value, const Tensor& locations, const Tensor& weights,
               const std::optional<Tensor>& spatial_shapes,
               const std::optional<Tensor>& level_starts, const std::optional<IntList>& shape_list,
               const std::optional<IntList>& start_list) {
  const AttentionArguments arguments(kOp, value, locations, weights, spatial_shapes, level_starts,
                                     shape_list, start_list);
  const auto inputs = arguments.inputs<core::Inputs>();
  return run_forward<Backend>(kOp, inputs, inputs.value);
}

template <class Backend>
std::tuple<Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& value,
                                    const Tensor& locations, const Tensor& weights,
                                    const std::optional<Tensor>& spatial_shapes,
                                    const std::optional<Tensor>& level_starts,
                                    const std::optional<IntList>& shape_list,
                                    const std::optional<IntList>& start_list, bool wants_value,
                                    bool wants_weights, bool repeatable) {
  const AttentionArguments arguments(kOp, value, locations, weights, spatial_shapes, level_starts,
                                     shape_list, start_list);
  const auto inputs = arguments.inputs<core::Inputs>();
  const auto allocate_gradients = [&](core::Gradients& gradients) {
    return std::tuple{allocate_like(kOp, inputs.value, wants_value, gradients.value),
                      allocate_like(kOp, inputs.weights, wants_weights, gradients.weights)};
  };
  return run_backward<Backend, core::Gradients>(kOp, inputs, inputs.value.device, grad_output,
                                                repeatable, allocate_gradients);
}

template <class Library>
void define(Library& library) {
  const std::string inputs = kAttentionArguments;
  define_forward(library, kOp, "(" + inputs + ") -> Tensor");
  library.def(("_geometric_kernel_attn_gradients(Tensor grad_output, " + inputs +
               ", bool wants_value, bool wants_weights, bool repeatable) -> (Tensor, Tensor)")
                  .c_str());
}

template <class Backend, class Library>
void implement(Library& library) {
  implement_forward<&forward<Backend>>(library, kOp);
  library.impl("_geometric_kernel_attn_gradients", with_runtime_errors<&backward<Backend>>);
}

}  // namespace warpgather::binding::geometric_kernel_attn
