// The core through its public header, with no framework. Accuracy is tested from Python; these
// tests are for the C++ contract, and give the sanitizers every CPU path with buffers of exact
// size.
#include "warpgather/ms_deform_attn.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "drawing.h"
#include "warpgather/geometric_kernel_attn.h"

namespace warpgather::testing {
namespace {

namespace msda = ms_deform_attn;

struct Case {
  DenseTensor value;
  DenseTensor shapes;
  DenseTensor locations;
  DenseTensor weights;
  DenseTensor grad_output;
  std::optional<std::vector<int64_t>> points_per_level = std::nullopt;
  msda::Mode mode = msda::Mode::bilinear;
  bool softmax = false;
  std::optional<DenseTensor> reference_points = std::nullopt;
  std::vector<int64_t> value_strides = {};  // In place of the dense ones, if there are any.

  [[nodiscard]] msda::Inputs inputs() const {
    msda::Inputs result{value.view(), shapes.view(), std::nullopt, locations.view(),
                        weights.view()};
    if (!value_strides.empty()) result.value.strides = value_strides;
    if (points_per_level) result.points_per_level = *points_per_level;
    result.mode = mode;
    result.softmax = softmax;
    if (reference_points) result.reference_points = reference_points->view();
    return result;
  }

  // The output and the gradients. Results and workspaces start out as `filler` bytes.
  [[nodiscard]] std::array<DenseTensor, 5> run(const CpuContext& context, std::byte filler) const {
    const DenseTensor nothing(DType::float32, {0});
    std::array results{grad_output.filled_twin(filler), value.filled_twin(filler),
                       (mode == msda::Mode::bilinear ? locations : nothing).filled_twin(filler),
                       weights.filled_twin(filler),
                       reference_points.value_or(nothing).filled_twin(filler)};
    std::vector workspace(msda::forward_workspace_bytes(inputs(), context), filler);
    msda::forward(inputs(), results[0].data(), workspace, context);
    const msda::Gradients gradients{results[1].data(), results[2].data(), results[3].data(),
                                    results[4].data()};
    std::vector other(msda::backward_workspace_bytes(inputs(), gradients, context), filler);
    msda::backward(inputs(), grad_output.view(), gradients, other, context);
    return results;
  }

