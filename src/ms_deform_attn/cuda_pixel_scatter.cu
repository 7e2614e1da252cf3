// The value's gradient by atomics, for samples of one pixel. A block takes one head of a tile of
// queries, sorts their samples by pixel, and sums in registers until the pixel changes. So on a
// small map there is about one atomic for each pixel and tile, not for each sample.
#include <cuda_pipeline_primitives.h>

#include "common/cuda/counting_sort.cuh"
#include "common/cuda/slice.cuh"
#include "ms_deform_attn/cuda_kernels.cuh"
#include "ms_deform_attn/cuda_samples.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kThreads = 512;
constexpr int kGroups = kThreads / kSliceLanes;
constexpr int kBins = 4 * kThreads;  // Rows that share a bin may come out mixed; no sum changes.
constexpr int kSlices = 2;           // Of channels, which share a block and so a sort.
constexpr int kAtOnce = 4;           // Samples whose loads are in flight together.

struct PixelScatterParams {
  Problem problem;
  LevelSource levels;
  ScatterInputs inputs;
  int tile_queries;
  Divisor points;
  Divisor samples;
  Divisor slice_groups;
  Divisor heads;
  Divisor tiles;
};

template <class Number>
struct alignas(smaller<int>(kAtOnce * sizeof(Number), 16)) Several {
  Number at[kAtOnce];
};

template <class Real>
struct SortedPixels {
  static constexpr int kEach = sizeof(Real) == 4 ? 2 * kAtOnce : kAtOnce;
  static constexpr int kCapacity = kThreads * kEach;

  union {
    CountingSort<kThreads, kBins> sort;
    int32_t rows[kCapacity];
  };
  alignas(16) Real weights[kCapacity];
  alignas(16) uint16_t sources[kCapacity];
};

// A tile's channels of the output's gradient, in shared memory.
template <class T, bool kVector>
class GradientTile {
 public:
  static constexpr int kQueryBytes = kSlices * kSliceChannels * sizeof(T);

  __device__ __forceinline__ explicit GradientTile(void* shared)
      : parts_(static_cast<Part*>(shared)) {}

  // `row` is the query's, and has `channels` left. Must be followed by `wait`.
  __device__ __forceinline__ void fetch(int query, const T* row, int channels) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < (kVector ? 1 : kLaneChannels); ++i) {
        const int channel = slice * kSliceChannels + slice_channel<kVector>(i);
        if (channel >= channels) continue;
        if constexpr (kVector) {
          __pipeline_memcpy_async(&part(query, slice), row + channel, sizeof(Part));
        } else {
          part(query, slice).at[i] = row[channel];
        }
      }
    }
  }

  __device__ __forceinline__ static void wait() {
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // Channels past the last are whatever was there.
  __device__ __forceinline__ LaneChannels<RealFor<T>> read(int query, int slice) const {
    const Part stored = part(query, slice);
    LaneChannels<RealFor<T>> channels;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) channels.at[i] = widen(stored.at[i]);
    return channels;
  }

 private:
  struct alignas(smaller<int>(kLaneChannels * sizeof(T), 16)) Part {
    T at[kLaneChannels];
  };

  // Either way a group reads all banks with each 16 bytes of its lanes.
  __device__ __forceinline__ Part& part(int query, int slice) const {
    const int lane = threadIdx.x % kSliceLanes;
    Part* row =
        static_cast<Part*>(__builtin_assume_aligned(parts_, 16)) + query * kSlices * kSliceLanes;
    return row[sizeof(T) == 2 ? lane * kSlices + slice : slice * kSliceLanes + lane];
  }

  Part* parts_;
};

