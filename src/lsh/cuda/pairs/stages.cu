// Sorts each task's queries and keys together by bucket, and packs the buckets that have both into
// the stages of pairs/sums.cu.
#include "cuda/launch.cuh"
#include "lsh/cuda/sort.cuh"

namespace warpgather::lsh {
namespace {

// Each warp packs its share of the matches greedily. The order of the stages is left to chance,
// since no token is in two.
__device__ __forceinline__ void pack_stages(const Match* matches, int32_t count, int32_t stage_rows,
                                            Stage* stages, int32_t& stage_count) {
  constexpr int kWarps = kSortThreads / kWarpSize;
  constexpr int kLeastShare = 128;  // The last stage of each share is part empty.
  const int lane = threadIdx.x % kWarpSize;
  const int32_t each = max((count + kWarps - 1) / kWarps, kLeastShare);
  const int32_t share_first = warp_in_block() * each;
  const int32_t share_end = min(share_first + each, count);
  for (int32_t first = share_first; first < share_end;) {
    const int32_t first_row = matches[first].first;
    int32_t end = first;
    for (int fitting = kWarpSize; fitting == kWarpSize; end += fitting) {
      const bool fits =
          end + lane < share_end && matches[end + lane + 1].first - first_row <= stage_rows;
      fitting = __popc(__ballot_sync(kWholeWarp, fits));
    }
    end = max(end, first + 1);
    if (lane == 0) {
      stages[atomicAdd(&stage_count, 1)] = {first, end - first, first_row,
                                            matches[end].first - first_row};
    }
    first = end;
  }
}

// Scattered accesses to global memory are slow, so the order passes through shared memory if it
// fits.
template <bool kSharedCounters>
__global__ void __launch_bounds__(kSortThreads)
    stages_kernel(Buckets buckets, Pairs pairs, int warps, bool has_shared_order,
                  int64_t sum_vecs) {
  extern __shared__ int32_t shared[];
  __shared__ int32_t stage_count;
  const int64_t task = blockIdx.x;
  const int64_t counter_count = int64_t{warps + 1} * buckets.count;
  int32_t* query_counts = kSharedCounters ? shared : pairs.counters + task * counter_count;
  auto* shared_order = reinterpret_cast<uint16_t*>(shared + (kSharedCounters ? counter_count : 0));
  uint16_t* shared_exponents = shared_order + buckets.tokens;
  Member* order = pairs.order + task * buckets.tokens;
  const auto* exponents = reinterpret_cast<const uint16_t*>(pairs.exponents) +
                          blockIdx.x / buckets.hashes * int64_t{buckets.tokens};
  Match* matches = pairs.matches + task * (pairs.plan.most_matches + 1);

  if (threadIdx.x == 0) stage_count = 0;
  for (int32_t i = threadIdx.x; i < buckets.count; i += kSortThreads) query_counts[i] = 0;
  const BucketSort sort(buckets.of_task(task), buckets.tokens, buckets.count, warps,
                        query_counts + buckets.count);
  if (has_shared_order) {
#pragma unroll 16
    for (int32_t i = threadIdx.x; i < buckets.tokens; i += kSortThreads)
      shared_exponents[i] = __ldg(exponents + i);
  }
  sort.count([&](int32_t token, int32_t bucket) {
    if (token < buckets.queries) atomicAdd(query_counts + bucket, 1);
  });
  // Matches are counted in the upper half, and their tokens in the lower.
  const uint64_t total = scan_sizes<uint64_t>(
      buckets.count,
      [&](int32_t bucket) {
        const int32_t size = sort.size(bucket);
        const int32_t queries = query_counts[bucket];
        return queries > 0 && queries < size ? uint64_t{1} << 32 | size : 0;
      },
      [&](int32_t bucket, uint64_t before, uint64_t size) {
        const auto first = static_cast<int32_t>(before);
        sort.set_start(bucket, size == 0 ? BucketSort::kDropped : first);
        if (size != 0) matches[before >> 32] = {first, query_counts[bucket]};
      });
  const auto rows = static_cast<int32_t>(total);
  if (threadIdx.x == 0) matches[total >> 32] = {rows, 0};
  sort.place([&](int32_t place, int32_t token, int32_t) {
    if (has_shared_order) {
      shared_order[place] = token;
    } else {
      order[place] = {token, __ldg(exponents + token)};
    }
  });
  if (has_shared_order) {
#pragma unroll 8
    for (int32_t i = threadIdx.x; i < rows; i += kSortThreads) {
      const int32_t token = shared_order[i];
      order[i] = {token, shared_exponents[token]};
    }
  }
  // The sort leaves memory idle.
  for (int64_t i = task * kSortThreads + threadIdx.x; i < sum_vecs;
       i += int64_t{gridDim.x} * kSortThreads) {
    reinterpret_cast<uint4*>(pairs.sums)[i] = {};
  }
  pack_stages(matches, static_cast<int32_t>(total >> 32), pairs.plan.stage_rows,
              pairs.stages + task * pairs.plan.most_stages, stage_count);
  __syncthreads();
  if (threadIdx.x == 0) pairs.stage_counts[task] = stage_count;
}

}  // namespace

void launch_stages(const Problem& problem, const Buckets& buckets, const Pairs& pairs,
                   int64_t sum_bytes, int64_t shared, cudaStream_t stream) {
  const SortPlan sort = sort_plan(buckets.count, shared);
  const int64_t counter_bytes = sort.is_shared ? sort.counters(buckets.count) * sizeof(int32_t) : 0;
  const int64_t with_order = counter_bytes + buckets.tokens * sizeof(int32_t);
  const bool has_shared_order =
      buckets.tokens <= UINT16_MAX && with_order < shared - kStaticSharedBytes;
  const int bytes = has_shared_order ? with_order : counter_bytes;
  const auto kernel = sort.is_shared ? stages_kernel<true> : stages_kernel<false>;
  launch_kernel(kernel,
                Grid(checked_grid(problem.check, int64_t{problem.entries} * problem.hashes),
                     kSortThreads, bytes, stream),
                buckets, pairs, sort.warps, has_shared_order, sum_bytes / kVecBytes);
}

}  // namespace warpgather::lsh
