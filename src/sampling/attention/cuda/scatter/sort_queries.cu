// Puts queries that sample near each other together, so that a tile of them covers few pixels and
// needs few atomics. Any order gives the same sums.
#include "cuda/counting_sort.cuh"
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kSideBits = 6;
constexpr int kKeyThreads = 256;
constexpr int kKeyLanes = 4;  // Heads, which between them look in all directions.
constexpr int kKeySamples = 4;
constexpr int kSortThreads = 1024;
constexpr int kSortEach = 10;  // More queries than a block holds are sorted in runs.

// An encoder's queries are the pixels of its levels, and each samples near itself. This order cuts
// all levels into the same stripes, and runs along one and back along the next, a column at a time.
// It is a permutation whatever the levels are.
__global__ __launch_bounds__(kKeyThreads) void order_pixels_kernel(
    const __grid_constant__ LevelSource source, int queries, int tile_queries, int32_t* sorted) {
  pdl_launch_dependents();
  const Level* levels = stage_levels<Pass::backward>(source);
  const int64_t query = int64_t{blockIdx.x} * kKeyThreads + threadIdx.x;
  if (query >= queries) return;
  int count = 0;  // Of the levels that the queries cover.
  int own = -1;
  uint32_t pixel = 0;
  for (int64_t first = 0; count < source.all_levels && !is_bad(levels[count]); ++count) {
    const int64_t end = first + levels[count].height * levels[count].width;
    if (end > queries) break;
    if (query >= first && query < end) {
      own = count;
      pixel = query - first;
    }
    first = end;
  }
  uint64_t position = query;
  if (own >= 0) {
    // So many that a tile is about square.
    const float tiles = static_cast<float>(queries) / tile_queries;
    const uint64_t stripes =
        min(max(__float2int_rn(sqrtf(tiles * levels[0].height / levels[0].width)), 1),
            levels[0].height);
    const uint64_t width = levels[own].width;
    const uint64_t y = pixel / width;
    const uint64_t stripe = (2 * y + 1) * stripes / (2 * levels[own].height);
    const uint64_t x = stripe % 2 == 0 ? pixel % width : width - 1 - pixel % width;
    position = y;
    for (int index = 0; index < count; ++index) {
      const Level level = levels[index];
      const auto lines_before = [&](uint64_t nth) {
        return (2 * nth * level.height + stripes - 1) / (2 * stripes);
      };
      const uint64_t top = lines_before(stripe);
      // Whose centers come before this one's. Between equals, the earlier level does.
      const uint64_t columns =
          ((2 * x + 1) * level.width + (index < own) + width - 1) / (2 * width);
      position += top * level.width + columns * (lines_before(stripe + 1) - top);
      if (index == own) position -= top;
    }
  }
  sorted[position] = static_cast<int32_t>(query);
}

// The distance along a Hilbert curve.
__device__ __forceinline__ uint32_t curve_key(uint32_t x, uint32_t y) {
  uint32_t key = 0;
#pragma unroll
  for (int bit = kSideBits - 1; bit >= 0; --bit) {
    const uint32_t right = x >> bit & 1;
    const uint32_t down = y >> bit & 1;
    key = 4 * key + ((3 * right) ^ down);
    if (down == 0) {
      const uint32_t turned_x = right != 0 ? ~y : y;
      y = right != 0 ? ~x : x;
      x = turned_x;
    }
  }
  return key;
}

// A query's key is from the mean location of some of its samples.
__global__ __launch_bounds__(kKeyThreads) void query_keys_kernel(
    const __grid_constant__ Problem problem, int32_t* keys) {
  pdl_launch_dependents();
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
    return min(whole_coordinate(location * (1 << kSideBits)), (1 << kSideBits) - 1);
  };
  if (thread == query * kKeyLanes) keys[query] = curve_key(bits(middle.x), bits(middle.y));
}

// The queries take the place of their keys.
__global__ __launch_bounds__(kSortThreads) void sort_queries_kernel(int32_t* keys, int queries,
                                                                    Divisor runs, int run_length) {
  __shared__ CountingSort<kSortThreads, 1 << (2 * kSideBits)> sort;
  pdl_launch_dependents();
  pdl_wait();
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

QueryOrder launch_sort_queries(const Launch& launch, const QuerySort& sort, int32_t* sorted) {
  const Problem& problem = launch.problem;
  const cudaStream_t stream = launch.stream;
  if (sort.key == QuerySort::none) return {};
  if (sort.key == QuerySort::pixels) {
    launch_kernel(order_pixels_kernel,
                  Grid(ceil_div(problem.queries, kKeyThreads), kKeyThreads, 0, stream),
                  launch.levels, problem.queries, sort.tile_queries, sorted);
    return {.queries = sorted, .image_stride = 0};
  }
  const int64_t threads = int64_t{problem.batch} * problem.queries * kKeyLanes;
  launch_kernel(
      query_keys_kernel,
      Grid(checked_grid(problem.check, ceil_div(threads, kKeyThreads)), kKeyThreads, 0, stream),
      problem, sorted);
  const Divisor runs(ceil_div(problem.queries, kSortThreads * kSortEach));
  launch_kernel(sort_queries_kernel,
                Grid(problem.batch * runs.value(), kSortThreads, 0, stream, true), sorted,
                problem.queries, runs, ceil_div(problem.queries, runs.value()));
  return {.queries = sorted, .image_stride = problem.queries};
}

}  // namespace warpgather::ms_deform_attn
