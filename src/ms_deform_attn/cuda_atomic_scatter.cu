// The value's gradient by atomics. One atomic for each corner would be bound by the L2 cache, so a
// block sorts the samples of a tile of queries by cell, and sums in registers until the cell
// changes. It takes one head, one level and one slice of channels.
#include "common/cuda/cell_sort.cuh"
#include "common/cuda/cell_sums.cuh"
#include "common/cuda/divisor.cuh"
#include "ms_deform_attn/cuda_kernels.cuh"
#include "ms_deform_attn/cuda_samples.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kGroups = kScatterThreads / kSliceLanes;

template <class Real>
using Sort = CellSort<Real, kScatterThreads, kScatterThreadSamples>;
static_assert(max_scatter_tile(sizeof(float)) <= Sort<float>::kSources);

struct ScatterParams {
  Problem problem;
  LevelSource levels;
  ScatterShape shape;
  Divisor points;
  Divisor level_count;
  Divisor slices;
  Divisor tiles;
  Divisor heads;
};

// A block's shared memory.
template <class Real>
struct Tile {
  Sort<Real>& sort;
  LaneChannels<Real>* gradients;  // [queries, kSliceLanes]: the slice of the output's gradient.
  int* queries;

  __device__ Tile(void* shared, int tile_queries)
      : sort(*static_cast<Sort<Real>*>(shared)),
        gradients(reinterpret_cast<LaneChannels<Real>*>(&sort + 1)),
        queries(reinterpret_cast<int*>(gradients + tile_queries * kSliceLanes)) {}

  static int bytes(int tile_queries) {
    return sizeof(Sort<Real>) + tile_queries * (kSliceChannels * sizeof(Real) + sizeof(int));
  }
};

// Each group of lanes takes a run of the `count` sorted samples.
template <class Real, bool kVector>
__device__ __forceinline__ void add_sorted(const Tile<Real>& tile, int count,
                                           CellSums<Real, kVector> sums) {
  // An odd length puts the groups of a warp in different banks.
  const int run = (count + kGroups - 1) / kGroups | 1;
  const int begin = threadIdx.x / kSliceLanes * run;
  const int end = min(begin + run, count);
  for (int place = begin; place < end; ++place) {
    sums.add(tile.sort.sample(place), tile.sort.inside(place),
             tile.gradients[tile.sort.source(place) * kSliceLanes + threadIdx.x % kSliceLanes]);
  }
  sums.finish();
}

