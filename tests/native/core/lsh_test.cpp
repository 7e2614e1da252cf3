// The C++ contract, and every CPU path with buffers of exact size for the sanitizers.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <vector>

#include "drawing.h"
#include "warpgather/lsh_attention.h"

namespace warpgather::testing {
namespace {

constexpr std::byte kFiller{0xff};

DenseTensor integers(Drawing& draw, std::vector<int64_t> sizes, int64_t least, int64_t most) {
  DenseTensor result(DType::int32, std::move(sizes));
  for (int64_t i = 0; i < result.count(); ++i)
    result.set(i, static_cast<int32_t>(draw(least, most)));
  return result;
}

// Runs one forward call, in a workspace that starts out as `filler` bytes.
template <class Inputs, class Outputs>
void run_forward(const Inputs& inputs, const Outputs& outputs, const CpuContext& context,
                 std::byte filler) {
  std::vector workspace(forward_workspace_bytes(inputs, context), filler);
  forward(inputs, outputs, workspace, context);
}

// All five results of the attention, and all four of the primitives, on drawn inputs.
std::vector<DenseTensor> random_results(int seed, const CpuContext& context, std::byte filler) {
  Drawing draw(seed);
  const auto dtype = static_cast<DType>(draw(0, 3));
  const int64_t batch = draw.rarely_zero(3), channels = draw.rarely_zero(70);
  const int64_t most_tokens = draw(0, 5) == 0 ? 400 : 40;
  const int64_t queries = draw.rarely_zero(most_tokens), keys = draw.rarely_zero(most_tokens);
  const int64_t value_channels = draw.rarely_zero(70), hashes = draw(1, 9);
  const int64_t bits = draw(0, 2) == 0 ? draw(1, 30) : draw(1, 3);
  const auto width = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(channels, 32)));
  const DenseTensor signs =
      integers(draw, {batch, 3, (hashes - 1) / (width / bits) + 1, width}, -1, 2);
  const DenseTensor query = draw.tensor(draw.beside(dtype), {batch, queries, channels});
  const DenseTensor key = draw.tensor(draw.beside(dtype), {batch, keys, channels});
  const DenseTensor value = draw.tensor(dtype, {batch, keys, value_channels});
  const DenseTensor grad_output = draw.tensor(dtype, {batch, queries, value_channels});
  const DenseTensor query_mask = integers(draw, {batch, queries}, 0, 9);
  const DenseTensor key_mask = integers(draw, {batch, keys}, 0, 9);
  const lsh::Masks masks{query_mask.view(), key_mask.view()};
  const lsh::Hashing hashing{hashes, bits, signs.view()};

  const DenseTensor sums(dtype == DType::float64 ? dtype : DType::float32,
                         {batch, queries, value_channels});
  const DenseTensor query_codes = integers(draw, {batch, queries, hashes}, -1, 5);
  const DenseTensor key_codes = integers(draw, {batch, keys, hashes}, -1, 5);
  std::vector<DenseTensor> results;
  for (const DenseTensor* like : {&grad_output, &sums, &query, &key, &value, &query_codes,
                                  &key_codes, &grad_output, &grad_output}) {
    results.push_back(like->filled_twin(filler));
  }

  const lsh_attention::Inputs inputs{query.view(), key.view(),      value.view(),     masks,
                                     hashing,      draw(0, 1) == 0, results[1].view()};
  run_forward(inputs, lsh_attention::Outputs{results[0].data(), results[1].data()}, context,
              filler);
  const lsh_attention::Gradients gradients{results[2].data(), results[3].data(), results[4].data()};
  std::vector workspace(backward_workspace_bytes(inputs, gradients, context), filler);
  backward(inputs, grad_output.view(), gradients, workspace, context);

  const DenseTensor wild_query = draw.tensor(dtype, {batch, queries, width}, true);
  const DenseTensor wild_key = draw.tensor(dtype, {batch, keys, width}, true);
  run_forward(lsh::HashInputs{wild_query.view(), wild_key.view(), masks, hashing},
              lsh::Codes{static_cast<int32_t*>(results[5].data()),
                         static_cast<int32_t*>(results[6].data())},
              context, filler);
  lsh::CumulationInputs sum{query_codes.view(),       key_codes.view(), value.view(), {}, {}, masks,
                            int64_t{1} << draw(0, 31)};
  run_forward(sum, results[7].data(), context, filler);
  sum.query_weight = query.view();
  sum.key_weight = key.view();
  run_forward(sum, results[8].data(), context, filler);
  return results;
}

// One query, which collides with the first key in both hashes and with the second in one.
struct SmallSum {
  DenseTensor query_codes{DType::int32, {1, 1, 2}};
  DenseTensor key_codes{DType::int32, {1, 2, 2}};
  DenseTensor value{DType::float32, {1, 2, 1}};

  SmallSum() {
    query_codes.set(0, std::array{3, 7});
    key_codes.set(0, std::array{3, 7, 4, 7});
    value.set(0, std::array{1.F, 10.F});
  }

  [[nodiscard]] lsh::CumulationInputs inputs() const {
    return {query_codes.view(), key_codes.view(), value.view(), {}, {}, {}};
  }
};

using Lsh = EachIsa;

TEST_P(Lsh, GivesAKnownSum) {
  float output = 0;
  run_forward(SmallSum().inputs(), &output, {}, kFiller);
  EXPECT_EQ(output, 6.F);
}

TEST_P(Lsh, ResultsDependOnNeitherThreadsNorWhatMemoryHeld) {
  for (int seed = 0; seed < 200; ++seed) {
    const CpuContext threaded{.threads = 2 + seed % 7, .parallel_for = on_new_threads};
    ASSERT_TRUE(random_results(seed, {}, kFiller) ==
                random_results(seed, threaded, std::byte{0x11}))
        << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Core, Lsh, ::testing::Values("baseline", "avx2", "avx512"));

TEST(LshArguments, AreRefusedBeforeAnythingIsWritten) {
  const SmallSum small;
  const CpuContext context;
  std::vector<std::byte> workspace(forward_workspace_bytes(small.inputs(), context));
  float output = -1;
  EXPECT_THROW(forward(small.inputs(), &output, Workspace(workspace).first(8), context),
               std::invalid_argument);
  EXPECT_THROW(forward(small.inputs(), nullptr, workspace, context), std::invalid_argument);
  lsh::CumulationInputs one_weight = small.inputs();
  one_weight.key_weight = small.value.view();
  EXPECT_THROW(forward(one_weight, &output, workspace, context), std::invalid_argument);
  EXPECT_EQ(output, -1);
}

}  // namespace
}  // namespace warpgather::testing
