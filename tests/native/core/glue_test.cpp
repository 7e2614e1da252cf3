// The kernels around the operators, with buffers of exact size for the sanitizers.
#include <gtest/gtest.h>

#include <vector>

#include "drawing.h"
#include "glue/anchor_softmax.h"
#include "glue/map_copy.h"
#include "glue/masked_rows.h"

namespace warpgather::testing {
namespace {

const CpuContext& threads() {
  static const CpuContext context{.threads = 3, .parallel_for = on_new_threads};
  return context;
}

TEST(MapCopy, ToRowsAndBackChangesNothing) {
  for (int seed = 0; seed < 40; ++seed) {
    Drawing draw(seed);
    const auto dtype = static_cast<DType>(draw(1, 3));
    const int64_t cameras = draw(1, 2), channels = draw(1, 140), pixels = draw(1, 140);
    DenseTensor maps = draw.tensor(dtype, {2, cameras, channels, pixels});
    DenseTensor table = maps.filled_twin({}), back = maps.filled_twin({});
    const int64_t map = channels * pixels;
    const auto copy = [&](glue::MapView source, glue::MapView target) {
      const std::array copies{glue::MapCopy{source, target, 2, cameras, channels, pixels}};
      glue::copy_maps(copies, 1 << static_cast<int>(dtype), threads());
    };
    const glue::MapView rows{table.data(), cameras * map, map, 1, channels};
    copy({maps.data(), cameras * map, map, pixels, 1}, rows);
    copy(rows, {back.data(), cameras * map, map, pixels, 1});
    ASSERT_TRUE(back == maps) << "seed " << seed;
  }
}

using AnchorSoftmax = EachIsa;

TEST_P(AnchorSoftmax, WeightsSumToOneAndGradientsToZero) {
  for (int seed = 0; seed < 40; ++seed) {
    Drawing draw(seed);
    const int64_t points = draw(1, 60), groups = draw(1, 19), samples = points * 6;
    DenseTensor logits = draw.tensor(DType::float32, {2, samples, groups});
    DenseTensor weights = logits.filled_twin({}), gradients = logits.filled_twin({});
    const auto view = [&](DenseTensor& tensor) {
      return glue::SampleView{tensor.data(),   0, samples * groups, groups, 2 * points * groups,
                              points * groups, 1};
    };
    glue::AnchorSoftmax softmax{view(logits),  {}, {}, weights.data(), 1, 2, points, 3, 2, groups,
                                DType::float32};
    run(softmax, threads());
    softmax.grad_logits = view(gradients);
    run(softmax, threads());
    const auto sum = [&](const DenseTensor& tensor) {
      double total = 0;
      for (int64_t i = samples; i < 2 * samples; ++i)
        total += tensor.get<float>((i + 1) * groups - 1);
      return total;
    };
    ASSERT_NEAR(sum(weights), 1, 1e-5);
    ASSERT_NEAR(sum(gradients), 0, 1e-6);
  }
}

INSTANTIATE_TEST_SUITE_P(Core, AnchorSoftmax, ::testing::Values("baseline", "avx2", "avx512"));

TEST(MaskedRows, ZeroesOnlyThePadding) {
  const std::vector<uint8_t> mask{1, 0, 1};
  for (const bool marks_padding : {false, true}) {
    std::vector<float> rows{1, 2, 3, 4, 5, 6};
    glue::run({reinterpret_cast<std::byte*>(rows.data()), mask.data(), 3, 8, marks_padding},
              threads());
    EXPECT_EQ(rows, marks_padding ? (std::vector<float>{0, 0, 3, 4, 0, 0})
                                  : (std::vector<float>{1, 2, 0, 0, 5, 6}));
  }
}

}  // namespace
}  // namespace warpgather::testing
