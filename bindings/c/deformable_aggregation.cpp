#include "warpgather/deformable_aggregation.h"

#include "call.h"

namespace {

using namespace warpgather;
using namespace warpgather::deformable_aggregation;

constexpr const char* kName = "deformable_aggregation";

Inputs inputs_of(c::Call& call, const warpgather_deformable_aggregation_inputs* pointer) {
  const auto& given = call.required("inputs", pointer);
  return {.features = call.view("features", &given.features),
          .spatial_shapes = call.view("spatial_shapes", &given.spatial_shapes),
          .start_index = call.optional_view("start_index", &given.start_index),
          .locations = call.view("locations", &given.locations),
          .weights = call.view("weights", &given.weights)};
}

}  // namespace

warpgather_status warpgather_deformable_aggregation_forward(
    const warpgather_deformable_aggregation_inputs* inputs, void* output,
    const warpgather_context* context, size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Inputs views = inputs_of(call, inputs);
    call.forward_pass(views.features.device, views,
                      call.result("output", output, views.features.dtype));
  });
}

warpgather_status warpgather_deformable_aggregation_backward(
    const warpgather_deformable_aggregation_inputs* inputs, const warpgather_tensor* grad_output,
    void* grad_features, void* grad_locations, void* grad_weights,
    const warpgather_context* context, size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Inputs views = inputs_of(call, inputs);
    const Gradients gradients{
        .features = call.result("grad_features", grad_features, views.features.dtype),
        .locations = call.result("grad_locations", grad_locations, views.locations.dtype),
        .weights = call.result("grad_weights", grad_weights, views.weights.dtype)};
    call.backward_pass(views.features.device, views, grad_output, gradients);
  });
}
