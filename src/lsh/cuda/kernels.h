// The interface between the CUDA engine and its kernels.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"
#include "lsh/cuda/tuning.h"
#include "lsh/problem.h"

namespace warpgather::lsh {

// [entries, hashes, tokens]: each token's bucket, or kNoBucket. The keys follow the queries.
struct Buckets {
  int32_t* ids;
  int32_t count;
  int32_t hashes;
  int32_t queries;
  int32_t tokens;

  // A task is one hash of one entry.
  [[nodiscard]] WARPGATHER_INLINE int32_t* of_task(int64_t task) const {
    return ids + task * tokens;
  }
  [[nodiscard]] WARPGATHER_INLINE int32_t first(int side) const {
    return side == kQueries ? 0 : queries;
  }
  [[nodiscard]] WARPGATHER_INLINE int32_t size(int side) const {
    return side == kQueries ? queries : tokens - queries;
  }
};

// hash/

struct CodeTargets {
  CodeTarget sides[2];
  int64_t entry_strides[2];
};

// In floats.
int64_t hash_scratch_size(const Problem& problem);
void launch_hash(const Problem& problem, const CodeTargets& targets, float* scratch,
                 cudaStream_t stream);

// buckets.cu

void launch_read_codes(const Problem& problem, const Buckets& buckets, cudaStream_t stream);
// In 64-bit words.
int64_t renumber_scratch_size(const Problem& problem);
// Replaces each code by the position of the first key that has it.
void launch_renumber(const Problem& problem, const Buckets& buckets, void* scratch,
                     cudaStream_t stream);

// rows.cu

// Rows that are read four channels at a time, and may be the sum of several planes.
struct Vec4Rows {
  Rows rows;
  int64_t slice_stride;
  int32_t slice_shift = 0;  // Two to this power of Vec4s are adjacent, and make a slice.
  bool is_aligned;          // Every Vec4 is whole, and can be read with one instruction.
  int32_t planes = 1;
  int64_t plane_stride = 0;
};

Vec4Rows vec4s_of(const Rows& rows);

// Of one party. Channels past the source's are filled with zeros.
struct DenseRows {
  void* data;
  DType dtype;
  int32_t channels;
  int64_t entry_stride;
};

// A split row is its halves times two to such a power. See split.cuh.
struct alignas(2) Exponents {
  int8_t weights;
  int8_t values;
};

// Float32 rows, of which each `width` channels are their high halves and then their low ones.
struct SplitRows {
  DenseRows rows;
  int32_t width;
  int32_t entry_tokens;
  int8_t* exponents;  // One field of the rows' Exponents.
  bool has_lows;
};

// To either or both. One that has no data is left out.
void launch_pack(const Problem& problem, const Party& party, const Operand& operand,
                 const DenseRows& dense, const SplitRows& split, cudaStream_t stream);
void launch_finish(const Problem& problem, const Party& party, const Vec4Rows& sums,
                   const Output& output, cudaStream_t stream);

// tables/lists.cu and tables/sums.cu

struct Tables {
  TablePlan plan;
  int32_t side;       // That receives the sums.
  uint32_t* terms;    // [entries, groups, chunks, run / 4, runs, 4]
  uint16_t* lookups;  // [entries, groups, bundles, tokens, bundle_hashes]
  float* sums;        // [planes, entries, slices, tokens, slice_vec4s, kVec4Size]
};

void launch_table_lists(const Problem& problem, const Buckets& buckets, const Tables& tables,
                        int64_t shared, cudaStream_t stream);
void launch_table_sums(const Problem& problem, const Buckets& buckets, const Tables& tables,
                       const Rows& rows, cudaStream_t stream);

// pairs/stages.cu and pairs/sums.cu

// A bucket that holds both queries and keys. In a task's order, it ends where the next begins.
struct alignas(8) Match {
  int32_t first;
  int32_t queries;
};

// Matches that fit in shared memory together, or a single one that does not.
struct alignas(16) Stage {
  int32_t first_match;
  int32_t matches;
  int32_t first;
  int32_t rows;
};

struct alignas(8) Member {
  int32_t token;
  uint32_t exponents;  // The bytes of its Exponents.
};

struct Pairs {
  PairPlan plan;
  int32_t* counters;      // [tasks, warps + 1, buckets], unless they fit in shared memory.
  Member* order;          // [tasks, tokens]: the tokens of the matches.
  Match* matches;         // [tasks, most_matches + 1]
  Stage* stages;          // [tasks, most_stages]
  int32_t* stage_counts;  // [tasks]

  int32_t weight_width;  // Multiples of the plan's width.
  int32_t value_width;
  int32_t first_receiver;  // The tokens that get sums: the queries, the keys, or all.
  int32_t receivers;
  Exponents* exponents;  // [entries, tokens]
  std::byte* weights;    // [entries, tokens, weight_width]
  std::byte* values;     // [entries, tokens, value_width]
  std::byte* sums;       // [planes, entries, receivers, value_width]
};

// The rows must have been packed.
// Also clears that many bytes of the sums.
void launch_stages(const Problem& problem, const Buckets& buckets, const Pairs& pairs,
                   int64_t sum_bytes, int64_t shared, cudaStream_t stream);
// Adds to the sums.
void launch_pair_sums(const Problem& problem, const Buckets& buckets, const Pairs& pairs,
                      cudaStream_t stream);

}  // namespace warpgather::lsh
