// How the CUDA kernels cut a problem up. These choices change only speed, and the order of sums.
#pragma once

#include <cstdint>
#include <optional>

#include "cuda/runtime.h"
#include "lsh/problem.h"

namespace warpgather::lsh {

inline constexpr int kSortThreads = 256;

// See tables/sums.cu.
inline constexpr int kTableThreads = 512;
inline constexpr int kBankVec4s = 8;  // What one access to shared memory serves.
inline constexpr int kMostChunkTokens = 4096;

struct TablePlan {
  int32_t slice_vec4s;  // 1 or 2: a block's channels, and the threads that work on a row together.
  int32_t slices;
  int32_t group_hashes;  // A power of two: how many tables a block holds at once.
  int32_t groups;
  int32_t chunk_tokens;
  int32_t chunks;
  int32_t run;     // A thread's share of a chunk's sorted tokens, a multiple of 4.
  int32_t planes;  // Blocks that share a slice's groups, each with sums of its own.

  [[nodiscard]] WARPGATHER_INLINE int32_t runs() const { return kTableThreads / slice_vec4s; }
  // A bundle is as many hashes as have their sums in different banks. A group has one or two.
  [[nodiscard]] WARPGATHER_INLINE int32_t bundle_hashes() const { return kBankVec4s / slice_vec4s; }
  [[nodiscard]] WARPGATHER_INLINE int32_t bundles() const {
    return group_hashes > bundle_hashes() ? 2 : 1;
  }
};

// See pairs/sums.cu. A stage has at most as many rows.
inline constexpr int kPairThreads = 128;

struct PairPlan {
  int32_t width;  // Channels of weights, and of values, that a block holds at once.
  int32_t stage_rows;
  int32_t most_matches;  // Of one hash of one entry, as are the next two.
  int32_t most_stages;
  int32_t blocks;
  int32_t launch_hashes;
  int32_t planes;  // Copies of the sums: one, or one for each hash of a launch.
  // The keys' weights are 16-bit numbers, whose low halves are zeros and are not stored.
  bool has_short_keys;
};

// The shared memory that a block may have, which the functions below take as `shared`.
int64_t shared_budget(const CudaContext& context);

// The problem's capacity, or the number of keys if that is far smaller.
int32_t bucket_count(const Problem& problem);

// How many of a block's warps sort, each with a counter for every bucket, and whether those fit in
// shared memory.
struct SortPlan {
  int32_t warps;
  bool is_shared;

  // For the stages, which keep one more of each bucket.
  [[nodiscard]] int64_t counters(int32_t buckets) const { return int64_t{warps + 1} * buckets; }
};
SortPlan sort_plan(int32_t buckets, int64_t shared);

// For the plain sum into `side`. Empty if the tables would not fit in shared memory.
std::optional<TablePlan> table_plan(const Problem& problem, int side, int64_t shared);

PairPlan pair_plan(const Problem& problem, bool repeatable, int64_t shared);

// How many entries are worked on at once, given the workspace that all would take.
int32_t entries_per_partition(const Problem& problem, size_t bytes_for_all);

}  // namespace warpgather::lsh
