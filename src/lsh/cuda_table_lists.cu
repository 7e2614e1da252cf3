// Lists what goes into each table, and what each token takes out, in the order in which the threads
// of cuda_tables.cu read them. All slices of the channels share the lists.
#include "lsh/cuda_sort.cuh"
#include "lsh/cuda_terms.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kLookupThreads = 256;

// A gap after every 32 terms, or threads that read one from each run would share a bank.
__host__ __device__ constexpr int spaced(int place) {
  return place + place / kWarpSize;
}

// A block sorts one chunk for one hash.
__global__ void __launch_bounds__(kSortThreads)
    terms_kernel(Buckets buckets, Tables tables, int warps) {
  extern __shared__ int32_t shared[];
  const TablePlan& plan = tables.plan;
  Term* sorted = reinterpret_cast<Term*>(shared + warps * buckets.count);
  const int32_t task = blockIdx.x / plan.chunks;
  const int32_t chunk = blockIdx.x % plan.chunks;
  const int32_t hash = task % buckets.hashes;
  const int32_t own_hash = hash & (plan.group_hashes - 1);
  const int giver = 1 - tables.side;
  const int32_t first = chunk * plan.chunk_tokens;
  const BucketSort sort(buckets.of_task(task) + buckets.first(giver) + first,
                        min(plan.chunk_tokens, buckets.size(giver) - first), buckets.count, warps,
                        shared);
  sort.count([](int32_t, int32_t) {});
  const int32_t total = scan_sizes<int32_t>(
      buckets.count, [&](int32_t bucket) { return sort.size(bucket); },
      [&](int32_t bucket, int32_t start, int32_t) { sort.set_start(bucket, start); });
  sort.place([&](int32_t place, int32_t token, int32_t bucket) {
    sorted[spaced(place)] = Term::of(slot_of(plan, bucket, own_hash), token);
  });

  uint4* terms = terms_of(tables, task / buckets.hashes, hash / plan.group_hashes, chunk);
  const int runs = kTableThreads / plan.group_hashes;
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
    terms[step * kTableThreads + run * plan.group_hashes + own_hash] = {marked(0), marked(1),
                                                                        marked(2), marked(3)};
  }
}

// A thread lists one token's slots for an octet of hashes. Each of eight neighbours begins with
// another hash, so that they read different banks at every step.
__global__ void __launch_bounds__(kLookupThreads)
    lookups_kernel(Buckets buckets, Tables tables, uint32_t token_blocks) {
  const TablePlan& plan = tables.plan;
  const int32_t tokens = buckets.size(tables.side);
  const int32_t token = blockIdx.x % token_blocks * kLookupThreads + threadIdx.x;
  if (token >= tokens) return;
  const uint32_t list = blockIdx.x / token_blocks;
  const int32_t octet = list % plan.octets();
  const int32_t group = list / plan.octets() % plan.groups;
  const int32_t entry = list / plan.octets() / plan.groups;
  const int32_t first_hash = group * plan.group_hashes;
  const int32_t* ids = buckets.of_task(int64_t{entry} * buckets.hashes + first_hash) +
                       buckets.first(tables.side) + token;
  const int32_t hashes = min(plan.group_hashes, buckets.hashes - first_hash);
  uint32_t slots[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int hash = octet * kOctet + i;
    const int32_t bucket = hash < hashes ? __ldg(ids + int64_t{hash} * buckets.tokens) : kNoBucket;
    slots[i] = bucket == kNoBucket ? slot_of(plan, buckets.count, i) : slot_of(plan, bucket, hash);
  }
  using Eight = unsigned __int128;
  Eight packed = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) packed |= Eight{slots[i]} << 16 * i;
  const int turn = 16 * (token % kOctet);
  packed = packed >> turn | packed << 1 << (127 - turn);
  lookups_of(tables, entry, group, tokens)[int64_t{octet} * tokens + token] =
      __builtin_bit_cast(uint4, packed);
}

}  // namespace

void launch_table_lists(const Problem& problem, const Buckets& buckets, const Tables& tables,
                        cudaStream_t stream) {
  const TablePlan& plan = tables.plan;
  const int warps = sort_plan(buckets.count).warps;
  const int bytes = (warps * buckets.count + spaced(plan.chunk_tokens)) * sizeof(int32_t);
  allow_shared_memory(terms_kernel, bytes);
  terms_kernel<<<checked_grid(problem.check,
                              int64_t{problem.entries} * problem.hashes * plan.chunks),
                 kSortThreads, bytes, stream>>>(buckets, tables, warps);
  check_launch();
  const int64_t token_blocks = ceil_div(buckets.size(tables.side), kLookupThreads);
  lookups_kernel<<<checked_grid(problem.check,
                                token_blocks * plan.octets() * plan.groups * problem.entries),
                   kLookupThreads, 0, stream>>>(buckets, tables, token_blocks);
  check_launch();
}

}  // namespace warpgather::lsh
