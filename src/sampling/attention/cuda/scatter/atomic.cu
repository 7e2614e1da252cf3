// The value's gradient by global atomics, for levels with many samples. One atomic for each corner
// would be bound by the L2 cache, so samples of the same cell are first summed in registers.
//
// Work:     a block takes a tile of queries, one head, a slice of 32 channels and one or two
//           levels. A group of eight lanes takes a run of the sorted samples.
// Shared:   the tile's slice of the output's gradient, its queries, and the sorted samples.
// Schedule: load the gradients. Then, up to 2048 samples at a time: locate them, counting-sort them
//           by cell, and add up the runs, with a vector atomic wherever the cell changes.
// Limit:    the L2 cache's atomics.
#include "core/divisor.h"
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"
#include "sampling/attention/cuda/scatter/cell_sort.cuh"
#include "sampling/attention/cuda/scatter/cell_sums.cuh"
#include "sampling/attention/cuda/specialization.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kGroups = kScatterThreads / kSliceLanes;

// Keeps a block within the 64 KB of shared memory that the oldest supported GPUs have.
template <class Real>
constexpr int kEach = sizeof(Real) == 4 ? 4 : 2;

template <class Real>
using Sort = CellSort<Real, kScatterThreads, kEach<Real>>;
static_assert(kMaxScatterTile <= Sort<float>::kSources);

struct ScatterParams {
  Problem problem;
  LevelSource levels;
  QueryOrder order;
  ScatterInputs inputs;
  ScatterShape shape;
  Divisor points;
  Divisor level_groups;
  Divisor slices;
  Divisor tiles;
  Divisor heads;
};

// A block's shared memory.
template <class Real>
struct Tile {
  Sort<Real>& sort;
  Vec4<Real>* gradients;  // [queries, kSliceLanes]: the slice of the output's gradient.
  int* queries;

