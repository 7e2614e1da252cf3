// The arguments that the attention operators share.
#pragma once

#include "passes.h"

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
        locations_(dense(op, locations)),
        weights_(dense(op, weights)),
        shapes_(op, "spatial_shapes", spatial_shapes, shape_list, {kRest, 2}),
        starts_(op, "level_start_index", level_starts, start_list, {kRest}) {}

  template <class Inputs>
  [[nodiscard]] Inputs inputs() const {
    return {.value = value_,
            .spatial_shapes = shapes_.required_view(),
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

}  // namespace warpgather::binding
