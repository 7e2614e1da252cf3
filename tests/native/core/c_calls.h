// A valid call of each operator through the C interface, with inputs that threads can share.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "drawing.h"
#include "trial.h"
#include "warpgather/c_api.h"

namespace warpgather::testing {

using fuzzing::blank;
using fuzzing::bound;
using fuzzing::Pass;
using Tensors = std::vector<DenseTensor>;

inline warpgather_tensor in_c(const DenseTensor& tensor) {
  const TensorView view = tensor.view();
  warpgather_tensor result{};
  result.data = view.data;
  result.dtype = static_cast<int32_t>(view.dtype) + WARPGATHER_FLOAT16;
  result.rank = static_cast<int32_t>(view.sizes.size());
  std::ranges::copy(view.sizes, result.sizes);
  return result;
}

template <class T>
DenseTensor integers(std::vector<int64_t> sizes, std::initializer_list<T> cycle) {
  DenseTensor tensor(sizeof(T) == 4 ? DType::int32 : DType::int64, std::move(sizes));
  for (int64_t i = 0; i < tensor.count(); ++i) tensor.set(i, cycle.begin()[i % cycle.size()]);
  return tensor;
}

// Sizes the workspace, and runs the pass on three threads.
inline void run_on_threads(const Pass& pass) {
  auto context = blank<warpgather_context>();
  context.threads = 3;
  context.parallel_for = [](void* /*pool*/, int32_t count, warpgather_task task, void* closure) {
    on_new_threads(count, [&](int index) { task(closure, index); });
  };
  ASSERT_EQ(pass(&context, &context.workspace_bytes), WARPGATHER_OK) << warpgather_last_error();
  std::vector<std::byte> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  ASSERT_EQ(pass(&context, nullptr), WARPGATHER_OK) << warpgather_last_error();
}

// Each call has `results`, and `args` that point to a copy of those.

struct MsDeformAttnCall {
  static constexpr std::array kPasses{warpgather_ms_deform_attn_forward,
                                      warpgather_ms_deform_attn_backward};
  Drawing draw{1};
  DenseTensor value = draw.tensor(DType::bfloat16, {2, 60, 3, 24});
  DenseTensor shapes = integers<int64_t>({2, 2}, {5, 7, 3, 4});
  DenseTensor starts = integers<int32_t>({2}, {20, 2});
  DenseTensor locations = draw.tensor(DType::float32, {2, 90, 3, 2, 4, 2});
  DenseTensor weights = draw.tensor(DType::float16, {2, 90, 3, 2, 4});
  DenseTensor grad = draw.tensor(DType::bfloat16, {2, 90, 72});

  [[nodiscard]] Tensors results() const { return {grad, value, weights, locations}; }

  template <class Args>
  Args shared_args(Tensors& results) const {
    auto args = blank<Args>();
    args.value = in_c(value);
    args.spatial_shapes = in_c(shapes);
    args.level_start_index = in_c(starts);
    args.locations = in_c(locations);
    args.weights = in_c(weights);
    args.grad_output = in_c(grad);
    args.output = results[0].data();
    args.grad_value = results[1].data();
    args.grad_weights = results[2].data();
    return args;
  }

  warpgather_ms_deform_attn_args args(Tensors& results) const {
    auto args = shared_args<warpgather_ms_deform_attn_args>(results);
    args.grad_locations = results[3].data();
    return args;
  }
};

struct GeometricKernelAttnCall {
  static constexpr std::array kPasses{warpgather_geometric_kernel_attn_forward,
                                      warpgather_geometric_kernel_attn_backward};
  MsDeformAttnCall in{.locations = integers<int32_t>({2, 90, 3, 2, 4, 2}, {0, 3, 9, 1, -1, 2, 4})};

  [[nodiscard]] Tensors results() const { return {in.grad, in.value, in.weights}; }

  warpgather_geometric_kernel_attn_args args(Tensors& results) const {
    return in.shared_args<warpgather_geometric_kernel_attn_args>(results);
  }
};

struct DcnCall {
  static constexpr std::array kPasses{warpgather_dcn_forward, warpgather_dcn_backward};
  static constexpr double kScale = 1.5;
  Drawing draw{5};
  DenseTensor input = draw.tensor(DType::float16, {2, 20, 17, 48});
  DenseTensor offsets = draw.tensor(DType::float32, {2, 10, 17, 3, 5, 2});
  DenseTensor weights = draw.tensor(DType::bfloat16, {2, 10, 17, 15});
  DenseTensor grad = draw.tensor(DType::float16, {2, 10, 17, 48});

  [[nodiscard]] Tensors results() const { return {grad, input, offsets, weights}; }

