// The operator's schemas, and its glue for either backend.
#pragma once

#include <string>
#include <tuple>

#include "passes.h"
#include "registration.h"
#include "warpgather/deformable_aggregation.h"

namespace warpgather::binding::deformable_aggregation {

namespace core = warpgather::deformable_aggregation;

inline constexpr const char* kOp = "deformable_aggregation";

// Keeps alive any dense copies.
class Arguments {
 public:
  Arguments(const Tensor& features, const Tensor& locations, const Tensor& weights,
            const std::optional<Tensor>& spatial_shapes, const std::optional<Tensor>& start_index,
            const std::optional<IntList>& shape_list, const std::optional<IntList>& start_list)
      : features_(dense(kOp, features)),
        locations_(dense(kOp, locations)),
        weights_(core::can_read_weights(view_of(kOp, "weights", weights)) ? weights
                                                                          : dense(kOp, weights)),
        shape_tensor_(dense(kOp, spatial_shapes)),
        start_tensor_(dense(kOp, start_index)),
        shapes_(kOp, "spatial_shapes", shape_tensor_, shape_list, {cameras(), kRest, 2}),
        starts_(kOp, "start_index", start_tensor_, start_list, {cameras(), kRest}) {}

  [[nodiscard]] core::Inputs inputs() const {
    return {.features = view_of(kOp, "features", features_),
            .spatial_shapes = shapes_.required_view(),
            .start_index = starts_.view(),
            .locations = view_of(kOp, "locations", locations_),
            .weights = view_of(kOp, "weights", weights_)};
  }

 private:
  // Flat lists take their number of cameras from the locations, whose rank the core checks.
  [[nodiscard]] int64_t cameras() const { return locations_.dim() == 5 ? locations_.size(3) : 1; }

  Tensor features_;
  Tensor locations_;
  Tensor weights_;
  std::optional<Tensor> shape_tensor_;
  std::optional<Tensor> start_tensor_;
  IndexArgument shapes_;
  IndexArgument starts_;
};

template <class Backend>
Tensor forward(const Tensor& features, const Tensor& locations, const Tensor& weights,
               const std::optional<Tensor>& spatial_shapes,
               const std::optional<Tensor>& start_index, const std::optional<IntList>& shape_list,
               const std::optional<IntList>& start_list) {
  const Arguments arguments(features, locations, weights, spatial_shapes, start_index, shape_list,
                            start_list);
  const core::Inputs inputs = arguments.inputs();
  return run_forward<Backend>(kOp, inputs, inputs.features);
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& features,
                                            const Tensor& locations, const Tensor& weights,
                                            const std::optional<Tensor>& spatial_shapes,
                                            const std::optional<Tensor>& start_index,
                                            const std::optional<IntList>& shape_list,
                                            const std::optional<IntList>& start_list,
                                            bool wants_features, bool wants_locations,
                                            bool wants_weights, bool repeatable) {
  const Arguments arguments(features, locations, weights, spatial_shapes, start_index, shape_list,
                            start_list);
  const core::Inputs inputs = arguments.inputs();
  const auto allocate_gradients = [&](core::Gradients& gradients) {
    return std::tuple{allocate_like(kOp, inputs.features, wants_features, gradients.features),
                      allocate_like(kOp, inputs.locations, wants_locations, gradients.locations),
                      allocate_like(kOp, inputs.weights, wants_weights, gradients.weights)};
  };
  return run_backward<Backend, core::Gradients>(kOp, inputs, inputs.features.device, grad_output,
                                                repeatable, allocate_gradients);
}

template <class Library>
void define(Library& library) {
  const std::string inputs =
      "Tensor features, Tensor locations, Tensor weights, Tensor? spatial_shapes, "
      "Tensor? start_index, SymInt[]? shape_list, SymInt[]? start_list";
  define_forward(library, kOp, "(" + inputs + ") -> Tensor");
  library.def(("_deformable_aggregation_gradients(Tensor grad_output, " + inputs +
               ", bool wants_features, bool wants_locations, bool wants_weights, bool repeatable)"
               " -> (Tensor, Tensor, Tensor)")
                  .c_str());
}

template <class Backend, class Library>
void implement(Library& library) {
  implement_forward<&forward<Backend>>(library, kOp);
  library.impl("_deformable_aggregation_gradients", with_runtime_errors<&backward<Backend>>);
}

}  // namespace warpgather::binding::deformable_aggregation
