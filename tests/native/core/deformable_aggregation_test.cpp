// The C++ contract, and every CPU path with buffers of exact size for the sanitizers.
#include "warpgather/deformable_aggregation.h"

#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <vector>

#include "drawing.h"

namespace warpgather::testing {
namespace {

namespace aggregation = deformable_aggregation;

struct Case {
  DenseTensor features;
  DenseTensor shapes;
  DenseTensor locations;
  DenseTensor weights;
  DenseTensor grad_output;

  [[nodiscard]] aggregation::Inputs inputs() const {
    return {features.view(), shapes.view(), std::nullopt, locations.view(), weights.view()};
  }

  // The output and the gradients. Results and workspaces start out as `filler` bytes.
  [[nodiscard]] std::array<DenseTensor, 4> run(const CpuContext& context, std::byte filler) const {
    std::array results{grad_output.filled_twin(filler), features.filled_twin(filler),
                       locations.filled_twin(filler), weights.filled_twin(filler)};
    std::vector workspace(forward_workspace_bytes(inputs(), context), filler);
    forward(inputs(), results[0].data(), workspace, context);
    const aggregation::Gradients gradients{results[1].data(), results[2].data(), results[3].data()};
    std::vector other(backward_workspace_bytes(inputs(), gradients, context), filler);
    backward(inputs(), grad_output.view(), gradients, other, context);
    return results;
  }
};

// Two cameras with the maps {{1, 2}, {3, 4}} and {{5}}. The first sees the point, at x = 0.25 and
// y = 0.5 in pixels, with weight 2.
Case small_case() {
  Case small{{DType::float32, {1, 5, 1}},
             {DType::int32, {2, 1, 2}},
             {DType::float32, {1, 1, 1, 2, 2}},
             {DType::float32, {1, 1, 1, 2, 1, 1}},
             {DType::float32, {1, 1, 1}}};
  small.features.set(0, std::array{1.F, 2.F, 3.F, 4.F, 5.F});
  small.shapes.set(0, std::array{2, 2, 1, 1});
  small.locations.set(0, std::array{0.375F, 0.5F, 1.F, 0.5F});
  small.weights.set(0, std::array{2.F, 7.F});
  small.grad_output.set(0, 1.F);
  return small;
}

Case random_case(int seed) {
  Drawing draw(seed);
  const auto dtype = static_cast<DType>(draw(0, 3));
  const int64_t batch = draw.rarely_zero(3), anchors = draw.rarely_zero(12);
  const int64_t points = draw.rarely_zero(30), cameras = draw.rarely_zero(4);
  const int64_t scales = draw.rarely_zero(3), groups = draw(1, 4);
  const int64_t channels = groups * draw.rarely_zero(70);
  DenseTensor shapes(DType::int64, {cameras, scales, 2});
  const int64_t pixels = draw.fill_shapes(shapes);
  return {draw.tensor(dtype, {batch, pixels, channels}), shapes,
          draw.tensor(draw.beside(dtype), {batch, anchors, points, cameras, 2}, true),
          draw.tensor(draw.beside(dtype), {batch, anchors, points, cameras, scales, groups}),
          draw.tensor(dtype, {batch, anchors, channels})};
}

using Aggregation = EachIsa;

TEST_P(Aggregation, GivesAKnownAnswer) {
  const auto [output, grad_features, grad_locations, grad_weights] =
      small_case().run({}, std::byte{0xff});
  EXPECT_EQ(output.get<float>(0), 4.5F);
  EXPECT_EQ((grad_features.get<std::array<float, 5>>(0)),
            (std::array{0.75F, 0.25F, 0.75F, 0.25F, 0.F}));
  EXPECT_EQ((grad_locations.get<std::array<float, 4>>(0)), (std::array{4.F, 8.F, 0.F, 0.F}));
  EXPECT_EQ((grad_weights.get<std::array<float, 2>>(0)), (std::array{2.25F, 0.F}));
}

TEST_P(Aggregation, AddsToTheFeaturesGradientIfAsked) {
  const Case small = small_case();
  std::array sums{1.F, 2.F, 3.F, 4.F, 5.F};
  const aggregation::Gradients gradients{.features = sums.data(), .adds_to_features = true};
  std::vector<std::byte> workspace(
      backward_workspace_bytes(small.inputs(), gradients, CpuContext{}));
  backward(small.inputs(), small.grad_output.view(), gradients, workspace, CpuContext{});
  EXPECT_EQ(sums, (std::array{1.75F, 2.25F, 3.75F, 4.25F, 5.F}));
}

TEST_P(Aggregation, ResultsDependOnNeitherThreadsNorWhatMemoryHeld) {
  for (int seed = 0; seed < 300; ++seed) {
    const Case drawn = random_case(seed);
    const CpuContext threaded{.threads = 2 + seed % 7, .parallel_for = on_new_threads};
    ASSERT_TRUE(drawn.run({}, std::byte{0xff}) == drawn.run(threaded, std::byte{0x11}))
        << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Core, Aggregation, ::testing::Values("baseline", "avx2", "avx512"));

TEST(AggregationArguments, AreRefusedBeforeAnythingIsWritten) {
  const Case small = small_case();
  const CpuContext context;
  std::vector<std::byte> workspace(forward_workspace_bytes(small.inputs(), context));
  float output = -1;
  EXPECT_THROW(forward(small.inputs(), &output, Workspace(workspace).first(8), context),
               std::invalid_argument);
  EXPECT_THROW(forward(small.inputs(), nullptr, workspace, context), std::invalid_argument);
  const std::array<int64_t, 3> strides{10, 2, 1};
  aggregation::Inputs strided = small.inputs();
  strided.features.strides = strides;
  EXPECT_THROW(forward(strided, &output, workspace, context), std::invalid_argument);
  EXPECT_EQ(output, -1);
}

}  // namespace
}  // namespace warpgather::testing