// Sorts the samples of the block's queries from number `first` on, and returns how many it took.
template <class Real>
__device__ __forceinline__ int sort_pixels(const PixelScatterParams& params, const Level* levels,
                                           int64_t first_query, int head, int first, int end,
                                           SortedPixels<Real>& sorted) {
  constexpr int kEach = SortedPixels<Real>::kEach;
  const Problem& problem = params.problem;
  int32_t rows[kEach];
  Real weights[kEach];
  int places[kEach];
  const auto number_of = [&](int i) { return min(first + i * kThreads + threadIdx.x, end - 1); };
#pragma unroll
  for (int batch = 0; batch < kEach; batch += kAtOnce) {
    SampleId ids[kAtOnce];
    int numbers[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int query = number_of(batch + i);
      numbers[i] = params.samples.take_remainder(query);
      ids[i] = SampleId::of(problem, first_query + query, head, numbers[i]);
    }
    Sample<Real> samples[kAtOnce];
    const auto level_of = [&](int i) {
      return levels[level_of_sample(problem, params.points, levels, numbers[i])];
    };
    read_pixels(problem, ids, level_of, samples);
    apply_softmax(problem, params.inputs.softmax_rows, ids, samples);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = first + (batch + i) * kThreads + threadIdx.x < end;
      rows[batch + i] = samples[i].cell.row;
      weights[batch + i] = samples[i].weight;
      places[batch + i] =
          exists && samples[i].cell.inside != 0 ? samples[i].cell.row & (kBins - 1) : -1;
    }
  }

  const int count = sorted.sort.place(places);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (places[i] < 0) continue;
    sorted.rows[places[i]] = rows[i];
    sorted.weights[places[i]] = weights[i];
    sorted.sources[places[i]] = params.samples.quotient(number_of(i));
  }
  // The last few are padded with samples that go nowhere.
  if (const int place = count + threadIdx.x; place < round_up(count, kAtOnce)) {
    sorted.rows[place] = -1;
    sorted.weights[place] = 0;
    sorted.sources[place] = 0;
  }
  return count;
}

// Each group of lanes takes a run of the sorted samples. `target` is row 0, with `channels` left.
template <class T, bool kVector, class Real>
__device__ __forceinline__ void add_sorted(const SortedPixels<Real>& sorted, int count,
                                           const GradientTile<T, kVector>& tile, Real* target,
                                           int channels, int row_bytes) {
  // An odd length puts the groups of a warp in different banks.
  const int batches = (count + kAtOnce - 1) / kAtOnce;
  const int run = (batches + kGroups - 1) / kGroups | 1;
  const int begin = threadIdx.x / kSliceLanes * run;
  const int end = min(begin + run, batches);
  target += slice_channel<kVector>(0);
  channels -= slice_channel<kVector>(0);

  int32_t row = -1;
  LaneChannels<Real> sums[kSlices] = {};
  const auto flush = [&] {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Real* first = offset_by(target, row, row_bytes) + slice * kSliceChannels;
      const int left = channels - slice * kSliceChannels;
      if (row >= 0 && left > 0) atomic_add_lane_channels<kVector>(first, sums[slice], left);
      sums[slice] = {};
    }
  };
  for (int batch = begin; batch < end; ++batch) {
    const auto rows = reinterpret_cast<const Several<int32_t>*>(sorted.rows)[batch];
    const auto weights = reinterpret_cast<const Several<Real>*>(sorted.weights)[batch];
    const auto sources = reinterpret_cast<const Several<uint16_t>*>(sorted.sources)[batch];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      LaneChannels<Real> terms[kSlices];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) terms[slice] = tile.read(sources.at[i], slice);
      if (rows.at[i] != row) flush();
      row = rows.at[i];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
        for (int j = 0; j < kLaneChannels; ++j)
          sums[slice].at[j] += weights.at[i] * terms[slice].at[j];
      }
    }
  }
  flush();
}

