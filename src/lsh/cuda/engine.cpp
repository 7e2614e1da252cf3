// The engine on CUDA: it lays out the workspace and queues the kernels, for some entries at a time.
#include <algorithm>
#include <optional>
#include <utility>

#include "core/arena.h"
#include "lsh/cuda/kernels.h"
#include "lsh/engine.h"

namespace warpgather::lsh {
namespace {

Rows dense_rows(const void* data, DType dtype, int32_t channels, int64_t entry_stride,
                int64_t token_stride) {
  return {.data = data,
          .dtype = dtype,
          .channels = channels,
          .batch_stride = entry_stride,
          .token_stride = token_stride};
}

class BucketFinder {
 public:
  BucketFinder(const Problem& problem, Arena& arena)
      : buckets{.ids = arena.take<int32_t>(int64_t{problem.entries} * problem.hashes *
                                           problem.all_tokens()),
                .count = bucket_count(problem),
                .hashes = problem.hashes,
                .queries = problem.parties[kQueries].tokens,
                .tokens = problem.all_tokens()},
        renumbers_(buckets.count < problem.capacity),
        hash_scratch_(arena.take<float>(hash_scratch_size(problem))),
        renumber_scratch_(arena.take<uint64_t>(renumbers_ ? renumber_scratch_size(problem) : 0)) {}

  void run(const Problem& problem, cudaStream_t stream) const {
    if (problem.is_hashed()) {
      const int64_t entry_stride = int64_t{buckets.hashes} * buckets.tokens;
      launch_hash(problem,
                  {{by_hash(buckets.ids, buckets.tokens),
                    by_hash(buckets.ids + buckets.queries, buckets.tokens)},
                   {entry_stride, entry_stride}},
                  hash_scratch_, stream);
    } else {
      launch_read_codes(problem, buckets, stream);
    }
    if (renumbers_) launch_renumber(problem, buckets, renumber_scratch_, stream);
  }

  const Buckets buckets;

 private:
  bool renumbers_;
  float* hash_scratch_;
  uint64_t* renumber_scratch_;
};

// The weighted sums.
class PairSums {
 public:
  PairSums(const Problem& problem, const Buckets& buckets, bool repeatable, int64_t shared,
           Arena& arena)
      : buckets_(buckets), real_(problem.real), shared_(shared) {
    const PairPlan plan = pair_plan(problem, repeatable, shared);
    const SortPlan sort = sort_plan(buckets.count, shared);
    const int64_t tasks = int64_t{problem.entries} * problem.hashes;
    const auto width = [&](int32_t channels) {
      return static_cast<int32_t>(round_up(std::max(channels, 1), plan.width));
    };
    const auto rows = [&](int64_t count, int32_t channels) {
      return arena.take<std::byte>(problem.entries * count * width(channels) * size_of(real_));
    };
    const bool to_queries = problem.parties[kQueries].weighted.wanted;
    const bool to_keys = problem.parties[kKeys].weighted.wanted;
    const int32_t first_receiver = to_queries ? 0 : buckets.queries;
    const int32_t receivers = (to_keys ? buckets.tokens : buckets.queries) - first_receiver;
    pairs_ = {
        .plan = plan,
        .counters = arena.take<int32_t>(sort.is_shared ? 0 : tasks * sort.counters(buckets.count)),
        .order = arena.take<Member>(tasks * buckets.tokens),
        .matches = arena.take<Match>(tasks * (plan.most_matches + 1)),
        .stages = arena.take<Stage>(tasks * plan.most_stages),
        .stage_counts = arena.take<int32_t>(tasks),
        .weight_width = width(problem.weight_channels()),
        .value_width = width(problem.value_channels()),
        .first_receiver = first_receiver,
        .receivers = receivers,
        .exponents = arena.take<Exponents>(int64_t{problem.entries} * buckets.tokens),
        .weights = rows(buckets.tokens, problem.weight_channels()),
        .values = rows(buckets.tokens, problem.value_channels()),
        .sums = rows(int64_t{plan.planes} * receivers, problem.value_channels())};
  }

