// The C interface with too little memory, from many threads at once, and with random arguments.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <latch>
#include <new>
#include <random>

#include "c_calls.h"
#include "operators.h"

namespace {

// Negative means no limit.
thread_local int allocations_left = -1;

}  // namespace

// These replace the C library's too. GCC takes them for a mismatch if it sees inside.
[[gnu::noinline]] void* operator new(size_t bytes) {
  if (allocations_left == 0) throw std::bad_alloc();
  if (allocations_left > 0) --allocations_left;
  void* memory = std::malloc(bytes == 0 ? 1 : bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}

[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace warpgather::testing {
namespace {

using Run = std::function<void(const Pass&)>;
using Operator = std::function<Tensors(const Run&)>;

template <class... Calls>
std::vector<Operator> operators_of() {
  return {[call = Calls()](const Run& run) { return results_of(call, run); }...};
}

std::vector<Operator> all_operators() {
  return operators_of<MsDeformAttnCall, GeometricKernelAttnCall, DcnCall, DeformableAggregationCall,
                      LshAttentionCall, MaxPool2dCall>();
}

// An exception could not cross a pool that is written in C, and here it ends the program.
void in_turn(void* /*pool*/, int32_t count, warpgather_task task, void* closure) noexcept {
  for (int32_t index = 0; index < count; ++index) task(closure, index);
}

void run_serially(const Pass& pass) {
  auto context = blank<warpgather_context>();
  ASSERT_EQ(pass(&context, &context.workspace_bytes), WARPGATHER_OK);
  std::vector<std::byte> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  ASSERT_EQ(pass(&context, nullptr), WARPGATHER_OK);
}

// Lets one allocation more succeed each time, until the pass does. Gives the number of failures.
int failures_before_success(const Pass& pass, const warpgather_context& context, size_t* bytes) {
  for (int allowed = 0;; ++allowed) {
    allocations_left = allowed;
    const warpgather_status status = pass(&context, bytes);
    allocations_left = -1;
    if (status == WARPGATHER_OK) return allowed;
    EXPECT_STREQ(warpgather_last_error(), "warpgather: the host is out of memory");
    EXPECT_EQ(status, WARPGATHER_OUT_OF_MEMORY);
    if (status != WARPGATHER_OUT_OF_MEMORY) return allowed;
  }
}

TEST(Robustness, EveryFailedAllocationIsAStatusAndTheNextCallWorks) {
  for (const Operator& op : all_operators()) {
    int failures = 0;
    const Tensors got = op([&](const Pass& pass) {
      auto context = blank<warpgather_context>();
      context.threads = 3;
      context.parallel_for = in_turn;
      failures += failures_before_success(pass, context, &context.workspace_bytes);
      std::vector<std::byte> workspace(context.workspace_bytes);
      context.workspace = workspace.data();
      failures += failures_before_success(pass, context, nullptr);
    });
    EXPECT_GT(failures, 0);
    EXPECT_TRUE(got == op(run_serially));
  }
}

TEST(Robustness, EightThreadsAtOnceAgreeWithOne) {
  constexpr int kThreads = 8;
  const std::vector<Operator> operators = all_operators();
  std::vector<Tensors> want;
  want.reserve(operators.size());
  for (const Operator& op : operators) want.push_back(op(run_serially));
  std::latch start(kThreads);
  on_new_threads(kThreads, [&](int thread) {
    start.arrive_and_wait();
    for (size_t turn = 0; turn < 2 * operators.size(); ++turn) {
      const size_t index = (thread + turn) % operators.size();
      EXPECT_TRUE(operators[index](turn % 2 == 0 ? run_serially : run_on_threads) == want[index])
          << "operator " << index;
    }
  });
}

TEST(Robustness, NoMoreThan4096WorkersGetScratchMemory) {
  const MaxPool2dCall call;
  Tensors results = call.results();
  auto args = call.args(results);
  args.input.sizes[0] = INT32_MAX;
  const auto bytes_for = [&](int32_t threads) {
    auto context = blank<warpgather_context>();
    context.threads = threads;
    size_t bytes = 0;
    EXPECT_EQ(warpgather_max_pool2d_forward(&args, &context, &bytes), WARPGATHER_OK);
    return bytes;
  };
  EXPECT_LT(bytes_for(4095), bytes_for(4096));
  EXPECT_EQ(bytes_for(4096), bytes_for(INT32_MAX));
}

class RandomCalls : public EachIsa {};

// The fuzzer's trials on seeded bytes, which needs no libFuzzer.
TEST_P(RandomCalls, SucceedOrAreRefused) {
  std::array<int, fuzzing::kOperators> ran{};
  for (int seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    std::array<uint8_t, 512> bytes{};
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
    fuzzing::Outcome outcome{};
    ASSERT_NO_THROW(outcome = fuzzing::try_operator(bytes)) << "seed " << seed;
    ran.at(outcome.op) += outcome.ran_backward ? 1 : 0;
  }
  for (const int count : ran) EXPECT_GT(count, 20);
}

INSTANTIATE_TEST_SUITE_P(Core, RandomCalls, ::testing::Values("baseline", "avx2", "avx512"));

}  // namespace
}  // namespace warpgather::testing
