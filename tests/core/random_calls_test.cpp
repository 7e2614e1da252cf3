// The fuzzer's trials on seeded bytes, which needs no libFuzzer.
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "drawing.h"
#include "operators.h"

namespace warpgather::testing {
namespace {

class RandomCalls : public EachIsa {};

TEST_P(RandomCalls, SucceedOrAreRefused) {
  std::array<int, fuzzing::kOperators> ran{};
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::array<uint8_t, 512> bytes{};
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
    fuzzing::Outcome outcome{};
    ASSERT_NO_THROW(outcome = fuzzing::try_operator(bytes));
    ran.at(outcome.op) += outcome.ran_backward ? 1 : 0;
  }
  for (const int count : ran) EXPECT_GT(count, 20);
}

INSTANTIATE_TEST_SUITE_P(Core, RandomCalls, ::testing::Values("baseline", "avx2", "avx512"));

}  // namespace
}  // namespace warpgather::testing
