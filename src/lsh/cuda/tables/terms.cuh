// The lists that tables/lists.cu writes for tables/sums.cu.
#pragma once

#include <type_traits>

#include "lsh/cuda/kernels.h"

namespace warpgather::lsh {

// A block's tables are interleaved, so that a slot's bank is that of its hash. After them come
// a bundle of slots of zeros, for tokens that have no bucket.
__device__ __forceinline__ uint32_t slot_of(const TablePlan& plan, int32_t bucket, int32_t hash) {
  return bucket * plan.group_hashes + hash;
}

__host__ __device__ inline int32_t table_slots(const TablePlan& plan, const Buckets& buckets) {
  return buckets.count * plan.group_hashes + plan.bundle_hashes();
}

// A token of a chunk, to be added to a slot. Those of a hash are sorted by slot.
struct Term {
  static constexpr uint32_t kNoSlot = 0x7fff;  // Pads a list, and is never the last.
  static constexpr uint32_t kLast = 1U << 31;

  uint32_t bits;

  __device__ __forceinline__ static Term of(uint32_t slot, uint32_t token) {
    return {slot << 16 | token};
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t token() const { return bits & 0xffff; }
  [[nodiscard]] __device__ __forceinline__ uint32_t slot() const { return bits >> 16 & kNoSlot; }
  // Of its slot's.
  [[nodiscard]] __device__ __forceinline__ bool is_last() const { return (bits & kLast) != 0; }
};

// A group's terms of one chunk, as [run / 4, runs]. Run r is of hash `r % group_hashes`.
__device__ __forceinline__ uint4* terms_of(const Tables& tables, int32_t entry, int32_t group,
                                           int32_t chunk) {
  const TablePlan& plan = tables.plan;
  const int64_t list = (int64_t{entry} * plan.groups + group) * plan.chunks + chunk;
  return reinterpret_cast<uint4*>(tables.terms) + list * (plan.run / 4) * plan.runs();
}

// A receiver's slots for a bundle of hashes, two to a word.
template <int kSliceVec4s>
using Lookup = std::conditional_t<kSliceVec4s == 1, uint4, uint2>;

// A group's, as [bundles, tokens].
template <int kSliceVec4s>
__device__ __forceinline__ Lookup<kSliceVec4s>* lookups_of(const Tables& tables, int32_t entry,
                                                           int32_t group, int32_t tokens) {
  const TablePlan& plan = tables.plan;
  return reinterpret_cast<Lookup<kSliceVec4s>*>(tables.lookups) +
         (int64_t{entry} * plan.groups + group) * plan.bundles() * tokens;
}

}  // namespace warpgather::lsh
