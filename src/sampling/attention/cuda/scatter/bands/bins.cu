// Sorts samples by where they are on their map, so that a band need not read them all.
//
// Work:     a block takes a chunk of the samples of one head and level. A chunk has every n-th
//           query, and so an equal share of any band's samples.
// Shared:   the counts of the bins; the sorted samples, so that their stores coalesce.
// Schedule: locate the samples, counting-sort them by bin, and write them and the bins' starts.
#include "cuda/counting_sort.cuh"
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"
#include "sampling/attention/cuda/scatter/bands/bins.cuh"
#include "sampling/attention/cuda/specialization.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kEach = kMaxBinChunk / kBinThreads;
static_assert(kBins == kBinThreads);
#if __CUDA_ARCH__ == 750
constexpr int kMostBlocksPerSm = 2;  // A multiprocessor holds only 1024 threads.
#else
constexpr int kMostBlocksPerSm = 3;
#endif

struct BinParams {
  Problem problem;
  LevelSource levels;
  const void* softmax_stats;
  Bins bins;
  Divisor points;
  Divisor heads;
  Divisor chunks;
  Divisor level_count;
};

template <class T, class Sampler, Specialization kSpec>
__global__ __launch_bounds__(
    kBinThreads,
    kSpec == Specialization::general
        ? 2
        : kMostBlocksPerSm) void bins_kernel(const __grid_constant__ BinParams params) {
  __shared__ CountingSort<kBinThreads, kBins> sort;
  __shared__ uint32_t sorted_keys[kMaxBinChunk];
  __shared__ sorted_scatter::Record<float> sorted_records[kMaxBinChunk];
  const Problem problem = specialized<kSpec, T, Sampler>(params.problem);
  pdl_launch_dependents();
  int image = blockIdx.x;
  const int head = params.heads.take_remainder(image);
  const int chunk = params.chunks.take_remainder(image);
  const int level_index = params.level_count.take_remainder(image);
  const Level* levels = stage_levels_or_exit<kSpec != Specialization::general>(params.levels);
  const LevelBins bins(levels[level_index]);

  int queries[kEach];
  LevelPoint points[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    int nth = i * kBinThreads + threadIdx.x;
    const int point = params.points.take_remainder(nth);
    queries[i] = nth * params.chunks.value() + chunk;
    points[i] = {min(queries[i], problem.queries - 1), point};
  }
  Sample<float> samples[kEach];
  read_level_samples<Sampler>(problem, params.softmax_stats, levels, level_index, image, head,
                              points, samples);
  int places[kEach];
  uint32_t keys[kEach];
  sorted_scatter::Record<float> records[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const auto& [cell, weight] = samples[i];
    keys[i] = bins.key_of(cell);
    records[i] = {queries[i], line_weights(cell.fx, cell.fy, weight)};
    const bool counts = cell.inside != 0 && queries[i] < problem.queries;
    places[i] = counts ? bins.bin_of(keys[i] >> kCorners) : -1;
  }

  const int count = sort.place(places);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (places[i] < 0) continue;
    sorted_keys[places[i]] = keys[i];
    sorted_records[places[i]] = records[i];
  }
  __syncthreads();
  const int64_t first_sample = int64_t{blockIdx.x} * params.bins.chunk_samples;
  for (int place = threadIdx.x; place < count; place += kBinThreads) {
    params.bins.keys[first_sample + place] = sorted_keys[place];
    params.bins.records[first_sample + place] = sorted_records[place];
  }
  params.bins.starts[int64_t{blockIdx.x} * kBins + threadIdx.x] = sort[threadIdx.x];
}

}  // namespace

void launch_bins(const Launch& launch, const Bins& bins, const ScatterInputs& inputs) {
  const Problem& problem = launch.problem;
  const BinParams params{.problem = problem,
                         .levels = launch.levels,
                         .softmax_stats = inputs.softmax_stats,
                         .bins = bins,
                         .points = Divisor(problem.points),
                         .heads = Divisor(problem.heads),
                         .chunks = Divisor(bins.chunks),
                         .level_count = Divisor(problem.levels)};
  const int64_t blocks = int64_t{problem.batch} * problem.levels * bins.chunks * problem.heads;
  const Grid grid(checked_grid(problem.check, blocks), kBinThreads, 0, launch.stream);
  dispatch_computed_in<float>(problem.value_dtype, [&]<class T>() {
    dispatch_scatter<true>(problem, [&]<class Sampler, Specialization kSpec>() {
      using Stored = std::conditional_t<kSpec == Specialization::layer, T, float>;
      launch_kernel(bins_kernel<Stored, Sampler, kSpec>, grid, params);
    });
  });
}

}  // namespace warpgather::ms_deform_attn
