// The operator's schemas, and its glue for either backend.
#pragma once

#include <string>
#include <tuple>

#include "passes.h"
#include "registration.h"
#include "warpgather/dcn.h"

namespace warpgather::binding::dcn {

namespace core = warpgather::dcn;

inline constexpr const char* kOp = "dcn";

// Keeps alive any dense copies.
class Arguments {
 public:
  Arguments(const Tensor& input, const Tensor& offsets, const Tensor& weights,
            const IntList& kernel_size, const IntList& stride, const IntList& padding,
            const IntList& dilation, double offset_scale, bool softmax, bool remove_center)
      : inputs{.input = readable("input", input, core::can_read_input),
               .offsets = readable("offsets", offsets, core::can_read_samples),
               .weights = readable("weights", weights, core::can_read_samples),
               .window = {pair_of(kOp, "kernel_size", kernel_size), pair_of(kOp, "stride", stride),
                          pair_of(kOp, "padding", padding), pair_of(kOp, "dilation", dilation),
                          offset_scale, remove_center},
               .softmax = softmax} {}

 private:
  TensorView readable(const char* name, const Tensor& tensor, bool (*can_read)(const TensorView&)) {
    const TensorView view = view_of(kOp, name, tensor);
    return can_read(view) ? view : view_of(kOp, name, copies_.emplace_back(dense(kOp, tensor)));
  }

  std::vector<Tensor> copies_;

 public:
  const core::Inputs inputs;
};

template <class Backend>
Tensor forward(const Tensor& input, const Tensor& offsets, const Tensor& weights,
               const IntList& kernel_size, const IntList& stride, const IntList& padding,
               const IntList& dilation, double offset_scale, bool softmax, bool remove_center) {
  const Arguments arguments(input, offsets, weights, kernel_size, stride, padding, dilation,
                            offset_scale, softmax, remove_center);
  return run_forward<Backend>(kOp, arguments.inputs, arguments.inputs.input);
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& input,
                                            const Tensor& offsets, const Tensor& weights,
                                            const IntList& kernel_size, const IntList& stride,
                                            const IntList& padding, const IntList& dilation,
                                            double offset_scale, bool softmax, bool remove_center,
                                            bool wants_input, bool wants_offsets,
                                            bool wants_weights, bool repeatable) {
  const Arguments arguments(input, offsets, weights, kernel_size, stride, padding, dilation,
                            offset_scale, softmax, remove_center);
  const core::Inputs& inputs = arguments.inputs;
  const auto allocate_gradients = [&](core::Gradients& gradients) {
    return std::tuple{allocate_like(kOp, inputs.input, wants_input, gradients.input),
                      allocate_like(kOp, inputs.offsets, wants_offsets, gradients.offsets),
                      allocate_like(kOp, inputs.weights, wants_weights, gradients.weights)};
  };
  return run_backward<Backend, core::Gradients>(kOp, inputs, inputs.input.device, grad_output,
                                                repeatable, allocate_gradients);
}

template <class Library>
void define(Library& library) {
  const std::string inputs =
      "Tensor input, Tensor offsets, Tensor weights, int[] kernel_size, int[] stride, "
      "int[] padding, int[] dilation, float offset_scale, bool softmax, bool remove_center";
  define_forward(library, kOp, "(" + inputs + ") -> Tensor");
  library.def(("_dcn_gradients(Tensor grad_output, " + inputs +
               ", bool wants_input, bool wants_offsets, bool wants_weights, bool repeatable)"
               " -> (Tensor, Tensor, Tensor)")
                  .c_str());
}

template <class Backend, class Library>
void implement(Library& library) {
  implement_forward<&forward<Backend>>(library, kOp);
  library.impl("_dcn_gradients", with_runtime_errors<&backward<Backend>>);
}

}  // namespace warpgather::binding::dcn
