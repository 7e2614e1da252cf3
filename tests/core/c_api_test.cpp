// The C interface gives the bits of the C++ one, and turns every failure into a status.
#include "warpgather/c_api.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <string>
#include <thread>
#include <vector>

#include "drawing.h"
#include "warpgather/deformable_aggregation.h"
#include "warpgather/geometric_kernel_attn.h"
#include "warpgather/lsh_attention.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::testing {
namespace {

using enum DType;
using Tensors = std::vector<DenseTensor>;

warpgather_tensor in_c(const DenseTensor& tensor) {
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
  DenseTensor tensor(sizeof(T) == 4 ? int32 : int64, std::move(sizes));
  for (int64_t i = 0; i < tensor.count(); ++i) tensor.set(i, cycle.begin()[i % cycle.size()]);
  return tensor;
}

// Sizes the workspace, and runs the pass on three threads.
template <class Function, class... Arguments>
void run_in_c(Function function, Arguments... arguments) {
  warpgather_context context{};
  context.threads = 3;
  context.parallel_for = [](void* /*pool*/, int32_t count, warpgather_task task, void* closure) {
    on_new_threads(count, [&](int index) { task(closure, index); });
  };
  ASSERT_EQ(function(arguments..., &context, &context.workspace_bytes), WARPGATHER_OK)
      << warpgather_last_error();
  std::vector<std::byte> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  ASSERT_EQ(function(arguments..., &context, nullptr), WARPGATHER_OK) << warpgather_last_error();
}

template <class Inputs, class Outputs, class Gradients>
void run_in_cpp(const Inputs& inputs, const Outputs& outputs, const DenseTensor& grad_output,
                const Gradients& gradients) {
  const CpuContext context;
  std::vector<std::byte> workspace(std::max(forward_workspace_bytes(inputs, context),
                                            backward_workspace_bytes(inputs, gradients, context)));
  forward(inputs, outputs, workspace, context);
  backward(inputs, grad_output.view(), gradients, workspace, context);
}

Tensors blank(Tensors tensors, std::byte filler) {
  for (DenseTensor& tensor : tensors) tensor = tensor.filled_twin(filler);
  return tensors;
}

struct Attention {
  Drawing draw{1};
  DenseTensor value = draw.tensor(bfloat16, {2, 60, 3, 24});
  DenseTensor shapes = integers<int64_t>({2, 2}, {5, 7, 3, 4});
  DenseTensor starts = integers<int32_t>({2}, {20, 2});
  DenseTensor locations = draw.tensor(float32, {2, 90, 3, 2, 4, 2});
  DenseTensor weights = draw.tensor(float16, {2, 90, 3, 2, 4});
  DenseTensor grad = draw.tensor(bfloat16, {2, 90, 72});

