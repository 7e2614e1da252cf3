// The engine on the CPU: it lays out the workspace, and shares entries among the threads. Hashes
// are added one after another, and within one a token is in a single bucket, so every sum is made
// in a fixed order.
#include <algorithm>
#include <cstring>
#include <vector>

#include "core/arena.h"
#include "cpu/schedule.h"
#include "lsh/cpu/buckets.h"
#include "lsh/engine.h"

namespace warpgather::lsh {
namespace {

template <class Kernels>
const Kernels& active() {
  return dispatch_isa([]<Isa kIsa>() -> const Kernels& { return cpu_kernels<Kernels, kIsa>(); });
}

int worker_count(const Problem& problem, const CpuContext& context) {
  const double width = 16.0 + problem.hasher.width + problem.weight_channels();
  return workers_for(width * problem.entries * problem.all_tokens() * problem.hashes,
                     context.threads);
}

// A phase's units of tokens fill whole vectors, and cache lines of codes.
int64_t token_units(const Party& party) {
  return ceil_div(party.tokens, kMostLanes);
}

Run tokens_of(const Share& share, const Party& party) {
  const int64_t first = share.first * kMostLanes;
  return {static_cast<int32_t>(first),
          static_cast<int32_t>(std::min<int64_t>(share.last * kMostLanes, party.tokens) - first)};
}

int64_t hash_scratch_bytes(const Problem& problem) {
  return hash_scratch_size(problem.hasher) * size_of(DType::float32);
}

void read_codes(const Problem& problem, const Party& party, int32_t entry, Run tokens,
                const CodeTarget& target) {
  for (int32_t token = tokens.first; token < tokens.first + tokens.count; ++token) {
    const bool present = is_present(party.mask, entry, token);
    const int32_t* codes =
        static_cast<const int32_t*>(party.source.data) + party.source.offset(entry, token);
    for (int64_t hash = 0; hash < problem.hashes; ++hash) {
      const int32_t code = codes[hash * party.source.channel_stride];
      target.data[hash * target.hash_stride + token] =
          present && code >= 0 && code < problem.capacity ? code : kNoBucket;
    }
  }
}

// What is kept of an entry from one phase to the next.
struct Slot {
  Slot(const Problem& problem, Arena& arena)
      : matches(arena.take<Match>(problem.hashes * most_matches(problem))),
        match_counts(arena.take<int32_t>(problem.hashes)) {
    for (const int side : {kQueries, kKeys}) {
      const Party& own = problem.parties[side];
      const Party& other = problem.parties[1 - side];
      const auto rows = [&](bool needed, int32_t channels) -> void* {
        if (!needed) return nullptr;
        return arena.take<std::byte>(own.tokens * padded(channels) * size_of(problem.real));
      };
      order[side] = arena.take<int32_t>(int64_t{problem.hashes} * own.tokens);
      packed[side] = {.weights = rows(other.plain.wanted || problem.wants_weighted(),
                                      problem.weight_channels()),
                      .values = rows(other.weighted.wanted, problem.value_channels()),
                      .plain = rows(own.plain.wanted, problem.weight_channels()),
                      .weighted = rows(own.weighted.wanted, problem.value_channels())};
    }
  }

  Match* matches;
  int32_t* match_counts;
  int32_t* order[2]{};  // For each hash: the tokens' codes, and then the tokens sorted by them.
  PackedParty packed[2]{};
};

class Summation {
 public:
  Summation(const Problem& problem, const CpuContext& context, Workspace workspace = {})
      : problem_(problem),
        context_(context),
        workers_(worker_count(problem, context)),
        arena_(workspace.data()),
        scratch_(arena_, workers_,
                 std::max({hash_scratch_bytes(problem), match_scratch_bytes(problem),
                           sum_scratch_size(problem) * size_of(problem.real)})) {
    while (std::ssize(slots_) < std::min(workers_, problem.entries)) {
      slots_.emplace_back(problem, arena_);
    }
  }

  [[nodiscard]] size_t bytes() const { return arena_.bytes_needed(); }

  void run() const {
    const auto& [queries, keys] = problem_.parties;
    run_jobs(context_, workers_, problem_.entries,
             {{token_units(queries), [this](const Share& share) { prepare(share, kQueries); }},
              {token_units(keys), [this](const Share& share) { prepare(share, kKeys); }},
              {problem_.hashes, [this](const Share& share) { match(share); }},
              {queries.tokens, [this](const Share& share) { add(share); }, problem_.hashes},
              {token_units(queries), [this](const Share& share) { finish(share, kQueries); }},
              {token_units(keys), [this](const Share& share) { finish(share, kKeys); }}});
  }