template <class Real, bool kVector>
__global__ __launch_bounds__(
    kScatterThreads, sizeof(Real) == 4
                         ? kScatterBlocksPerSm
                         : 1) void scatter_kernel(const __grid_constant__ ScatterParams params,
                                                  const void* grad_output, Real* sums) {
  const Problem& problem = params.problem;
  extern __shared__ uint4 shared[];
  const Tile<Real> tile(shared, params.shape.tile_queries);

  int image = blockIdx.x;
  const int level_index = params.level_count.take_remainder(image);
  const int first_channel = params.slices.take_remainder(image) * kSliceChannels;
  const int first_position = params.tiles.take_remainder(image) * params.shape.tile_queries;
  const int head = params.heads.take_remainder(image);
  const int queries = min(params.shape.tile_queries, problem.queries - first_position);
  const int channels = problem.channels - first_channel;

  const Level* levels = stage_levels(params.levels);
  const Level level = levels[level_index];
  for (int i = threadIdx.x; i < queries; i += kScatterThreads) {
    const int band_rows = params.shape.band_rows;
    tile.queries[i] = band_rows == 0 ? first_position + i
                                     : query_in_band_order(first_position + i, band_rows,
                                                           problem.queries, levels, problem.levels);
  }
  __syncthreads();

  const auto read_gradients = [&]<class T>() {
    const T* slice = static_cast<const T*>(grad_output) + first_channel;
#pragma unroll 8
    for (int i = threadIdx.x / kSliceLanes; i < queries; i += kGroups) {
      tile.gradients[i * kSliceLanes + threadIdx.x % kSliceLanes] = read_lane_channels<kVector>(
          slice + problem.row(image, tile.queries[i], head) * problem.channels, channels);
    }
  };
  const int row_elements = problem.heads * problem.channels;
  Real* target = sums + int64_t{image} * problem.pixels * row_elements + head * problem.channels +
                 first_channel;

  for (int first = 0; first < queries * problem.points; first += Sort<Real>::kCapacity) {
    Sample<Real> samples[kScatterThreadSamples];
    int positions[kScatterThreadSamples];
#pragma unroll
    for (int i = 0; i < kScatterThreadSamples; ++i) {
      positions[i] = first + i * kScatterThreads + threadIdx.x;
      const int point = params.points.take_remainder(positions[i]);
      if (positions[i] >= queries) continue;
      const int64_t row = problem.row(image, tile.queries[positions[i]], head);
      samples[i] =
          read_sample<Real>(problem, row * problem.samples + level_index * problem.points + point);
    }
    if (first == 0) {
      // Here, so that these loads are in flight together with the samples'.
      with_stored_type<Real>(problem.value_dtype, read_gradients);
    } else {
      __syncthreads();  // The round before is done with its sorted samples.
    }

    Cell<Real> cells[kScatterThreadSamples];
    Real weights[kScatterThreadSamples];
#pragma unroll
    for (int i = 0; i < kScatterThreadSamples; ++i) {
      cells[i] = samples[i].cell_on(level);
      weights[i] = samples[i].weight;
    }
    const int count = tile.sort.sort(cells, weights, positions);
    add_sorted<Real, kVector>(tile, slice_channel<kVector>(0) < channels ? count : 0,
                              {target, channels, row_elements, level.width});
  }
}

template <class Real, bool kVector>
void launch_scatter_as(const Launch& launch, const ScatterShape& shape, const void* grad_output,
                       void* sums) {
  const Problem& problem = launch.problem;
  const ScatterParams params{.problem = problem,
                             .levels = launch.levels,
                             .shape = shape,
                             .points = Divisor(problem.points),
                             .level_count = Divisor(problem.levels),
                             .slices = Divisor(ceil_div(problem.channels, kSliceChannels)),
                             .tiles = Divisor(ceil_div(problem.queries, shape.tile_queries)),
                             .heads = Divisor(problem.heads)};
  const unsigned blocks =
      checked_grid(kCheck, int64_t{problem.batch} * problem.heads * params.tiles.value() *
                               params.slices.value() * problem.levels);
  // Always the most that any shape needs: another thread may be about to launch a larger one.
  check_cuda(cudaFuncSetAttribute(scatter_kernel<Real, kVector>,
                                  cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  Tile<Real>::bytes(max_scatter_tile(sizeof(Real)))));
  const int shared_bytes = Tile<Real>::bytes(shape.tile_queries);
  scatter_kernel<Real, kVector><<<blocks, kScatterThreads, shared_bytes, launch.stream>>>(
      params, grad_output, static_cast<Real*>(sums));
  check_launch();
}

}  // namespace

void launch_atomic_scatter(const Launch& launch, const ScatterShape& shape, const void* grad_output,
                           void* sums) {
  const Problem& problem = launch.problem;
  if (problem.value_dtype == DType::float64) {
    return launch_scatter_as<double, false>(launch, shape, grad_output, sums);
  }
  const bool has_vector_atomics = device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  if (has_vector_atomics && problem.channels % kLaneChannels == 0 &&
      is_aligned(sums, kPacketBytes) &&
      is_aligned(grad_output, kLaneChannels * size_of(problem.value_dtype))) {
    return launch_scatter_as<float, true>(launch, shape, grad_output, sums);
  }
  launch_scatter_as<float, false>(launch, shape, grad_output, sums);
}

}  // namespace warpgather::ms_deform_attn
