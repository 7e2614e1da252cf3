#include "lsh/cuda/tuning.h"

#include <algorithm>
#include <bit>

#include "cuda/overrides.h"
#include "cuda/runtime.h"

namespace warpgather::lsh {
namespace {

constexpr int64_t kKilobyte = 1024;
constexpr int64_t kMegabyte = 1024 * kKilobyte;
constexpr int32_t kSharedCounters = 8192;

int32_t narrowed(int64_t count) {
  return static_cast<int32_t>(count);
}

// The largest power of two that is at most `count`, or 0.
int64_t floor_of_two(int64_t count) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(count));
}

}  // namespace

int64_t shared_budget(const CudaContext& context) {
  const int forced = overrides_of(context).lsh_shared_bytes;
  return forced > 0 ? std::min(forced, shared_memory_limit()) : shared_memory_limit();
}

int32_t bucket_count(const Problem& problem) {
  const int64_t keys = problem.parties[kKeys].tokens;
  return narrowed(problem.capacity <= std::max<int64_t>(2 * keys, 512) ? problem.capacity : keys);
}

SortPlan sort_plan(int32_t buckets, int64_t shared) {
  const SortPlan in_shared{.warps = std::min(kSharedCounters / buckets, kSortThreads / kWarpSize),
                           .is_shared = true};
  const int64_t bytes = in_shared.counters(buckets) * size_of(DType::int32);
  const bool fits = in_shared.warps > 0 && bytes <= shared - kStaticSharedBytes;
  return fits ? in_shared : SortPlan{.warps = 4, .is_shared = false};
}

std::optional<TablePlan> table_plan(const Problem& problem, int side, int64_t shared) {
  if (problem.real != DType::float32) return {};
  const Party& giver = problem.parties[1 - side];
  const int64_t processors = multiprocessors();
  const int64_t buckets = bucket_count(problem);
  const int64_t vec4s = ceil_div(problem.weight_channels(), kVec4Size);
  constexpr int64_t kSumBytes = kVec4Size * sizeof(float);
  const int64_t stored_bytes = giver.weights.step.kind == Step::copy
                                   ? kVec4Size * size_of(giver.weights.rows.dtype)
                                   : kSumBytes;
  const int64_t most_tokens =
      std::min<int64_t>(kMostChunkTokens, floor_of_two(shared / 3 / kSumBytes));
  const int64_t chunk_tokens = ceil_div(giver.tokens, ceil_div(giver.tokens, most_tokens));
  const auto tables_that_fit = [&](int64_t slice_vec4s) {
    constexpr int64_t kCarryBytes = 12 * kKilobyte;
    const int64_t left = shared - kCarryBytes - chunk_tokens * slice_vec4s * stored_bytes;
    return floor_of_two(std::max<int64_t>(left, 0) / (buckets * slice_vec4s * kSumBytes));
  };
  if (buckets > kSharedCounters || tables_that_fit(1) == 0) return {};

  // Two threads on a row have fewer bank conflicts, if a whole bundle of tables still fits. There
  // are more groups then, and each would read several chunks again.
  const int64_t slice_vec4s =
      vec4s > 1 && chunk_tokens == giver.tokens && tables_that_fit(2) >= kBankVec4s / 2 ? 2 : 1;
  const int64_t slices = ceil_div(vec4s, slice_vec4s);
  int64_t group_hashes =
      std::min({tables_that_fit(slice_vec4s), floor_of_two(2 * problem.hashes - 1),
                2 * kBankVec4s / slice_vec4s});
  while (group_hashes > 2 &&
         2 * slices * problem.entries * ceil_div(problem.hashes, group_hashes) <= processors) {
    group_hashes /= 2;
  }
  const int64_t groups = ceil_div(problem.hashes, group_hashes);
  // More planes fill the last wave of blocks better, but each has to be written and read.
  const auto cost = [&](int64_t planes) {
    return ceil_div(problem.entries * slices * planes, processors) *
           (4 * ceil_div(groups, planes) + 1);
  };
  int64_t planes = 1;
  for (int64_t more = 2; more <= std::min<int64_t>(groups, 16); ++more) {
    if (10 * cost(more) < 9 * cost(planes)) planes = more;
  }
  return TablePlan{.slice_vec4s = narrowed(slice_vec4s),
                   .slices = narrowed(slices),
                   .group_hashes = narrowed(group_hashes),
                   .groups = narrowed(groups),
                   .chunk_tokens = narrowed(chunk_tokens),
                   .chunks = narrowed(ceil_div(giver.tokens, chunk_tokens)),
                   .run = narrowed(round_up(
                       ceil_div(chunk_tokens * slice_vec4s * group_hashes, kTableThreads), 4)),
                   .planes = narrowed(planes)};
}

PairPlan pair_plan(const Problem& problem, bool repeatable, int64_t shared) {
  const bool is_wide = problem.real == DType::float32 &&
                       std::max(problem.weight_channels(), problem.value_channels()) > 32;
  const int32_t width = is_wide ? 64 : 32;
  const int64_t row_bytes = 2 * width * size_of(problem.real);
  const int32_t stage_rows = narrowed(
      std::clamp<int64_t>((shared / 3 - 3 * kKilobyte) / row_bytes / 8 * 8, 64, kPairThreads));
  const int64_t tokens = problem.all_tokens();
  const int64_t most_matches = std::min(
      {bucket_count(problem), problem.parties[kQueries].tokens, problem.parties[kKeys].tokens});

  // Tokens are in one bucket of each hash, so a hash that has a plane to itself adds in order.
  const int64_t plane_bytes =
      problem.entries * tokens * size_of(problem.real) * round_up(problem.value_channels(), width);
  const int32_t planes =
      repeatable ? narrowed(std::clamp<int64_t>(32 * kMegabyte / plane_bytes, 1, problem.hashes))
                 : 1;
  const int32_t launch_hashes = repeatable ? planes : problem.hashes;
  // Few stages for each block keep few entries in flight, whose rows then stay in the L2 cache.
  const int64_t stages = ceil_div(tokens, stage_rows * 7 / 8);
  const int64_t stages_each =
      std::clamp<int64_t>(stages * problem.entries * launch_hashes / (8 * multiprocessors()), 1, 8);
  const Operand& key_weights = problem.parties[kKeys].weights;
  return {.width = width,
          .stage_rows = stage_rows,
          .most_matches = narrowed(most_matches),
          // Two stages in a row of a sorting warp's would not have fitted in one.
          .most_stages =
              narrowed(std::min(most_matches, 2 * tokens / stage_rows + kSortThreads / kWarpSize)),
          .blocks = narrowed(ceil_div(stages, stages_each)),
          .launch_hashes = launch_hashes,
          .planes = planes,
          .has_short_keys =
              key_weights.step.kind == Step::copy && size_of(key_weights.rows.dtype) == 2};
}

int32_t entries_per_partition(const Problem& problem, size_t bytes_for_all) {
  const int64_t partitions = ceil_div(static_cast<int64_t>(bytes_for_all), 1024 * kMegabyte);
  return narrowed(ceil_div(problem.entries, partitions));
}

}  // namespace warpgather::lsh
