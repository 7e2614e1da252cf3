#include "warpgather/ms_deform_attn.h"

#include "call.h"

namespace {

using namespace warpgather;
using namespace warpgather::ms_deform_attn;

constexpr const char* kName = "ms_deform_attn";

Inputs inputs_of(c::Call& call, const warpgather_ms_deform_attn_inputs* pointer) {
  const auto& given = call.required("inputs", pointer);
  Inputs inputs{
      .value = call.view("value", &given.value),
      .spatial_shapes = call.view("spatial_shapes", &given.spatial_shapes),
      .level_start_index = call.optional_view("level_start_index", &given.level_start_index),
      .locations = call.view("locations", &given.locations),
      .weights = call.view("weights", &given.weights),
      .mode = given.discrete ? Mode::discrete : Mode::bilinear,
      .softmax = given.softmax};
  if (given.points_per_level != nullptr) {
    // The core reads the list only once it has found the count of levels to be valid.
    const int64_t levels = given.spatial_shapes.sizes[0];
    const bool is_valid = levels >= 0 && levels <= kMaxAxisSize;
    inputs.points_per_level.emplace(given.points_per_level, is_valid ? levels : 0);
  }
  return inputs;
}

}  // namespace

warpgather_status warpgather_ms_deform_attn_forward(const warpgather_ms_deform_attn_inputs* inputs,
                                                    void* output, const warpgather_context* context,
                                                    size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Inputs views = inputs_of(call, inputs);
    call.forward_pass(views.value.device, views, call.result("output", output, views.value.dtype));
  });
}

warpgather_status warpgather_ms_deform_attn_backward(
    const warpgather_ms_deform_attn_inputs* inputs, const warpgather_tensor* grad_output,
    void* grad_value, void* grad_locations, void* grad_weights, const warpgather_context* context,
    size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Inputs views = inputs_of(call, inputs);
    const Gradients gradients{
        .value = call.result("grad_value", grad_value, views.value.dtype),
        .locations = call.result("grad_locations", grad_locations, views.locations.dtype),
        .weights = call.result("grad_weights", grad_weights, views.weights.dtype)};
    call.backward_pass(views.value.device, views, grad_output, gradients);
  });
}