  // The same for geometric kernel attention, which takes none of the variants.
  [[nodiscard]] std::array<DenseTensor, 3> run_geometric(const CpuContext& context,
                                                         std::byte filler) const {
    namespace geometric = geometric_kernel_attn;
    const geometric::Inputs given{inputs().value, shapes.view(), std::nullopt, locations.view(),
                                  weights.view()};
    std::array results{grad_output.filled_twin(filler), value.filled_twin(filler),
                       weights.filled_twin(filler)};
    std::vector workspace(geometric::forward_workspace_bytes(given, context), filler);
    geometric::forward(given, results[0].data(), workspace, context);
    const geometric::Gradients gradients{results[1].data(), results[2].data()};
    std::vector other(geometric::backward_workspace_bytes(given, gradients, context), filler);
    geometric::backward(given, grad_output.view(), gradients, other, context);
    return results;
  }
};

// One sample on the map {{1, 2}, {3, 4}}, at x = 0.25 and y = 0.5 in pixels, with weight 2.
Case small_case() {
  Case small{{DType::float32, {1, 4, 1, 1}},
             {DType::int32, {1, 2}},
             {DType::float32, {1, 1, 1, 1, 1, 2}},
             {DType::float32, {1, 1, 1, 1, 1}},
             {DType::float32, {1, 1, 1}}};
  small.value.set(0, std::array{1.F, 2.F, 3.F, 4.F});
  small.shapes.set(0, std::array{2, 2});
  small.locations.set(0, std::array{0.375F, 0.5F});
  small.weights.set(0, 2.F);
  small.grad_output.set(0, 1.F);
  return small;
}

Case random_case(int seed) {
  Drawing draw(seed);
  const auto dtype = static_cast<DType>(draw(0, 3));
  const int64_t batch = draw.rarely_zero(3), queries = draw.rarely_zero(40),
                heads = draw.rarely_zero(3);
  const int64_t channels = draw.rarely_zero(70), levels = draw.rarely_zero(4);
  const int64_t points = draw.rarely_zero(draw(0, 9) == 0 ? 150 : 5);
  DenseTensor shapes(DType::int64, {levels, 2});
  const int64_t pixels = draw.fill_shapes(shapes);
  Case drawn{draw.tensor(dtype, {batch, pixels, heads, channels}), shapes,
             draw.tensor(draw.beside(dtype), {batch, queries, heads, levels, points, 2}, true),
             draw.tensor(draw.beside(dtype), {batch, queries, heads, levels, points}),
             draw.tensor(dtype, {batch, queries, heads * channels})};
  if (draw(0, 3) == 0)
    drawn.value_strides = {pixels * heads * channels, 1, channels * pixels, pixels};
  drawn.softmax = draw(0, 1) == 0;
  const int64_t variant = draw(0, 3);
  if (variant == 0) {
    drawn.reference_points =
        draw.tensor(dtype == DType::float64 ? dtype : DType::float32,
                    {batch, queries, draw(0, 1) == 0 ? 1 : levels, 2 * draw(1, 2)}, true);
    return drawn;
  }
  if (draw(0, 1) == 0) drawn.mode = msda::Mode::discrete;
  if (variant == 1) {
    int64_t samples = 0;
    for (int64_t& count : drawn.points_per_level.emplace(levels))
      samples += count = draw(0, points);
    drawn.locations = draw.tensor(draw.beside(dtype), {batch, queries, heads, samples, 2}, true);
    drawn.weights = draw.tensor(draw.beside(dtype), {batch, queries, heads, samples});
  }
  return drawn;
}

// Two queries with the sample of small_case, as an offset from the middle, and twice that weight.
TEST_P(EachIsa, PackedSamplesHavePackedGradients) {
  const Case small = small_case();
  const std::vector packed{-0.25F, 0.F, 2.F, -0.25F, 0.F, 4.F};
  const std::array<int64_t, 6> sizes{1, 2, 1, 1, 1, 2}, strides{6, 3, 2, 2, 2, 1};
  DenseTensor points(DType::float32, {1, 2, 1, 2}), grad_output(DType::float32, {1, 2, 1});
  points.set(0, std::array{0.5F, 0.5F, 0.5F, 0.5F});
  grad_output.set(0, std::array{1.F, 1.F});
  msda::Inputs inputs = small.inputs();
  inputs.locations = {packed.data(), DType::float32, {}, sizes, strides};
  inputs.weights = {
      &packed[2], DType::float32, {}, std::span(sizes).first(5), std::span(strides).first(5)};
  inputs.reference_points = points.view();

  std::vector found(6, -1.F);
  msda::Gradients gradients{.locations = found.data(), .weights = &found[2]};
  std::vector<std::byte> workspace(msda::backward_workspace_bytes(inputs, gradients, CpuContext{}));
  msda::backward(inputs, grad_output.view(), gradients, workspace, CpuContext{});
  EXPECT_EQ(found, (std::vector{2.F, 4.F, 2.25F, 4.F, 8.F, 2.25F}));
  gradients.weights = &found[4];
  EXPECT_THROW(msda::backward(inputs, grad_output.view(), gradients, workspace, CpuContext{}),
               std::invalid_argument);
}

TEST_P(EachIsa, GivesAKnownAnswer) {
  const auto [output, grad_value, grad_locations, grad_weights, grad_points] =
      small_case().run({}, std::byte{0xff});
  EXPECT_EQ(output.get<float>(0), 4.5F);
  EXPECT_EQ((grad_value.get<std::array<float, 4>>(0)), (std::array{0.75F, 0.25F, 0.75F, 0.25F}));
  EXPECT_EQ((grad_locations.get<std::array<float, 2>>(0)), (std::array{4.F, 8.F}));
  EXPECT_EQ(grad_weights.get<float>(0), 2.25F);
}

TEST_P(EachIsa, ResultsDependOnNeitherThreadsNorWhatMemoryHeld) {
  for (int seed = 0; seed < 600; ++seed) {
    const Case drawn = random_case(seed);
    const CpuContext threaded{.threads = 2 + seed % 7, .parallel_for = on_new_threads};
    ASSERT_TRUE(drawn.run({}, std::byte{0xff}) == drawn.run(threaded, std::byte{0x11}))
        << "seed " << seed;
    if (drawn.points_per_level) continue;
    ASSERT_TRUE(drawn.run_geometric({}, std::byte{0xff}) ==
                drawn.run_geometric(threaded, std::byte{0x11}))
        << "seed " << seed;
  }
}

TEST_P(EachIsa, GeometricKernelAttnGivesAKnownAnswer) {
  Case small = small_case();
  small.locations = DenseTensor(DType::int64, {1, 1, 1, 1, 1, 2});
  small.locations.set(0, std::array<int64_t, 2>{-7, INT64_MAX});
  const auto [output, grad_value, grad_weights] = small.run_geometric({}, std::byte{0xff});
  EXPECT_EQ(output.get<float>(0), 6.F);
  EXPECT_EQ((grad_value.get<std::array<float, 4>>(0)), (std::array{0.F, 0.F, 2.F, 0.F}));
  EXPECT_EQ(grad_weights.get<float>(0), 3.F);
}

INSTANTIATE_TEST_SUITE_P(MsDeformAttn, EachIsa, ::testing::Values("baseline", "avx2", "avx512"),
                         [](const auto& info) { return std::string(info.param); });

// What only a C++ caller can get wrong; the PyTorch binding never does.
TEST(MsDeformAttn, RefusesBadCallsAndWritesNothing) {
  const Case small = small_case();
  std::vector<std::byte> memory(msda::forward_workspace_bytes(small.inputs(), CpuContext{}) + 1);
  float output = -1;
  const auto expect_error = [&](const char* words, const msda::Inputs& inputs, void* target,
                                Workspace workspace, const CpuContext& context = {}) {
    try {
      msda::forward(inputs, target, workspace, context);
      ADD_FAILURE() << "no error for: " << words;
    } catch (const std::invalid_argument& error) {
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, words, error.what());
    }
    EXPECT_EQ(output, -1);
  };