  __device__ Tile(void* shared, int tile_queries)
      : sort(*static_cast<Sort<Real>*>(shared)),
        gradients(reinterpret_cast<Vec4<Real>*>(&sort + 1)),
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

// `Stored` is the value's type in the layer specialization, and otherwise the type that is computed
// in.
template <class Stored, bool kVector, class Sampler, Specialization kSpec>
__global__ __launch_bounds__(
    kScatterThreads, sizeof(Stored) < 8
                         ? kScatterBlocksPerSm
                         : 1) void scatter_kernel(const __grid_constant__ ScatterParams params,
                                                  RealFor<Stored>* sums) {
  using Real = RealFor<Stored>;
  const Problem problem = specialized<kSpec, Stored, Sampler>(params.problem);
  extern __shared__ uint4 shared[];
  const Tile<Real> tile(shared, params.shape.tile_queries);

  int image = blockIdx.x;
  const int first_level = params.level_groups.take_remainder(image) * params.shape.block_levels;
  const int first_channel = params.slices.take_remainder(image) * kSliceChannels;
  const int first_position = params.tiles.take_remainder(image) * params.shape.tile_queries;
  const int head = params.heads.take_remainder(image);
  const int queries = min(params.shape.tile_queries, problem.queries - first_position);
  const int channels = problem.channels - first_channel;

  for (int i = threadIdx.x; i < queries; i += kScatterThreads) {
    tile.queries[i] = params.order.query_at(image, first_position + i);
  }
  const Level* levels = stage_levels_or_exit<kSpec != Specialization::general>(params.levels);

  const auto read_gradients = [&]<class T>() {
    const T* slice = static_cast<const T*>(params.inputs.grad_output) + first_channel;
#pragma unroll 8
    for (int i = threadIdx.x / kSliceLanes; i < queries; i += kGroups) {
      tile.gradients[i * kSliceLanes + threadIdx.x % kSliceLanes] = read_lane_channels<kVector>(
          slice + problem.query_head(image, tile.queries[i], head) * problem.channels, channels);
    }
  };
  const int row_elements = problem.heads * problem.channels;
  Real* target = sums + int64_t{image} * problem.pixels * row_elements + head * problem.channels +
                 first_channel;

  with_stored_type<Real>(problem.value_dtype, read_gradients);
  if (problem.softmax) pdl_wait();

  const int end_level = min(first_level + params.shape.block_levels, problem.levels);
  for (int level_index = first_level; level_index < end_level; ++level_index) {
    for (int first = 0; first < queries * problem.points; first += Sort<Real>::kCapacity) {
      LevelPoint points[kEach<Real>];
      int positions[kEach<Real>];
#pragma unroll
      for (int i = 0; i < kEach<Real>; ++i) {
        positions[i] = first + i * kScatterThreads + threadIdx.x;
        const int point = params.points.take_remainder(positions[i]);
        points[i] = {tile.queries[min(positions[i], queries - 1)], point};
      }
      Sample<Real> samples[kEach<Real>];
      read_level_samples<Sampler>(problem, params.inputs.softmax_stats, levels, level_index, image,
                                  head, points, samples);
#pragma unroll
      for (int i = 0; i < kEach<Real>; ++i) {
        if (positions[i] >= queries) samples[i].cell.inside = 0;
      }
      __syncthreads();  // The round before is done with its sorted samples.
      const int count = tile.sort.sort(samples, positions);
      pdl_wait();  // Which zeroes the sums.
      add_sorted<Real, kVector>(tile, slice_channel<kVector>(0) < channels ? count : 0,
                                {target, channels, row_elements, levels[level_index].width});
    }
  }
}

template <class Stored, bool kVector, class Sampler, Specialization kSpec>
void launch_as(const Launch& launch, const ScatterInputs& inputs, void* sums, bool uses_pdl) {
  using Real = RealFor<Stored>;
  const Problem& problem = launch.problem;
  const int most_bytes = most_dynamic_shared_bytes();
  const int query_bytes = Tile<Real>::bytes(1) - Tile<Real>::bytes(0);
  const ScatterShape shape = scatter_shape(problem, Sort<Real>::kCapacity,
                                           (most_bytes - Tile<Real>::bytes(0)) / query_bytes);
  const ScatterParams params{.problem = problem,
                             .levels = launch.levels,
                             .order = launch.order,
                             .inputs = inputs,
                             .shape = shape,
                             .points = Divisor(problem.points),
                             .level_groups = Divisor(ceil_div(problem.levels, shape.block_levels)),
                             .slices = Divisor(ceil_div(problem.channels, kSliceChannels)),
                             .tiles = Divisor(ceil_div(problem.queries, shape.tile_queries)),
                             .heads = Divisor(problem.heads)};
  const unsigned blocks =
      checked_grid(problem.check, int64_t{problem.batch} * problem.heads * params.tiles.value() *
                                      params.slices.value() * params.level_groups.value());
  const auto kernel = scatter_kernel<Stored, kVector, Sampler, kSpec>;
  const Grid grid(blocks, kScatterThreads, Tile<Real>::bytes(shape.tile_queries), launch.stream,
                  uses_pdl);
  launch_kernel(kernel, grid, params, static_cast<Real*>(sums));
}

}  // namespace

void launch_atomic_scatter(const Launch& launch, const ScatterInputs& inputs, void* sums,
                           bool follows_sample_gradients) {
  const Problem& problem = launch.problem;
  dispatch_float(problem.value_dtype, [&]<class T>() {
    const auto run = [&]<bool kVector>() {
      dispatch_scatter<kVector>(problem, [&]<class Sampler, Specialization kSpec>() {
        using Stored = std::conditional_t<kSpec == Specialization::layer, T, RealFor<T>>;
        launch_as<Stored, kVector, Sampler, kSpec>(launch, inputs, sums, follows_sample_gradients);
      });
    };
    if constexpr (!std::is_same_v<T, double>) {
      if (scatters_vectors(problem, inputs.grad_output, sums))
        return run.template operator()<true>();
    }
    run.template operator()<false>();
  });
}

}  // namespace warpgather::ms_deform_attn
