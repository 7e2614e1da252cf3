// The operator's schemas, and its glue for either backend.
#pragma once

#include <string>
#include <tuple>

#include "attention.h"
#include "registration.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::binding::ms_deform_attn {

namespace core = warpgather::ms_deform_attn;

inline constexpr const char* kOp = "ms_deform_attn";

class Variant {
 public:
  Variant(const std::optional<IntList>& points_per_level, bool discrete, bool softmax,
          const std::optional<Tensor>& reference_points)
      : points_per_level_(points_per_level),
        discrete_(discrete),
        softmax_(softmax),
        reference_points_(dense(kOp, reference_points)) {}

  [[nodiscard]] core::Inputs inputs(const AttentionArguments& arguments) const {
    auto inputs = arguments.inputs<core::Inputs>();
    if (points_per_level_) inputs.points_per_level = *points_per_level_;
    inputs.mode = discrete_ ? core::Mode::discrete : core::Mode::bilinear;
    inputs.softmax = softmax_;
    inputs.reference_points = view_of(kOp, "reference_points", reference_points_);
    return inputs;
  }

 private:
  const std::optional<IntList>& points_per_level_;
  bool discrete_;
  bool softmax_;
  std::optional<Tensor> reference_points_;
};

template <class Backend>
Tensor forward(const Tensor& value, const Tensor& locations, const Tensor& weights,
               const std::optional<Tensor>& spatial_shapes,
               const std::optional<Tensor>& level_starts, const std::optional<IntList>& shape_list,
               const std::optional<IntList>& start_list,
               const std::optional<IntList>& points_per_level, bool discrete, bool softmax,
               const std::optional<Tensor>& reference_points) {
  const AttentionArguments arguments(kOp, value, locations, weights, spatial_shapes, level_starts,
                                     shape_list, start_list);
  const Variant variant(points_per_level, discrete, softmax, reference_points);
  const core::Inputs inputs = variant.inputs(arguments);
  return run_forward<Backend>(kOp, inputs, inputs.value);
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad_output, const Tensor& value, const Tensor& locations, const Tensor& weights,
    const std::optional<Tensor>& spatial_shapes, const std::optional<Tensor>& level_starts,
    const std::optional<IntList>& shape_list, const std::optional<IntList>& start_list,
    const std::optional<IntList>& points_per_level, bool discrete, bool softmax,
    const std::optional<Tensor>& reference_points, bool wants_value, bool wants_locations,
    bool wants_weights, bool wants_reference_points, bool repeatable) {
  const AttentionArguments arguments(kOp, value, locations, weights, spatial_shapes, level_starts,
                                     shape_list, start_list);
  const Variant variant(points_per_level, discrete, softmax, reference_points);
  const core::Inputs inputs = variant.inputs(arguments);
  const auto allocate_gradients = [&](core::Gradients& gradients) {
    return std::tuple{allocate_like(kOp, inputs.value, wants_value, gradients.value),
                      allocate_like(kOp, inputs.locations, wants_locations, gradients.locations),
                      allocate_like(kOp, inputs.weights, wants_weights, gradients.weights),
                      allocate_like(kOp, inputs.reference_points.value_or(inputs.value),
                                    wants_reference_points, gradients.reference_points)};
  };
  return run_backward<Backend, core::Gradients>(kOp, inputs, inputs.value.device, grad_output,
                                                repeatable, allocate_gradients);
}

template <class Library>
void define(Library& library) {
  const std::string inputs = std::string(kAttentionArguments) +
                             ", int[]? points_per_level=None, bool discrete=False,"
                             " bool softmax=False, Tensor? reference_points=None";
  define_forward(library, kOp, "(" + inputs + ") -> Tensor");
  library.def(("_ms_deform_attn_gradients(Tensor grad_output, " + inputs +
               ", bool wants_value=True, bool wants_locations=True, bool wants_weights=True,"
               " bool wants_reference_points=False, bool repeatable=False)"
               " -> (Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
}

template <class Backend, class Library>
void implement(Library& library) {
  implement_forward<&forward<Backend>>(library, kOp);
  library.impl("_ms_deform_attn_gradients", with_runtime_errors<&backward<Backend>>);
}

}  // namespace warpgather::binding::ms_deform_attn