 private:
  [[nodiscard]] int32_t* order(const Share& share, int side, int64_t hash) const {
    return slots_[share.slot].order[side] + hash * problem_.parties[side].tokens;
  }

  [[nodiscard]] Match* matches(const Share& share, int64_t hash) const {
    return slots_[share.slot].matches + hash * most_matches(problem_);
  }

  void prepare(const Share& share, int side) const {
    const Party& party = problem_.parties[side];
    const auto entry = static_cast<int32_t>(share.job);
    const Run tokens = tokens_of(share, party);
    const CodeTarget target = by_hash(order(share, side, 0), party.tokens);
    std::byte* scratch = scratch_[share.worker];
    if (problem_.is_hashed()) {
      hash_kernel_.hash(problem_, party, entry, tokens, target, reinterpret_cast<float*>(scratch));
    } else {
      read_codes(problem_, party, entry, tokens, target);
    }
    row_kernels_.pack(problem_, party, entry, tokens, slots_[share.slot].packed[side], scratch);
  }

  void match(const Share& share) const {
    for (int64_t hash = share.first; hash < share.last; ++hash) {
      slots_[share.slot].match_counts[hash] =
          match_buckets(problem_, {order(share, kQueries, hash), order(share, kKeys, hash)},
                        matches(share, hash), scratch_[share.worker]);
    }
  }

  // The units are places in the sorted queries, and a bucket goes with its first.
  void add(const Share& share) const {
    const Slot& slot = slots_[share.slot];
    const std::span all(matches(share, share.round), slot.match_counts[share.round]);
    const auto from = [&](int64_t place) {
      return std::ranges::partition_point(
          all, [&](const Match& match) { return match.runs[kQueries].first < place; });
    };
    const std::span some(from(share.first), from(share.last));
    sum_kernel_.add_matches(
        problem_, {.matches = some.data(),
                   .count = static_cast<int32_t>(some.size()),
                   .order = {order(share, kQueries, share.round), order(share, kKeys, share.round)},
                   .packed = {slot.packed[kQueries], slot.packed[kKeys]},
                   .scratch = scratch_[share.worker]});
  }

  void finish(const Share& share, int side) const {
    const Party& party = problem_.parties[side];
    row_kernels_.finish(problem_, party, static_cast<int32_t>(share.job), tokens_of(share, party),
                        slots_[share.slot].packed[side], scratch_[share.worker]);
  }

  const CpuHashKernel& hash_kernel_ = active<CpuHashKernel>();
  const CpuRowKernels& row_kernels_ = active<CpuRowKernels>();
  const CpuSumKernel& sum_kernel_ = active<CpuSumKernel>();
  const Problem& problem_;
  const CpuContext& context_;
  int workers_;
  Arena arena_;
  Buffers scratch_;
  std::vector<Slot> slots_;
};

Buffers take_hash_scratch(const Problem& problem, const CpuContext& context, Arena& arena) {
  return {arena, worker_count(problem, context), hash_scratch_bytes(problem)};
}

}  // namespace

size_t hash_workspace_bytes(const Problem& problem, const CpuContext& context) {
  Arena arena;
  take_hash_scratch(problem, context, arena);
  return arena.bytes_needed();
}

void hash(const Problem& problem, const Codes& codes, Workspace workspace,
          const CpuContext& context) {
  const auto& kernel = active<CpuHashKernel>();
  Arena arena(workspace.data());
  const Buffers scratch = take_hash_scratch(problem, context, arena);
  const auto phase = [&](const Party& party, int32_t* target) -> Phase {
    return {token_units(party), [&, target](const Share& share) {
              kernel.hash(
                  problem, party, static_cast<int32_t>(share.job), tokens_of(share, party),
                  by_token(target + share.job * party.tokens * problem.hashes, problem.hashes),
                  reinterpret_cast<float*>(scratch[share.worker]));
            }};
  };
  run_jobs(
      context, worker_count(problem, context), problem.entries,
      {phase(problem.parties[kQueries], codes.query), phase(problem.parties[kKeys], codes.key)});
}

size_t sum_workspace_bytes(const Problem& problem, const CpuContext& context) {
  return Summation(problem, context).bytes();
}

void sum(const Problem& problem, const WorkspaceAllocator& allocate, const CpuContext& context) {
  if (problem.is_empty()) {
    return for_each_result(problem,
                           [](void* data, int64_t bytes) { Result{data, bytes}.clear_on_host(); });
  }
  const size_t bytes = sum_workspace_bytes(problem, context);
  Summation(problem, context, problem.check.workspace(allocate, bytes)).run();
}

}  // namespace warpgather::lsh
