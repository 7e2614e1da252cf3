// Version 1 of the domain, as docs/reference/onnx.md defines it. Exported models depend on every
// name, position and meaning here. A new meaning needs a new node: ONNX Runtime would give an older
// library a model of a later version, and hide the attributes that it does not ask for.
#pragma once

#include "runtime.h"
#include "warpgather/deformable_aggregation.h"
#include "warpgather/geometric_kernel_attn.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::onnxruntime {

inline constexpr const char* kDomain = "warpgather";
inline constexpr int kDomainVersion = 1;
// Of every node: a table, its shapes, locations and weights.
inline constexpr size_t kRequiredInputs = 4;

template <class Inputs>
Inputs attention_inputs(Call& call) {
  return {.value = call.input(0, "value"),
          .spatial_shapes = call.input(1, "spatial_shapes"),
          .level_start_index = call.optional_input(4, "level_start_index"),
          .locations = call.input(2, "locations"),
          .weights = call.input(3, "weights")};
}

class MSDeformAttn {
 public:
  static constexpr const char* kName = "MSDeformAttn";
  static constexpr size_t kInputs = 6;

  // The first two are required: ONNX Runtime reports a wrong type as it reports an absence.
  explicit MSDeformAttn(const Attributes& attributes)
      : mode_(checked_mode(attributes.text("mode"))),
        softmax_(checked_softmax(attributes.integer("softmax"))),
        points_per_level_(attributes.integers("points_per_level")) {}

  ms_deform_attn::Inputs inputs(Call& call) const {
    auto inputs = attention_inputs<ms_deform_attn::Inputs>(call);
    if (!points_per_level_.empty()) inputs.points_per_level = points_per_level_;
    inputs.mode = mode_;
    inputs.softmax = softmax_;
    inputs.reference_points = call.optional_input(5, "reference_points");
    return inputs;
  }

 private:
  static ms_deform_attn::Mode checked_mode(const std::optional<std::string>& mode) {
    if (mode == "bilinear") return ms_deform_attn::Mode::bilinear;
    if (mode == "discrete") return ms_deform_attn::Mode::discrete;
    throw std::invalid_argument("MSDeformAttn: mode must be 'bilinear' or 'discrete', but got " +
                                (mode ? "'" + *mode + "'" : "no string"));
  }

  static bool checked_softmax(std::optional<int64_t> softmax) {
    if (softmax == 0 || softmax == 1) return softmax == 1;
    throw std::invalid_argument("MSDeformAttn: softmax must be 0 or 1, but got " +
                                (softmax ? std::to_string(*softmax) : "no integer"));
  }

  ms_deform_attn::Mode mode_;
  bool softmax_;
  std::vector<int64_t> points_per_level_;
};

struct GeometricKernelAttn {
  static constexpr const char* kName = "GeometricKernelAttn";
  static constexpr size_t kInputs = 5;

  explicit GeometricKernelAttn(const Attributes& /*attributes*/) {}

  static geometric_kernel_attn::Inputs inputs(Call& call) {
    return attention_inputs<geometric_kernel_attn::Inputs>(call);
  }
};

struct DeformableAggregation {
  static constexpr const char* kName = "DeformableAggregation";
  static constexpr size_t kInputs = 5;

  explicit DeformableAggregation(const Attributes& /*attributes*/) {}

  static deformable_aggregation::Inputs inputs(Call& call) {
    return {.features = call.input(0, "features"),
            .spatial_shapes = call.input(1, "spatial_shapes"),
            .start_index = call.optional_input(4, "start_index"),
            .locations = call.input(2, "locations"),
            .weights = call.input(3, "weights")};
  }
};

}  // namespace warpgather::onnxruntime