  // Also leaves the queries' weights, after their step, in `query_weights` if that has data.
  void run(const Problem& problem, const DenseRows& query_weights, cudaStream_t stream) const {
    const int64_t entry_sums = int64_t{pairs_.receivers} * pairs_.value_width;
    const int64_t plane_sums = problem.entries * entry_sums;
    clear_async(pairs_.exponents, int64_t{sizeof(Exponents)} * problem.entries * buckets_.tokens,
                stream);
    for (const int side : {kQueries, kKeys}) {
      const Party& party = problem.parties[side];
      const auto pack = [&](const Operand& operand, std::byte* rows, int64_t width,
                            int8_t& exponent, bool has_lows, const DenseRows& copy) {
        const DenseRows packed{rows + buckets_.first(side) * width * size_of(real_), real_,
                               static_cast<int32_t>(width), buckets_.tokens * width};
        if (real_ == DType::float64)
          return launch_pack(problem, party, operand, packed, {}, stream);
        launch_pack(problem, party, operand, copy,
                    {packed, pairs_.plan.width, buckets_.tokens, &exponent, has_lows}, stream);
      };
      Exponents& first = pairs_.exponents[buckets_.first(side)];
      pack(party.weights, pairs_.weights, pairs_.weight_width, first.weights,
           side == kQueries || !pairs_.plan.has_short_keys,
           side == kQueries ? query_weights : DenseRows{});
      if (!problem.parties[1 - side].weighted.wanted) continue;
      pack(party.values, pairs_.values, pairs_.value_width, first.values, true, {});
    }
    launch_stages(problem, buckets_, pairs_, pairs_.plan.planes * plane_sums * size_of(real_),
                  shared_, stream);
    launch_pair_sums(problem, buckets_, pairs_, stream);
    for (const int side : {kQueries, kKeys}) {
      const Party& party = problem.parties[side];
      if (!party.weighted.wanted) continue;
      const int64_t first =
          int64_t{buckets_.first(side) - pairs_.first_receiver} * pairs_.value_width;
      Vec4Rows sums = vec4s_of(dense_rows(pairs_.sums + first * size_of(real_), real_,
                                          party.weighted.channels, entry_sums, pairs_.value_width));
      sums.planes = pairs_.plan.planes;
      sums.plane_stride = plane_sums;
      launch_finish(problem, party, sums, party.weighted, stream);
    }
  }

 private:
  Buckets buckets_;
  DType real_;
  int64_t shared_;
  Pairs pairs_{};
};

// The plain sum, where its tables fit in shared memory.
class TableSums {
 public:
  TableSums(const Problem& problem, const Buckets& buckets, int side, const TablePlan& plan,
            int64_t shared, Arena& arena)
      : buckets_(buckets), shared_(shared) {
    const int64_t groups = int64_t{problem.entries} * plan.groups;
    const int64_t receivers = buckets.size(side);
    const int32_t width = plan.slices * plan.slice_vec4s * kVec4Size;
    tables_ = {
        .plan = plan,
        .side = side,
        .terms = arena.take<uint32_t>(groups * plan.chunks * plan.run * plan.runs()),
        .lookups = arena.take<uint16_t>(groups * plan.bundles() * receivers * plan.bundle_hashes()),
        .sums = arena.take<float>(receivers * width * problem.entries * plan.planes)};
    if (problem.parties[1 - side].weights.step.kind == Step::copy) return;
    const int64_t entry_stride = int64_t{buckets.size(1 - side)} * width;
    stepped_ = {arena.take<float>(problem.entries * entry_stride), DType::float32, width,
                entry_stride};
  }

  // Where the weights must be before `run`, if they have a step.
  [[nodiscard]] const DenseRows& stepped() const { return stepped_; }

  void run(const Problem& problem, cudaStream_t stream) const {
    const Party& receiver = problem.parties[tables_.side];
    const int32_t slice_channels = tables_.plan.slice_vec4s * kVec4Size;
    const int32_t width = tables_.plan.slices * slice_channels;
    const Rows rows = stepped_.data == nullptr ? problem.parties[1 - tables_.side].weights.rows
                                               : dense_rows(stepped_.data, stepped_.dtype, width,
                                                            stepped_.entry_stride, width);
    launch_table_lists(problem, buckets_, tables_, shared_, stream);
    launch_table_sums(problem, buckets_, tables_, rows, stream);
    const int64_t entry_sums = int64_t{receiver.tokens} * width;
    launch_finish(
        problem, receiver,
        {.rows = dense_rows(tables_.sums, DType::float32, width, entry_sums, slice_channels),
         .slice_stride = int64_t{receiver.tokens} * slice_channels,
         .slice_shift = tables_.plan.slice_vec4s / 2,
         .is_aligned = true,
         .planes = tables_.plan.planes,
         .plane_stride = problem.entries * entry_sums},
        receiver.plain, stream);
  }