template <class T, bool kVector>
__global__ __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2) void pixel_scatter_kernel(
    const __grid_constant__ PixelScatterParams params, RealFor<T>* sums) {
  using Sorted = SortedPixels<RealFor<T>>;
  const Problem& problem = params.problem;
  extern __shared__ uint4 shared[];
  Sorted& sorted = *reinterpret_cast<Sorted*>(shared);
  const GradientTile<T, kVector> tile(&sorted + 1);

  int image = blockIdx.x;
  const int first_channel = params.slice_groups.take_remainder(image) * kSlices * kSliceChannels;
  const int head = params.heads.take_remainder(image);
  const int first_position = params.tiles.take_remainder(image) * params.tile_queries;
  const int queries = min(params.tile_queries, problem.queries - first_position);
  const int64_t first_query = int64_t{image} * problem.queries + first_position;
  const int channels = problem.channels - first_channel;
  const int row_elements = problem.heads * problem.channels;
  const int first_element = head * problem.channels + first_channel;

  const T* gradients =
      static_cast<const T*>(params.inputs.grad_output) + first_query * row_elements + first_element;
  for (int query = threadIdx.x / kSliceLanes; query < queries; query += kGroups) {
    prefetch_samples(problem, (first_query + query) * problem.heads + head,
                     threadIdx.x % kSliceLanes, 3);
    tile.fetch(query, gradients + int64_t{query} * row_elements, channels);
  }
  const Level* levels = stage_levels(params.levels);

  const int end = queries * problem.samples;
  for (int first = 0; first < end; first += Sorted::kCapacity) {
    if (first > 0) __syncthreads();  // The round before is done with its sorted samples.
    const int count = sort_pixels(params, levels, first_query, head, first, end, sorted);
    tile.wait();
    __syncthreads();
    add_sorted(sorted, count, tile,
               sums + int64_t{image} * problem.pixels * row_elements + first_element, channels,
               row_elements * sizeof(*sums));
  }
}

template <class T, bool kVector>
void launch_as(const Launch& launch, const ScatterInputs& inputs, void* sums) {
  using Sorted = SortedPixels<RealFor<T>>;
  constexpr int kQueryBytes = GradientTile<T, kVector>::kQueryBytes;
  const Problem& problem = launch.problem;
  const int most_bytes = pixel_scatter_shared_bytes();
  const int slice_groups = ceil_div(problem.channels, kSlices * kSliceChannels);
  const int tile_queries =
      pixel_scatter_tile(problem, std::min<int>((most_bytes - sizeof(Sorted)) / kQueryBytes,
                                                std::max(Sorted::kCapacity / problem.samples, 1)));
  const PixelScatterParams params{.problem = problem,
                                  .levels = launch.levels,
                                  .inputs = inputs,
                                  .tile_queries = tile_queries,
                                  .points = Divisor(problem.points),
                                  .samples = Divisor(problem.samples),
                                  .slice_groups = Divisor(slice_groups),
                                  .heads = Divisor(problem.heads),
                                  .tiles = Divisor(ceil_div(problem.queries, tile_queries))};
  const unsigned blocks = checked_grid(
      problem.check, int64_t{problem.batch} * problem.heads * params.tiles.value() * slice_groups);
  // Always the most that any shape needs: another thread may be about to launch a larger one.
  check_cuda(cudaFuncSetAttribute(pixel_scatter_kernel<T, kVector>,
                                  cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));
  pixel_scatter_kernel<T, kVector>
      <<<blocks, kThreads, sizeof(Sorted) + tile_queries * kQueryBytes, launch.stream>>>(
          params, static_cast<RealFor<T>*>(sums));
  check_launch();
}

}  // namespace

void launch_pixel_scatter(const Launch& launch, const ScatterInputs& inputs, void* sums) {
  dispatch_float(launch.problem.value_dtype, [&]<class T>() {
    if constexpr (sizeof(T) < 8) {
      if (scatters_vectors(launch.problem, inputs.grad_output, sums)) {
        return launch_as<T, true>(launch, inputs, sums);
      }
    }
    launch_as<T, false>(launch, inputs, sums);
  });
}

}  // namespace warpgather::ms_deform_attn
