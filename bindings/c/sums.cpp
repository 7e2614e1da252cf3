// The operators that sum rows of a table. They differ only in their fields.
#include "passes.h"
#include "warpgather/dcn.h"
#include "warpgather/deformable_aggregation.h"
#include "warpgather/geometric_kernel_attn.h"
#include "warpgather/lsh_attention.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::c {
namespace {

// What both attentions over maps share.
template <class Args, class Inputs>
struct MapAttention {
  static const TensorView& table(const Inputs& inputs) { return inputs.value; }

  static Inputs inputs(Call& call, const Args& args) {
    return {.value = call.view("value", args.value),
            .spatial_shapes = call.view("spatial_shapes", args.spatial_shapes),
            .level_start_index = call.optional_view("level_start_index", args.level_start_index),
            .locations = call.view("locations", args.locations),
            .weights = call.view("weights", args.weights)};
  }

  static void* outputs(const Call& call, const Args& args, const Inputs& inputs) {
    return call.result("output", args.output, inputs.value.dtype);
  }
};

struct MsDeformAttn : MapAttention<warpgather_ms_deform_attn_args, ms_deform_attn::Inputs> {
  static constexpr const char* kName = "ms_deform_attn";

  static ms_deform_attn::Inputs inputs(Call& call, const auto& args) {
    auto inputs = MapAttention::inputs(call, args);
    if (args.mode != WARPGATHER_BILINEAR && args.mode != WARPGATHER_DISCRETE) {
      call.check.fail("mode must be WARPGATHER_BILINEAR or WARPGATHER_DISCRETE, but got ",
                      args.mode);
    }
    if (args.mode == WARPGATHER_DISCRETE) inputs.mode = ms_deform_attn::Mode::discrete;
    inputs.softmax = args.softmax != 0;
    inputs.reference_points = call.optional_view("reference_points", args.reference_points);
    if (args.points_per_level != nullptr) {
      // The core reads the list only once it has found the count of levels to be valid.
      const int64_t levels = args.spatial_shapes.sizes[0];
      const bool is_valid = levels >= 0 && levels <= kMaxAxisSize;
      inputs.points_per_level.emplace(args.points_per_level, is_valid ? levels : 0);
    }
    return inputs;
  }

  static ms_deform_attn::Gradients gradients(const Call& call, const auto& args,
                                             const auto& inputs) {
    return {.value = call.result("grad_value", args.grad_value, inputs.value.dtype),
            .locations = call.result("grad_locations", args.grad_locations, inputs.locations.dtype),
            .weights = call.result("grad_weights", args.grad_weights, inputs.weights.dtype),
            .reference_points = call.result("grad_reference_points", args.grad_reference_points,
                                            inputs.reference_points.value_or(inputs.value).dtype)};
  }
};

struct GeometricKernelAttn
    : MapAttention<warpgather_geometric_kernel_attn_args, geometric_kernel_attn::Inputs> {
  static constexpr const char* kName = "geometric_kernel_attn";

  static geometric_kernel_attn::Gradients gradients(const Call& call, const auto& args,
                                                    const auto& inputs) {
    return {.value = call.result("grad_value", args.grad_value, inputs.value.dtype),
            .weights = call.result("grad_weights", args.grad_weights, inputs.weights.dtype)};
  }
};

struct Dcn {
  using Args = warpgather_dcn_args;
  static constexpr const char* kName = "dcn";

  static const TensorView& table(const dcn::Inputs& inputs) { return inputs.input; }

  static dcn::Inputs inputs(Call& call, const Args& args) {
    return {.input = call.view("input", args.input),
            .offsets = call.view("offsets", args.offsets),
            .weights = call.view("weights", args.weights),
            .window = {.kernel_size = std::to_array(args.kernel_size),
                       .stride = pair_or(args.stride, {1, 1}),
                       .padding = std::to_array(args.padding),
                       .dilation = pair_or(args.dilation, {1, 1}),
                       .offset_scale = args.offset_scale == nullptr ? 1 : *args.offset_scale,
                       .remove_center = args.remove_center != 0},
            .softmax = args.softmax != 0};
  }

  static void* outputs(const Call& call, const Args& args, const dcn::Inputs& inputs) {
    return call.result("output", args.output, inputs.input.dtype);
  }

  static dcn::Gradients gradients(const Call& call, const Args& args, const dcn::Inputs& inputs) {
    return {.input = call.result("grad_input", args.grad_input, inputs.input.dtype),
            .offsets = call.result("grad_offsets", args.grad_offsets, inputs.offsets.dtype),
            .weights = call.result("grad_weights", args.grad_weights, inputs.weights.dtype)};
  }
};

struct DeformableAggregation {
  using Args = warpgather_deformable_aggregation_args;
  using Inputs = deformable_aggregation::Inputs;
  static constexpr const char* kName = "deformable_aggregation";

  static const TensorView& table(const Inputs& inputs) { return inputs.features; }

  static Inputs inputs(Call& call, const Args& args) {
    return {.features = call.view("features", args.features),
            .spatial_shapes = call.view("spatial_shapes", args.spatial_shapes),
            .start_index = call.optional_view("start_index", args.start_index),
            .locations = call.view("locations", args.locations),
            .weights = call.view("weights", args.weights)};
  }

