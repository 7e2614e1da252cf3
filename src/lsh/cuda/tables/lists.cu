// Lists what goes into each table, and what each token takes out, in the order in which the threads
// of tables/sums.cu read them. All slices of the channels share the lists.
#include <algorithm>

#include "cuda/launch.cuh"
#include "lsh/cuda/sort.cuh"
#include "lsh/cuda/tables/terms.cuh"
#include "lsh/cuda/vec4.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kLookupTokens = 4 * kSortThreads;
#if __CUDA_ARCH__ >= 800
constexpr int kResidentBlocks = 6;
#else
constexpr int kResidentBlocks = 4;  // Turing holds no more threads.
#endif

// A gap after every 32 terms, or threads that read one from each run would share a bank.
__host__ __device__ constexpr int spaced(int place) {
  return place + place / kWarpSize;
}

// Sorts one chunk for one hash.
__device__ __forceinline__ void list_terms(const Buckets& buckets, const Tables& tables, int warps,
                                           uint32_t block) {
  extern __shared__ int32_t shared[];
  const TablePlan& plan = tables.plan;
  Term* sorted = reinterpret_cast<Term*>(shared + warps * buckets.count);
  const int32_t all_hashes = plan.groups * plan.group_hashes;
  const int32_t chunk = block % plan.chunks;
  const int32_t hash = block / plan.chunks % all_hashes;
  const int32_t entry = block / plan.chunks / all_hashes;
  const int32_t own_hash = hash & (plan.group_hashes - 1);
  const int giver = 1 - tables.side;
  const int32_t first = chunk * plan.chunk_tokens;
  // The hashes that fill up the last group have no tokens.
  const int32_t tokens =
      hash < buckets.hashes ? min(plan.chunk_tokens, buckets.size(giver) - first) : 0;
  const BucketSort sort(
      buckets.of_task(int64_t{entry} * buckets.hashes + hash) + buckets.first(giver) + first,
      tokens, buckets.count, warps, shared);
  sort.count([](int32_t, int32_t) {});
  const int32_t total = scan_sizes<int32_t>(
      buckets.count, [&](int32_t bucket) { return sort.size(bucket); },
      [&](int32_t bucket, int32_t start, int32_t) { sort.set_start(bucket, start); });
  sort.place([&](int32_t place, int32_t token, int32_t bucket) {
    sorted[spaced(place)] = Term::of(slot_of(plan, bucket, own_hash), token);
  });

  uint4* terms = terms_of(tables, entry, hash / plan.group_hashes, chunk);
  const int runs = plan.runs() / plan.group_hashes;
  for (int index = threadIdx.x; index < runs * plan.run / 4; index += kSortThreads) {
    const int run = index & (runs - 1);
    const int step = index >> (31 - __clz(runs));
    Term five[5];
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      const int place = run * plan.run + 4 * step + i;
      five[i] = place < total ? sorted[spaced(place)] : Term::of(Term::kNoSlot, 0);
    }
    const auto marked = [&](int i) {
      return five[i].bits | (five[i].slot() != five[i + 1].slot() ? Term::kLast : 0);
    };
    terms[step * plan.runs() + run * plan.group_hashes + own_hash] = {marked(0), marked(1),
                                                                      marked(2), marked(3)};
  }
}

// Lists some tokens' slots for a bundle of hashes. Each token begins one hash on from its
// neighbour, so that they read different banks at every step.
template <int kSliceVec4s>
__device__ __forceinline__ void list_lookups(const Buckets& buckets, const Tables& tables,
                                             uint32_t block) {
  constexpr int kHashes = kBankVec4s / kSliceVec4s;
  constexpr int kEach = kLookupTokens / kSortThreads;
  const TablePlan& plan = tables.plan;
  const int32_t tokens = buckets.size(tables.side);
  const uint32_t token_blocks = (tokens + kLookupTokens - 1) / kLookupTokens;
  const int32_t first = block % token_blocks * kLookupTokens + threadIdx.x;
  const uint32_t list = block / token_blocks;
  const int32_t bundle = list % plan.bundles();
  const int32_t group = list / plan.bundles() % plan.groups;
  const int32_t entry = list / plan.bundles() / plan.groups;
  const int32_t first_hash = group * plan.group_hashes;
  const int32_t hashes = min(plan.group_hashes, buckets.hashes - first_hash);
  const int32_t* ids = buckets.of_task(int64_t{entry} * buckets.hashes + first_hash) +
                       buckets.first(tables.side) + first;
  uint32_t words[kEach][kHashes / 2]{};
#pragma unroll
  for (int step = 0; step < kHashes; ++step) {
    const int rotated = (threadIdx.x + step) % kHashes;
    const int hash = bundle * kHashes + rotated;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool exists = hash < hashes && first + i * kSortThreads < tokens;
      const int32_t bucket =
          exists ? __ldg(ids + int64_t{hash} * buckets.tokens + i * kSortThreads) : kNoBucket;
      const uint32_t slot =
          bucket == kNoBucket ? slot_of(plan, buckets.count, rotated) : slot_of(plan, bucket, hash);
      words[i][step / 2] |= slot << 16 * (step % 2);
    }
  }
  auto* lookups =
      lookups_of<kSliceVec4s>(tables, entry, group, tokens) + int64_t{bundle} * tokens + first;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    Lookup<kSliceVec4s> lookup;
    memcpy(&lookup, words[i], sizeof(lookup));
    if (first + i * kSortThreads < tokens) lookups[i * kSortThreads] = lookup;
  }
}

// One list is bound by arithmetic and the other by memory, so they are made side by side.
template <int kSliceVec4s>
__global__ void __launch_bounds__(kSortThreads, kResidentBlocks)
    lists_kernel(Buckets buckets, Tables tables, int warps, uint32_t term_blocks,
                 uint32_t lookup_blocks) {
  const uint32_t block = block_from_the_end();
  if (block < term_blocks) list_terms(buckets, tables, warps, block);
  if (block < lookup_blocks) list_lookups<kSliceVec4s>(buckets, tables, block);
}

}  // namespace

void launch_table_lists(const Problem& problem, const Buckets& buckets, const Tables& tables,
                        int64_t shared, cudaStream_t stream) {
  const TablePlan& plan = tables.plan;
  const int warps = sort_plan(buckets.count, shared).warps;
  const int bytes = (warps * buckets.count + spaced(plan.chunk_tokens)) * sizeof(int32_t);
  const int64_t term_blocks =
      int64_t{problem.entries} * plan.groups * plan.group_hashes * plan.chunks;
  const int64_t lookup_blocks = ceil_div(buckets.size(tables.side), kLookupTokens) *
                                plan.bundles() * plan.groups * problem.entries;
  const auto kernel = plan.slice_vec4s == 1 ? lists_kernel<1> : lists_kernel<2>;
  launch_kernel(kernel,
                Grid(checked_grid(problem.check, std::max(term_blocks, lookup_blocks)),
                     kSortThreads, bytes, stream),
                buckets, tables, warps, term_blocks, lookup_blocks);
}

}  // namespace warpgather::lsh