  warpgather_dcn_args args(Tensors& results) const {
    return {.struct_size = sizeof(warpgather_dcn_args),
            .input = in_c(input),
            .offsets = in_c(offsets),
            .weights = in_c(weights),
            .kernel_size = {2, 3},
            .stride = {2, 1},
            .padding = {0, 1},
            .dilation = {0, 0},
            .offset_scale = &kScale,
            .softmax = 1,
            .remove_center = 1,
            .output = results[0].data(),
            .grad_output = in_c(grad),
            .grad_input = results[1].data(),
            .grad_offsets = results[2].data(),
            .grad_weights = results[3].data()};
  }
};

struct DeformableAggregationCall {
  static constexpr std::array kPasses{warpgather_deformable_aggregation_forward,
                                      warpgather_deformable_aggregation_backward};
  Drawing draw{2};
  DenseTensor features = draw.tensor(DType::float64, {2, 110, 64});
  DenseTensor shapes = integers<int32_t>({2, 2, 2}, {5, 7, 3, 4});
  DenseTensor starts = integers<int64_t>({2, 2}, {60, 0, 15, 98});
  DenseTensor locations = draw.tensor(DType::float64, {2, 50, 5, 2, 2});
  DenseTensor weights = draw.tensor(DType::float64, {2, 50, 5, 2, 2, 4});
  DenseTensor grad = draw.tensor(DType::float64, {2, 50, 64});

  [[nodiscard]] Tensors results() const { return {grad, features, locations, weights}; }

  warpgather_deformable_aggregation_args args(Tensors& results) const {
    return {.struct_size = sizeof(warpgather_deformable_aggregation_args),
            .features = in_c(features),
            .spatial_shapes = in_c(shapes),
            .start_index = in_c(starts),
            .locations = in_c(locations),
            .weights = in_c(weights),
            .output = results[0].data(),
            .grad_output = in_c(grad),
            .grad_features = results[1].data(),
            .grad_locations = results[2].data(),
            .grad_weights = results[3].data()};
  }
};

struct LshAttentionCall {
  static constexpr std::array kPasses{warpgather_lsh_attention_forward,
                                      warpgather_lsh_attention_backward};
  Drawing draw{3};
  DenseTensor query = draw.tensor(DType::float32, {2, 2, 70, 20});
  DenseTensor key = draw.tensor(DType::float32, {2, 2, 90, 20});
  DenseTensor value = draw.tensor(DType::float16, {2, 2, 90, 12});
  DenseTensor query_mask = integers<int32_t>({2, 70}, {1, 1, 0});
  DenseTensor key_mask = integers<int32_t>({2, 90}, {1, 0, 1, 1, 1, 1, 1});
  DenseTensor signs = integers<int32_t>({4, 3, 2, 32}, {1, -1, -1, 1, 1, 1, -1});
  DenseTensor grad = draw.tensor(DType::float16, {2, 2, 70, 12});
  bool normalize = true;

  [[nodiscard]] Tensors results() const {
    return {grad, DenseTensor(DType::float32, {2, 2, 70, 12}), query, key, value};
  }

  warpgather_lsh_attention_args args(Tensors& results) const {
    return {.struct_size = sizeof(warpgather_lsh_attention_args),
            .query = in_c(query),
            .key = in_c(key),
            .value = in_c(value),
            .query_mask = in_c(query_mask),
            .key_mask = in_c(key_mask),
            .signs = in_c(signs),
            .num_hashes = 9,
            .code_bits = 4,
            .normalize = normalize,
            .output = results[0].data(),
            .sums = results[1].data(),
            .grad_output = in_c(grad),
            .grad_query = results[2].data(),
            .grad_key = results[3].data(),
            .grad_value = results[4].data()};
  }
};

// Its window is large enough for positions of four bytes.
struct MaxPool2dCall {
  static constexpr std::array kPasses{warpgather_max_pool2d_forward,
                                      warpgather_max_pool2d_backward};
  Drawing draw{4};
  DenseTensor input = draw.tensor(DType::float32, {2, 5, 40, 50});
  DenseTensor grad = draw.tensor(DType::float32, {2, 5, 13, 32});

  [[nodiscard]] Tensors results() const {
    return {grad, DenseTensor(DType::int64, {2, 5, 13, 32}),
            DenseTensor(DType::int32, {2, 5, 13, 32}), input};
  }

  warpgather_max_pool2d_args args(Tensors& results) const {
    return {.struct_size = sizeof(warpgather_max_pool2d_args),
            .input = in_c(input),
            .kernel_size = {17, 10},
            .stride = {2, 1},
            .padding = {1, 0},
            .dilation = {1, 2},
            .ceil_mode = 0,
            .channels_last = 0,
            .output = results[0].data(),
            .indices = static_cast<int64_t*>(results[1].data()),
            .positions = results[2].data(),
            .grad_output = in_c(grad),
            .grad_input = results[3].data(),
            .block_threads = 0,
            .tile_bytes = 0};
  }
};

inline Tensors filled(Tensors tensors, std::byte filler) {
  for (DenseTensor& tensor : tensors) tensor = tensor.filled_twin(filler);
  return tensors;
}

// Hands both passes of the call to `run`.
template <class Call>
Tensors results_of(const Call& call, const std::function<void(const Pass&)>& run = run_on_threads) {
  Tensors results = filled(call.results(), std::byte{1});
  const auto args = call.args(results);
  for (const auto pass : Call::kPasses) run(bound(pass, args));
  return results;
}

}  // namespace warpgather::testing