  expect_error("bytes, but has 8", small.inputs(), &output, Workspace(memory).first(8));
  expect_error("workspace must be aligned", small.inputs(), &output, Workspace(memory).subspan(1));
  expect_error("output must point to 4 bytes", small.inputs(), nullptr, memory);
  expect_error("threads must be at least 1", small.inputs(), &output, memory, {0, nullptr});

  msda::Inputs inputs = small.inputs();
  const std::array<int64_t, 6> strides{0, 0, 0, 0, 0, 2};
  inputs.locations.strides = strides;
  expect_error("locations must be dense", inputs, &output, memory);

  inputs = small.inputs();
  inputs.weights.data = nullptr;
  expect_error("weights must have data", inputs, &output, memory);

  inputs = small.inputs();
  inputs.value.device = inputs.locations.device = inputs.weights.device = Device{0};
  expect_error("value must be on cpu for a CpuContext", inputs, &output, memory);
}

TEST(MsDeformAttn, TakesANegativeStride) {
  const Case small = small_case();
  msda::Inputs inputs = small.inputs();
  const std::array<int64_t, 4> backwards{4, -1, 1, 1};
  inputs.value.strides = backwards;
  inputs.value.data = static_cast<const float*>(inputs.value.data) + 3;
  std::vector<std::byte> memory(msda::forward_workspace_bytes(inputs, CpuContext{}));
  float output = 0;
  msda::forward(inputs, &output, memory, CpuContext{});
  EXPECT_EQ(output, 5.5F);
}

TEST(MsDeformAttn, RefusesGradientsThatDoNotExist) {
  Case small = small_case();
  small.mode = msda::Mode::discrete;
  float gradient = 0;
  for (const msda::Gradients gradients :
       {msda::Gradients{.locations = &gradient}, msda::Gradients{.reference_points = &gradient}}) {
    EXPECT_THROW(msda::backward_workspace_bytes(small.inputs(), gradients, CpuContext{}),
                 std::invalid_argument);
  }
}

}  // namespace
}  // namespace warpgather::testing