 private:
  Buckets buckets_;
  int64_t shared_;
  Tables tables_{};
  DenseRows stepped_{};
};

// A plain sum is a weighted one in which every weight is 1.
Problem plain_as_weighted(Problem problem) {
  for (Party& party : problem.parties) {
    party.values = party.weights;
    party.weights = {.rows = {.dtype = problem.real, .channels = 1}, .step = {Step::one}};
    party.weighted = std::exchange(party.plain, {});
  }
  return problem;
}

// The workspace and the plans for a problem's entries, or for fewer.
class Partition {
 public:
  Partition(const Problem& problem, const CudaContext& context, Workspace workspace = {})
      : stream_(context.stream), arena_(workspace.data()), finder_(problem, arena_) {
    const Buckets& buckets = finder_.buckets;
    const int64_t shared = shared_budget(context);
    if (problem.wants_weighted()) {
      weighted_.emplace(problem, buckets, context.repeatable, shared, arena_);
    }
    if (!problem.wants_plain()) return;
    const int side = problem.parties[kQueries].plain.wanted ? kQueries : kKeys;
    if (const auto plan = table_plan(problem, side, shared)) {
      tables_.emplace(problem, buckets, side, *plan, shared, arena_);
    } else {
      plain_.emplace(plain_as_weighted(problem), buckets, true, shared, arena_);
    }
  }

  [[nodiscard]] size_t bytes() const { return arena_.bytes_needed(); }

  void run(const Problem& problem) const {
    finder_.run(problem, stream_);
    // Only the output's gradient, which is the queries' weights, has a step before a plain sum.
    const DenseRows stepped = tables_ ? tables_->stepped() : DenseRows{};
    const Party& queries = problem.parties[kQueries];
    if (weighted_) {
      weighted_->run(problem, stepped, stream_);
    } else if (stepped.data != nullptr) {
      launch_pack(problem, queries, queries.weights, stepped, {}, stream_);
    }
    if (tables_) tables_->run(problem, stream_);
    if (plain_) plain_->run(plain_as_weighted(problem), {}, stream_);
  }

 private:
  cudaStream_t stream_;
  Arena arena_;
  BucketFinder finder_;
  std::optional<PairSums> weighted_;
  std::optional<TableSums> tables_;
  std::optional<PairSums> plain_;
};

struct Plan {
  Problem first;  // The entries that are worked on at once.
  size_t bytes;
};

Plan plan_of(const Problem& problem, const CudaContext& context) {
  const size_t all_bytes = Partition(problem, context).bytes();
  const Problem first = part_of(problem, 0, entries_per_partition(problem, all_bytes));
  return {first, first.entries == problem.entries ? all_bytes : Partition(first, context).bytes()};
}

}  // namespace

size_t hash_workspace_bytes(const Problem& problem, const CudaContext& /*context*/) {
  Arena arena;
  arena.take<float>(hash_scratch_size(problem));
  return arena.bytes_needed();
}

void hash(const Problem& problem, const Codes& codes, Workspace workspace,
          const CudaContext& context) {
  check_current_device(problem.check, problem.device);
  const int64_t hashes = problem.hashes;
  launch_hash(problem,
              {{by_token(codes.query, problem.hashes), by_token(codes.key, problem.hashes)},
               {hashes * problem.parties[kQueries].tokens, hashes * problem.parties[kKeys].tokens}},
              Arena(workspace.data()).take<float>(0), context.stream);
}

size_t sum_workspace_bytes(const Problem& problem, const CudaContext& context) {
  return plan_of(problem, context).bytes;
}

void sum(const Problem& problem, const WorkspaceAllocator& allocate, const CudaContext& context) {
  check_current_device(problem.check, problem.device);
  if (problem.is_empty()) {
    return for_each_result(
        problem, [&](void* data, int64_t bytes) { clear_async(data, bytes, context.stream); });
  }
  const auto [first, bytes] = plan_of(problem, context);
  const Partition partition(first, context, problem.check.workspace(allocate, bytes));
  for (int32_t done = 0; done < problem.entries;) {
    const int32_t count = std::min(first.entries, problem.entries - done);
    partition.run(part_of(problem, done, count));
    done += count;
  }
}

}  // namespace warpgather::lsh