  [[nodiscard]] warpgather_ms_deform_attn_inputs inputs() const {
    return {in_c(value), in_c(shapes), in_c(starts), in_c(locations), in_c(weights),
            nullptr,     false,        false};
  }
};

TEST(CApi, MsDeformAttn) {
  for (const int variant : {0, 1, 2, 3}) {
    Attention given;
    const std::array<int64_t, 2> points{3, 5};
    if (variant == 3) {
      given.locations = given.draw.tensor(float32, {2, 90, 3, 8, 2});
      given.weights = given.draw.tensor(float16, {2, 90, 3, 8});
    }
    auto inputs = given.inputs();
    ms_deform_attn::Inputs core{given.value.view(), given.shapes.view(), given.starts.view(),
                                given.locations.view(), given.weights.view()};
    inputs.softmax = core.softmax = variant == 1;
    inputs.discrete = variant == 2;
    if (inputs.discrete) core.mode = ms_deform_attn::Mode::discrete;
    if (variant == 3) inputs.points_per_level = core.points_per_level.emplace(points).data();

    const DenseTensor moved = inputs.discrete ? DenseTensor(float32, {0}) : given.locations;
    Tensors want = blank({given.grad, given.value, moved, given.weights}, std::byte{1});
    Tensors got = blank(want, std::byte{2});
    run_in_cpp(core, want[0].data(), given.grad,
               ms_deform_attn::Gradients{want[1].data(), want[2].data(), want[3].data()});
    const auto grad = in_c(given.grad);
    run_in_c(warpgather_ms_deform_attn_forward, &inputs, got[0].data());
    run_in_c(warpgather_ms_deform_attn_backward, &inputs, &grad, got[1].data(), got[2].data(),
             got[3].data());
    EXPECT_TRUE(got == want) << "variant " << variant;
  }
}

TEST(CApi, GeometricKernelAttn) {
  Attention given;
  given.locations = integers<int32_t>({2, 90, 3, 2, 4, 2}, {0, 3, 9, 1, -1, 2, 4});
  const auto& [draw, value, shapes, starts, locations, weights, grad_output] = given;
  Tensors want = blank({grad_output, value, weights}, std::byte{1});
  Tensors got = blank(want, std::byte{2});
  run_in_cpp(geometric_kernel_attn::Inputs{value.view(), shapes.view(), starts.view(),
                                           locations.view(), weights.view()},
             want[0].data(), grad_output,
             geometric_kernel_attn::Gradients{want[1].data(), want[2].data()});
  const warpgather_geometric_kernel_attn_inputs inputs{in_c(value), in_c(shapes), in_c(starts),
                                                       in_c(locations), in_c(weights)};
  const auto grad = in_c(grad_output);
  run_in_c(warpgather_geometric_kernel_attn_forward, &inputs, got[0].data());
  run_in_c(warpgather_geometric_kernel_attn_backward, &inputs, &grad, got[1].data(), got[2].data());
  EXPECT_TRUE(got == want);
}

TEST(CApi, DeformableAggregation) {
  Drawing draw(2);
  const DenseTensor features = draw.tensor(float64, {2, 110, 16});
  const DenseTensor shapes = integers<int32_t>({2, 2, 2}, {5, 7, 3, 4});
  const DenseTensor starts = integers<int64_t>({2, 2}, {60, 0, 15, 98});
  const DenseTensor locations = draw.tensor(float64, {2, 50, 5, 2, 2});
  const DenseTensor weights = draw.tensor(float64, {2, 50, 5, 2, 2, 4});
  const DenseTensor grad_output = draw.tensor(float64, {2, 50, 16});
  Tensors want = blank({grad_output, features, locations, weights}, std::byte{1});
  Tensors got = blank(want, std::byte{2});
  run_in_cpp(deformable_aggregation::Inputs{features.view(), shapes.view(), starts.view(),
                                            locations.view(), weights.view()},
             want[0].data(), grad_output,
             deformable_aggregation::Gradients{want[1].data(), want[2].data(), want[3].data()});
  const warpgather_deformable_aggregation_inputs inputs{in_c(features), in_c(shapes), in_c(starts),
                                                        in_c(locations), in_c(weights)};
  const auto grad = in_c(grad_output);
  run_in_c(warpgather_deformable_aggregation_forward, &inputs, got[0].data());
  run_in_c(warpgather_deformable_aggregation_backward, &inputs, &grad, got[1].data(), got[2].data(),
           got[3].data());
  EXPECT_TRUE(got == want);
}

TEST(CApi, LshAttention) {
  Drawing draw(3);
  const DenseTensor query = draw.tensor(float32, {2, 2, 70, 20});
  const DenseTensor key = draw.tensor(float32, {2, 2, 90, 20});
  const DenseTensor value = draw.tensor(float16, {2, 2, 90, 12});
  const DenseTensor query_mask = integers<int32_t>({2, 70}, {1, 1, 0});
  const DenseTensor key_mask = integers<int32_t>({2, 90}, {1, 0, 1, 1, 1, 1, 1});
  const DenseTensor signs = integers<int32_t>({4, 3, 2, 32}, {1, -1, -1, 1, 1, 1, -1});
  const DenseTensor grad_output = draw.tensor(float16, {2, 2, 70, 12});
  for (const bool normalize : {false, true}) {
    Tensors want =
        blank({grad_output, DenseTensor(float32, {2, 2, 70, 12}), query, key, value}, std::byte{1});
    Tensors got = blank(want, std::byte{2});
    run_in_cpp(lsh_attention::Inputs{query.view(),
                                     key.view(),
                                     value.view(),
                                     {query_mask.view(), key_mask.view()},
                                     {9, 4, signs.view()},
                                     normalize,
                                     want[1].view()},
               lsh_attention::Outputs{want[0].data(), want[1].data()}, grad_output,
               lsh_attention::Gradients{want[2].data(), want[3].data(), want[4].data()});
    const warpgather_lsh_attention_inputs inputs{
        in_c(query), in_c(key), in_c(value), in_c(query_mask), in_c(key_mask), in_c(signs),
        9,           4,         normalize};
    const auto sums = in_c(got[1]);
    const auto grad = in_c(grad_output);
    run_in_c(warpgather_lsh_attention_forward, &inputs, got[0].data(), got[1].data());
    run_in_c(warpgather_lsh_attention_backward, &inputs, normalize ? &sums : nullptr, &grad,
             got[2].data(), got[3].data(), got[4].data());
    EXPECT_TRUE(got == want) << "normalize " << normalize;
  }
}

// Two channels of 2 x 3 pixels, with the channels last. The stride and dilation are the defaults.
TEST(CApi, MaxPool2d) {
  const std::array<float, 12> pixels{1, 9, 5, 2, 3, 4, 7, 0, 2, 1, 0, 8};
  const warpgather_tensor input{pixels.data(), WARPGATHER_FLOAT32, 4, {1, 2, 2, 3}, nullptr, false};
  const warpgather_max_pool2d_options options{{2, 2}, {}, {}, {}, true, true};
  std::array<int64_t, 4> sizes{};
  int64_t position_bytes = 0;
  ASSERT_EQ(warpgather_max_pool2d_output_sizes(&input, &options, sizes.data(), &position_bytes),
            WARPGATHER_OK);
  ASSERT_EQ(sizes, (std::array<int64_t, 4>{1, 2, 1, 2}));
  ASSERT_EQ(position_bytes, 1);

  std::array<float, 4> output{};
  std::array<uint8_t, 4> positions{};
  std::array<int64_t, 4> indices{};
  run_in_c(warpgather_max_pool2d_forward, &input, &options, output.data(), positions.data(),
           indices.data());
  EXPECT_EQ(output, (std::array<float, 4>{7, 9, 3, 8}));
  EXPECT_EQ(indices, (std::array<int64_t, 4>{3, 0, 2, 5}));

  const warpgather_tensor grad{output.data(), WARPGATHER_FLOAT32, 4, {1, 2, 1, 2}, nullptr, false};
  std::array<float, 12> gradient{};
  run_in_c(warpgather_max_pool2d_backward, &grad, positions.data(), 2, 3, &options,
           gradient.data());
  EXPECT_EQ(gradient, (std::array<float, 12>{0, 9, 0, 0, 3, 0, 7, 0, 0, 0, 0, 8}));
}

TEST(CApi, ARefusalNamesTheArgument) {
  using Inputs = warpgather_ms_deform_attn_inputs;
  using Context = warpgather_context;
  constexpr int64_t kHuge = INT32_MAX;
  static constexpr std::array<int64_t, 4> kFarStrides{INT64_MIN, 72, 24, 1};
  const std::vector<std::pair<void (*)(Inputs&, Context&), const char*>> faults{
      {[](Inputs& in, Context&) { in.weights = {}; }, "weights must have a dtype"},
      {[](Inputs& in, Context&) { in.level_start_index.dtype = 0; }, "has WARPGATHER_ABSENT"},
      {[](Inputs& in, Context&) { in.value.rank = 7; }, "value must have a rank from 0 to 6"},
      {[](Inputs& in, Context&) { in.value.data = nullptr; }, "value must have data"},
      {[](Inputs& in, Context&) { in.value.data = static_cast<const char*>(in.value.data) + 1; },
       "value must be aligned to 2 bytes, but is 1 bytes off"},
      {[](Inputs& in, Context&) { std::fill_n(in.value.sizes, 4, kHuge); },
       "value must have at most 2^48 elements"},
      {[](Inputs& in, Context&) { in.value.strides = kFarStrides.data(); },
       "value must span at most 2^48 elements"},
      {[](Inputs& in, Context&) { in.weights.on_cuda = true; }, "weights must be on cpu"},
      {[](Inputs&, Context& context) { context.threads = -1; }, "threads must be at least 0"},
      {[](Inputs&, Context& context) { context.workspace_bytes = 8; }, "workspace must have"},
      {[](Inputs&, Context& context) { context.workspace = nullptr; }, "workspace must point to"}};
  const Attention given;
  std::vector<std::byte> workspace(1 << 20);
  for (const auto& [spoil, message] : faults) {
    Inputs inputs = given.inputs();
    Context context{};
    context.workspace = workspace.data();
    context.workspace_bytes = workspace.size();
    spoil(inputs, context);
    DenseTensor output = given.grad;
    EXPECT_EQ(warpgather_ms_deform_attn_forward(&inputs, output.data(), &context, nullptr),
              WARPGATHER_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, message, warpgather_last_error());
    EXPECT_TRUE(output == given.grad);
  }
}

TEST(CApi, EachThreadHasItsOwnLastError) {
  const warpgather_context context{};
  warpgather_ms_deform_attn_forward(nullptr, nullptr, &context, nullptr);
  std::jthread([] {
    EXPECT_STREQ(warpgather_last_error(), "");
    warpgather_max_pool2d_forward(nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr);
    EXPECT_STREQ(warpgather_last_error(), "max_pool2d: context must be given, but is null");
  }).join();
  EXPECT_STREQ(warpgather_last_error(), "ms_deform_attn: inputs must be given, but is null");
}

TEST(CApi, CudaThatIsNotBuiltIsAnError) {
  if (warpgather_cuda_build() != nullptr) GTEST_SKIP() << "this build has CUDA";
  const Attention given;
  auto inputs = given.inputs();
  inputs.value.on_cuda = inputs.locations.on_cuda = inputs.weights.on_cuda = true;
  const warpgather_context context{};
  size_t bytes = 0;
  EXPECT_EQ(warpgather_ms_deform_attn_forward(&inputs, nullptr, &context, &bytes),
            WARPGATHER_CUDA_ERROR);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "for the CPU only", warpgather_last_error());
}

}  // namespace
}  // namespace warpgather::testing
