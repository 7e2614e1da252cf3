// The C++ contract, and every CPU path with buffers of exact size for the sanitizers.
#include "warpgather/max_pool2d.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <stdexcept>
#include <vector>

#include "drawing.h"

namespace warpgather::testing {
namespace {

using max_pool2d::Layout;
using max_pool2d::Shape;

constexpr std::byte kFiller{0xff};

Shape strides_of(const Shape& shape, Layout layout) {
  const auto [batch, channels, height, width] = shape;
  const int64_t image = channels * height * width;
  if (layout == Layout::channels_first) return {image, height * width, width, 1};
  return {image, 1, width * channels, channels};
}

struct Results {
  DenseTensor output;
  DenseTensor indices;
  DenseTensor grad_input;

  bool operator==(const Results&) const = default;
};

Results random_results(int seed, const CpuContext& context, std::byte filler) {
  Drawing draw(seed);
  const auto dtype = static_cast<DType>(draw(0, 3));
  const auto layout = static_cast<Layout>(draw(0, 1));
  max_pool2d::Window window{.ceil_mode = draw(0, 1) == 0};
  Shape shape{draw.rarely_zero(4), draw.rarely_zero(19)};
  for (const int axis : {0, 1}) {
    const int64_t kernel = window.kernel_size.at(axis) = draw(1, draw(0, 5) == 0 ? 20 : 5);
    window.stride.at(axis) = draw(1, 3);
    window.padding.at(axis) = draw(0, kernel / 2);
    window.dilation.at(axis) = draw(0, 3) == 0 ? draw(2, 4) : 1;
    const int64_t extent = (kernel - 1) * window.dilation.at(axis) + 1;
    shape.at(2 + axis) = std::max<int64_t>(extent - 2 * window.padding.at(axis), 1) + draw(0, 30);
  }
  DenseTensor input = draw.tensor(dtype, {shape.begin(), shape.end()}, true);
  const Shape strides = strides_of(shape, layout);
  const max_pool2d::Inputs inputs{{input.data(), dtype, {}, shape, strides}, window, layout};

  const Shape pooled = output_shape(inputs);
  DenseTensor grad_output = draw.tensor(dtype, {pooled.begin(), pooled.end()});
  Results results{grad_output.filled_twin(filler),
                  DenseTensor(DType::int64, {grad_output.count()}).filled_twin(filler),
                  input.filled_twin(filler)};
  std::vector positions(grad_output.count() * position_bytes(window), filler);
  std::vector workspace(forward_workspace_bytes(inputs, context), filler);
  forward(inputs,
          {results.output.data(), positions.data(), static_cast<int64_t*>(results.indices.data())},
          workspace, context);

  const Shape pooled_strides = strides_of(pooled, layout);
  const max_pool2d::BackwardInputs backward_inputs{
      {grad_output.data(), dtype, {}, pooled, pooled_strides},
      positions.data(),
      {shape[2], shape[3]},
      window,
      layout};
  std::vector backward_workspace(backward_workspace_bytes(backward_inputs, context), filler);
  backward(backward_inputs, results.grad_input.data(), backward_workspace, context);
  return results;
}

struct SmallPlane {
  DenseTensor input{DType::float32, {1, 1, 2, 3}};

  SmallPlane() { input.set(0, std::array{1.F, 5.F, 2.F, 5.F, 0.F, 7.F}); }

  [[nodiscard]] max_pool2d::Inputs inputs() const {
    return {.input = input.view(), .window = {.kernel_size = {2, 2}, .stride = {1, 1}}};
  }
};

using MaxPool2d = EachIsa;

TEST_P(MaxPool2d, GivesKnownMaxima) {
  const SmallPlane small;
  const CpuContext context;
  std::array<float, 2> output{};
  std::array<uint8_t, 2> positions{};
  std::array<int64_t, 2> indices{};
  std::vector workspace(forward_workspace_bytes(small.inputs(), context), kFiller);
  forward(small.inputs(), {output.data(), positions.data(), indices.data()}, workspace, context);
  EXPECT_EQ(output, (std::array{5.F, 7.F}));
  EXPECT_EQ(indices, (std::array<int64_t, 2>{1, 5}));
}

TEST_P(MaxPool2d, PaddingTakesNoTime) {
  const SmallPlane small;
  max_pool2d::Inputs inputs = small.inputs();
  constexpr int64_t kPadding = (1 << 29) - 8;
  inputs.window = {
      .kernel_size = {1, 2 * kPadding + 1}, .stride = {1, 1}, .padding = {0, kPadding}};
  std::array<float, 6> output{};
  std::array<uint32_t, 6> positions{};
  std::array<int64_t, 6> indices{};
  std::vector workspace(forward_workspace_bytes(inputs, CpuContext{}), kFiller);
  const std::clock_t start = std::clock();
  forward(inputs, {output.data(), positions.data(), indices.data()}, workspace, CpuContext{});
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC);
  EXPECT_EQ(output, (std::array{5.F, 5.F, 5.F, 7.F, 7.F, 7.F}));
  EXPECT_EQ(indices, (std::array<int64_t, 6>{1, 1, 1, 5, 5, 5}));
}

TEST_P(MaxPool2d, ResultsDependOnNeitherThreadsNorWhatMemoryHeld) {
  for (int seed = 0; seed < 200; ++seed) {
    const CpuContext threaded{.threads = 2 + seed % 7, .parallel_for = on_new_threads};
    ASSERT_TRUE(random_results(seed, {}, kFiller) ==
                random_results(seed, threaded, std::byte{0x11}))
        << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Core, MaxPool2d, ::testing::Values("baseline", "avx2", "avx512"));

TEST(MaxPool2dArguments, AreRefusedBeforeAnythingIsWritten) {
  const SmallPlane small;
  const CpuContext context;
  std::vector<std::byte> workspace(forward_workspace_bytes(small.inputs(), context));
  std::array<float, 2> output{};
  std::array<int64_t, 2> indices{};
  EXPECT_THROW(forward(small.inputs(), {output.data()}, Workspace(workspace).first(8), context),
               std::invalid_argument);
  EXPECT_THROW(forward(small.inputs(), {}, workspace, context), std::invalid_argument);
  EXPECT_THROW(
      forward(small.inputs(), {output.data(), nullptr, indices.data()}, workspace, context),
      std::invalid_argument);
  EXPECT_EQ(output, (std::array{0.F, 0.F}));
}

}  // namespace
}  // namespace warpgather::testing
