// Sorts each image's queries along a Z-order curve, by the mean location of some of their samples.
// A tile of the atomic scatter then has queries that share cells.
#include "cuda/counting_sort.cuh"
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kSideBits = 6;
constexpr int kKeyThreads = 256;
constexpr int kKeyLanes = 8;  // Heads, which between them look in all directions.
constexpr int kKeySamples = 4;
constexpr int kSortThreads = 1024;
constexpr int kSortEach = 10;  // More queries than a block holds are sorted in runs.

__device__ __forceinline__ uint32_t spread_bits(uint32_t bits) {
  bits = (bits | bits << 4) & 0x0f0f;
  bits = (bits | bits << 2) & 0x3333;
  return (bits | bits << 1) & 0x5555;
}

__global__ __launch_bounds__(kKeyThreads) void query_keys_kernel(
    const __grid_constant__ Problem problem, int32_t* keys) {
  const int64_t queries = int64_t{problem.batch} * problem.queries;
  const int64_t thread = int64_t{blockIdx.x} * kKeyThreads + threadIdx.x;
  const int64_t query = smaller(thread / kKeyLanes, queries - 1);
  Pair<float> middle{};
  if (problem.references.exist) {
    const Frame<float> frame = frame_of(problem.references, query, 0, 0.F, 0.F);
    middle = {frame.x.origin, frame.y.origin};
  } else {
    const int head = threadIdx.x % kKeyLanes * problem.heads / kKeyLanes;
#pragma unroll
    for (int i = 0; i < kKeySamples; ++i) {
      const SampleId id = SampleId::of(problem, query, head, min(i, problem.samples - 1));
      const Pair<float> location = read_location<float>(problem, id);
      middle.x += location.x / (kKeyLanes * kKeySamples);
      middle.y += location.y / (kKeyLanes * kKeySamples);
    }
    middle = {warp_reduce<kKeyLanes>(middle.x), warp_reduce<kKeyLanes>(middle.y)};
  }
  const auto bits = [](float location) {
    return spread_bits(min(whole_coordinate(location * (1 << kSideBits)), (1 << kSideBits) - 1));
  };
  if (thread == query * kKeyLanes) keys[query] = bits(middle.x) | bits(middle.y) << 1;
}

// The queries take the place of their keys.
__global__ __launch_bounds__(kSortThreads) void sort_queries_kernel(int32_t* keys, int queries,
                                                                    Divisor runs, int run_length) {
  __shared__ CountingSort<kSortThreads, 1 << (2 * kSideBits)> sort;
  int image = blockIdx.x;
  const int first = runs.take_remainder(image) * run_length;
  const int count = min(run_length, queries - first);
  keys += int64_t{image} * queries + first;
  int places[kSortEach];
#pragma unroll
  for (int i = 0; i < kSortEach; ++i) {
    const int own = i * kSortThreads + threadIdx.x;
    places[i] = own < count ? keys[own] : -1;
  }
  sort.place(places);
#pragma unroll
  for (int i = 0; i < kSortEach; ++i) {
    if (places[i] >= 0) keys[places[i]] = first + i * kSortThreads + threadIdx.x;
  }
}

}  // namespace

void launch_sort_queries(const Problem& problem, int32_t* sorted, cudaStream_t stream) {
  const int64_t threads = int64_t{problem.batch} * problem.queries * kKeyLanes;
  launch_kernel(
      query_keys_kernel,
      Grid(checked_grid(problem.check, ceil_div(threads, kKeyThreads)), kKeyThreads, 0, stream),
      problem, sorted);
  const Divisor runs(ceil_div(problem.queries, kSortThreads * kSortEach));
  launch_kernel(sort_queries_kernel, Grid(problem.batch * runs.value(), kSortThreads, 0, stream),
                sorted, problem.queries, runs, ceil_div(problem.queries, runs.value()));
}

}  // namespace warpgather::ms_deform_attn