  static void* outputs(const Call& call, const Args& args, const Inputs& inputs) {
    return call.result("output", args.output, inputs.features.dtype);
  }

  static deformable_aggregation::Gradients gradients(const Call& call, const Args& args,
                                                     const Inputs& inputs) {
    return {.features = call.result("grad_features", args.grad_features, inputs.features.dtype),
            .locations = call.result("grad_locations", args.grad_locations, inputs.locations.dtype),
            .weights = call.result("grad_weights", args.grad_weights, inputs.weights.dtype),
            .adds_to_features = args.adds_to_grad_features != 0};
  }
};

struct LshAttention {
  using Args = warpgather_lsh_attention_args;
  using Inputs = lsh_attention::Inputs;
  static constexpr const char* kName = "lsh_attention";

  static const TensorView& table(const Inputs& inputs) { return inputs.query; }

  static Inputs inputs(Call& call, const Args& args) {
    return {.query = call.view("query", args.query),
            .key = call.view("key", args.key),
            .value = call.view("value", args.value),
            .masks = {.query = call.optional_view("query_mask", args.query_mask),
                      .key = call.optional_view("key_mask", args.key_mask)},
            .hashing = {.num_hashes = args.num_hashes,
                        .code_bits = args.code_bits,
                        .signs = call.view("signs", args.signs)},
            .normalize = args.normalize != 0,
            .sums = sums(call, args)};
  }

  static lsh_attention::Outputs outputs(const Call& call, const Args& args, const Inputs& inputs) {
    return {.output = call.result("output", args.output, inputs.value.dtype), .sums = args.sums};
  }

  static lsh_attention::Gradients gradients(const Call& call, const Args& args,
                                            const Inputs& inputs) {
    return {.query = call.result("grad_query", args.grad_query, inputs.query.dtype),
            .key = call.result("grad_key", args.grad_key, inputs.key.dtype),
            .value = call.result("grad_value", args.grad_value, inputs.value.dtype)};
  }

  // The query and the value have valid ranks. The core checks the rest of them before the sums.
  static TensorView sums(Call& call, const Args& args) {
    warpgather_tensor sums = args.query;
    sums.data = args.sums;
    sums.dtype = args.value.dtype == WARPGATHER_FLOAT64 ? WARPGATHER_FLOAT64 : WARPGATHER_FLOAT32;
    sums.strides = nullptr;
    if (sums.rank > 0) sums.sizes[sums.rank - 1] = args.value.sizes[sums.rank - 1];
    return call.view("sums", sums);
  }
};

}  // namespace
}  // namespace warpgather::c

using namespace warpgather::c;

warpgather_status warpgather_ms_deform_attn_forward(const warpgather_ms_deform_attn_args* args,
                                                    const warpgather_context* context,
                                                    size_t* needed_bytes) {
  return forward_pass<MsDeformAttn>(args, context, needed_bytes);
}

warpgather_status warpgather_ms_deform_attn_backward(const warpgather_ms_deform_attn_args* args,
                                                     const warpgather_context* context,
                                                     size_t* needed_bytes) {
  return backward_pass<MsDeformAttn>(args, context, needed_bytes);
}

warpgather_status warpgather_geometric_kernel_attn_forward(
    const warpgather_geometric_kernel_attn_args* args, const warpgather_context* context,
    size_t* needed_bytes) {
  return forward_pass<GeometricKernelAttn>(args, context, needed_bytes);
}

warpgather_status warpgather_geometric_kernel_attn_backward(
    const warpgather_geometric_kernel_attn_args* args, const warpgather_context* context,
    size_t* needed_bytes) {
  return backward_pass<GeometricKernelAttn>(args, context, needed_bytes);
}

warpgather_status warpgather_dcn_forward(const warpgather_dcn_args* args,
                                         const warpgather_context* context, size_t* needed_bytes) {
  return forward_pass<Dcn>(args, context, needed_bytes);
}

warpgather_status warpgather_dcn_backward(const warpgather_dcn_args* args,
                                          const warpgather_context* context, size_t* needed_bytes) {
  return backward_pass<Dcn>(args, context, needed_bytes);
}

warpgather_status warpgather_deformable_aggregation_forward(
    const warpgather_deformable_aggregation_args* args, const warpgather_context* context,
    size_t* needed_bytes) {
  return forward_pass<DeformableAggregation>(args, context, needed_bytes);
}

warpgather_status warpgather_deformable_aggregation_backward(
    const warpgather_deformable_aggregation_args* args, const warpgather_context* context,
    size_t* needed_bytes) {
  return backward_pass<DeformableAggregation>(args, context, needed_bytes);
}

warpgather_status warpgather_lsh_attention_forward(const warpgather_lsh_attention_args* args,
                                                   const warpgather_context* context,
                                                   size_t* needed_bytes) {
  return forward_pass<LshAttention>(args, context, needed_bytes);
}

warpgather_status warpgather_lsh_attention_backward(const warpgather_lsh_attention_args* args,
                                                    const warpgather_context* context,
                                                    size_t* needed_bytes) {
  return backward_pass<LshAttention>(args, context, needed_bytes);
}
