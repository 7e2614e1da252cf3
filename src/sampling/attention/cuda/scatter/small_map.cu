// The whole backward pass for single pixels of a small map, as in geometric kernel attention.
//
// Work:     a persistent block takes one (image, head, query tile) at a time.
// Warps:    0-15 produce: they load the next tile, and counting-sort its samples by pixel. 16-31
//           consume this one. One read of a sample's gradient serves both its dot product with the
//           pixel and the pixel's sum, which stay in registers.
// Shared:   the tile of the output's gradient, and the sorted samples. Both are double-buffered.
// Schedule: named barrier 2 exchanges the two buffers between producers and consumers.
// Atomics:  about one for each pixel and tile.
#include "cuda/async_copy.cuh"
#include "cuda/counting_sort.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"
#include "sampling/attention/cuda/specialization.cuh"
#include "sampling/cuda/slice.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kProducers = 512;  // Threads, as are the consumers.
constexpr int kConsumers = 512;
constexpr int kThreads = kProducers + kConsumers;
constexpr int kGroups = kConsumers / kSliceLanes;
constexpr int kSlices = kSmallMapChannels / kSliceChannels;
constexpr int kEach = kSmallMapTileSamples / kProducers;
constexpr int kBundle = 4;  // Samples of one pixel that are worked on together.
constexpr int kMostBundles = (kSmallMapTileSamples + (kBundle - 1) * kSmallMapPixels) / kBundle;
static_assert(kMostBundles % kGroups == 0 && kSmallMapTileSamples % kProducers == 0);

struct SmallMapParams {
  Problem problem;
  LevelSource levels;
  const void* grad_output;
  float* sums;
  void* grad_weights;
  int tile_queries;
  int tiles;  // Of all heads and images.
  Divisor points;
  Divisor samples;
  Divisor heads;
  Divisor image_tiles;
};

// Blocks take tiles round-robin. So the heads of a query are read together, and the tables in use
// at any time are few enough to stay in the L2 cache.
struct Tile {
  int image;
  int head;
  int position;  // Of its first query in the image.
  int queries;
  int64_t first_query;

  __device__ __forceinline__ Tile(const SmallMapParams& params, int iteration) {
    image = iteration * gridDim.x + blockIdx.x;
    head = params.heads.take_remainder(image);
    position = params.image_tiles.take_remainder(image) * params.tile_queries;
    queries = min(params.tile_queries, params.problem.queries - position);
    first_query = int64_t{image} * params.problem.queries + position;
  }
};

// A pixel's last bundle is padded with weights of 0, whose source is a row of zeros. So are the
// bundles past the last, which go to no pixel.
struct alignas(16) Bundles {
  float4 weights[kMostBundles];  // Replaced by their gradients.
  ushort4 sources[kMostBundles];
  int16_t pixels[kMostBundles];
  int count;
};

struct Shared {
  Bundles bundles[2];
  CountingSort<kProducers, kSmallMapPixels> sort;
};

struct Channels {
  Vec4<float> slices[kSlices];
};

template <class T>
struct StoredChannels {
  Vec<T, kLaneChannels> slices[kSlices];

  __device__ __forceinline__ Channels widened() const {
    Channels channels;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) channels.slices[slice].at[i] = slices[slice][i];
    }
    return channels;
  }
};

// A tile's rows of the output's gradient in shared memory, after one of zeros. Channels past the
// last are zeros too.
template <class T>
class GradientTile {
 public:
  static constexpr int kRowBytes = kSmallMapChannels * sizeof(T);

  __device__ __forceinline__ explicit GradientTile(std::byte* shared)
      : first_(shared + threadIdx.x % kSliceLanes * kVecBytes) {}

  // Done after the next wait_for_copies.
  __device__ __forceinline__ void fetch(const Problem& problem, const T* grad_output,
                                        const Tile& tile) const {
    for (int query = threadIdx.x / kSliceLanes; query < tile.queries;
         query += kProducers / kSliceLanes) {
      const int64_t query_head =
          SampleId::of(problem, tile.first_query + query, tile.head, 0).query_head;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int channel = slice * kSliceChannels + slice_channel<true>(0);
        if (channel >= problem.channels) continue;
        copy_async<sizeof(Part)>(first_ + (query + 1) * kRowBytes + slice * kSliceStep,
                                 grad_output + query_head * problem.channels + channel);
      }
    }
  }

  __device__ __forceinline__ Channels read(int source) const {
    const auto* row = static_cast<const std::byte*>(__builtin_assume_aligned(first_, kVecBytes)) +
                      source * kRowBytes;
    StoredChannels<T> stored;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      stored.slices[slice] = *reinterpret_cast<const Part*>(row + slice * kSliceStep);
    }
    return stored.widened();
  }

 private:
  using Part = Vec<T, kLaneChannels>;
  // A lane's two parts are adjacent if they make one vector.
  static constexpr int kSliceStep = sizeof(T) == 2 ? sizeof(Part) : kSliceLanes * kVecBytes;
  static_assert(kSlices == 2);

  std::byte* first_;
};

// Prefetching the samples an iteration ahead gains up to 9%; for the gradients as well, less.
__device__ __forceinline__ void prefetch_tile(const Problem& problem, const Tile& tile) {
  constexpr int kPartsLog2 = 3;
  for (int query = threadIdx.x >> kPartsLog2; query < tile.queries;
       query += kProducers >> kPartsLog2) {
    prefetch_samples(problem, tile.first_query + query, tile.head, threadIdx.x % (1 << kPartsLog2),
                     kPartsLog2);
  }
}

// A thread's i-th sample of a tile; past the last, the last again.
struct TileSample {
  SampleId id;
  int query;
  int number;
  bool exists;

  __device__ __forceinline__ static TileSample of(const SmallMapParams& params,
                                                  const Problem& problem, const Tile& tile, int i) {
    const int count = tile.queries * problem.samples;
    const int place = i * kProducers + threadIdx.x;
    int query = min(place, count - 1);
    const int number = params.samples.take_remainder(query);
    return {SampleId::of(problem, tile.first_query + query, tile.head, number), query, number,
            place < count};
  }
};

// Where a thread's samples went among the bundles; negative if nowhere.
struct Places {
  int16_t at[kEach];
};

template <class KnownSampler>
__device__ __forceinline__ Places sort_tile(const SmallMapParams& params, const Problem& problem,
                                            const Level* levels, const Tile& tile, Shared& shared,
                                            Bundles& bundles) {
  constexpr int kAtOnce = 4;
  int pixels[kEach];
  float weights[kEach];
#pragma unroll
  for (int first = 0; first < kEach; first += kAtOnce) {
    TileSample own[kAtOnce];
    SampleId ids[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      own[i] = TileSample::of(params, problem, tile, first + i);
      ids[i] = own[i].id;
    }
    const auto site_of = [&](int i) {
      return Site{levels[level_of_sample(problem, params.points, levels, own[i].number)],
                  tile.position + own[i].query, own[i].number};
    };
    Sample<float> samples[kAtOnce];
    read_samples<KnownSampler>(problem, ids, 0, site_of, samples);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      pixels[first + i] = own[i].exists && samples[i].cell.inside != 0 ? samples[i].cell.row : -1;
      weights[first + i] = samples[i].weight;
    }
  }

  shared.sort.synchronise();  // All have read the gradients that were here.
  for (int bundle = threadIdx.x; bundle < kMostBundles; bundle += kProducers) {
    bundles.weights[bundle] = {};
    bundles.sources[bundle] = {};
    bundles.pixels[bundle] = -1;
  }
  int places[kEach];
  memcpy(places, pixels, sizeof(places));
  const int count = shared.sort.place<kBundle>(places);
  if (threadIdx.x == 0) bundles.count = count / kBundle;
  Places result;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    result.at[i] = places[i];
    if (places[i] < 0) continue;
    reinterpret_cast<float*>(bundles.weights)[places[i]] = weights[i];
    reinterpret_cast<uint16_t*>(bundles.sources)[places[i]] =
        TileSample::of(params, problem, tile, i).query + 1;
    if (places[i] % kBundle == 0) bundles.pixels[places[i] / kBundle] = pixels[i];
  }
  return result;
}

__device__ __forceinline__ void write_dots(const SmallMapParams& params, const Problem& problem,
                                           const Tile& tile, const Bundles& bundles,
                                           const Places& places) {
  if (params.grad_weights == nullptr) return;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const TileSample sample = TileSample::of(params, problem, tile, i);
    const float dot =
        places.at[i] < 0 ? 0 : reinterpret_cast<const float*>(bundles.weights)[places.at[i]];
    if (sample.exists) write_weight_gradient(problem, params.grad_weights, sample.id, dot);
  }
}

// Each group of lanes takes a run of the bundles. All take as many, for the shuffles' sake.
template <class T>
__device__ __forceinline__ void add_bundles(const SmallMapParams& params, const Problem& problem,
                                            const Tile& tile, const GradientTile<T>& gradients,
                                            Bundles& bundles) {
  const int count = bundles.count;
  const int run = (count + kGroups - 1) / kGroups;
  const int begin = (threadIdx.x - kProducers) / kSliceLanes * run;
  const int row_elements = problem.heads * problem.channels;
  const int channel = slice_channel<true>(0);
  float* target = params.sums + int64_t{tile.image} * problem.pixels * row_elements +
                  tile.head * problem.channels + channel;
  const T* values =
      reinterpret_cast<const T*>(problem.head_values(tile.image, tile.head)) + channel;
  const auto has_slice = [&](int slice) {
    return slice * kSliceChannels + channel < problem.channels;
  };
  const auto read_value = [&](int pixel, bool is_wanted) {
    StoredChannels<T> stored;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      stored.slices[slice] = load_row<Vec<T, kLaneChannels>>(
          values, pixel, problem.value.pixel_stride, is_wanted && pixel >= 0 && has_slice(slice),
          slice * kSliceChannels * sizeof(T));
    }
    return stored;
  };

  int pixel = bundles.pixels[begin];
  Channels value = read_value(pixel, true).widened();
  Channels sums{};
  for (int bundle = begin; bundle < begin + run; ++bundle) {
    const int next_pixel = bundle + 1 < begin + run ? bundles.pixels[bundle + 1] : -1;
    const StoredChannels<T> next_value = read_value(next_pixel, next_pixel != pixel);
    const float4 four_weights = bundles.weights[bundle];
    const ushort4 four_sources = bundles.sources[bundle];
    __syncwarp();
    const float weights[] = {four_weights.x, four_weights.y, four_weights.z, four_weights.w};
    const int sources[] = {four_sources.x, four_sources.y, four_sources.z, four_sources.w};
    float dots[kBundle] = {};
#pragma unroll
    for (int sample = 0; sample < kBundle; ++sample) {
      const Channels gradient = gradients.read(sources[sample]);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) {
          dots[sample] += gradient.slices[slice].at[i] * value.slices[slice].at[i];
          sums.slices[slice].at[i] += gradient.slices[slice].at[i] * weights[sample];
        }
      }
    }
    float dot =
        reduce_scatter(reduce_scatter(dots[0], dots[1], 1), reduce_scatter(dots[2], dots[3], 1), 2);
    dot = warp_reduce<kSliceLanes, kBundle>(dot);
    if (threadIdx.x % kSliceLanes < kBundle) {
      reinterpret_cast<float*>(&bundles.weights[bundle])[threadIdx.x % kBundle] = dot;
    }

    if (next_pixel == pixel) continue;
    float* row = offset_by(target, pixel, row_elements * sizeof(float));
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (has_slice(slice)) atomic_add(row + slice * kSliceChannels, sums.slices[slice]);
    }
    sums = {};
    value = next_value.widened();
    pixel = next_pixel;
  }
}

template <class T, Specialization kSpec>
__global__ __launch_bounds__(kThreads, 1) void small_map_kernel(
    const __grid_constant__ SmallMapParams params) {
  using Sampler =
      std::conditional_t<kSpec == Specialization::general, SamplerWithTaps<1>, PixelSampler>;
  Problem problem = specialized<kSpec, T, Sampler>(params.problem);
  if constexpr (kSpec != Specialization::general) problem.channels = kSmallMapChannels;
  const auto* grad_output = static_cast<const T*>(params.grad_output);
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int tile_bytes = (params.tile_queries + 1) * GradientTile<T>::kRowBytes;
  auto* tiles = reinterpret_cast<std::byte*>(&shared + 1);
  const auto gradients_of = [&](int iteration) {
    return GradientTile<T>(tiles + iteration % 2 * tile_bytes);
  };
  for (int i = threadIdx.x; i < 2 * tile_bytes / kVecBytes; i += kThreads) {
    reinterpret_cast<uint4*>(tiles)[i] = {};
  }
  const Level* levels = stage_levels_or_exit<kSpec != Specialization::general>(params.levels);
  __syncthreads();

  const int iterations = (params.tiles - 1 - blockIdx.x) / gridDim.x + 1;
  // Producers and consumers synchronise once before each tile is added up, and once after the last.
  const auto hand_over = [] { named_barrier<2, kThreads>(); };
  if (threadIdx.x >= kProducers) {
    for (int iteration = 0; hand_over(), iteration < iterations; ++iteration) {
      add_bundles(params, problem, Tile(params, iteration), gradients_of(iteration),
                  shared.bundles[iteration % 2]);
    }
    return;
  }
  Places older{};
  Places newer{};
  for (int iteration = 0; iteration < iterations + 2; ++iteration) {
    Bundles& bundles = shared.bundles[iteration % 2];
    if (iteration < iterations)
      gradients_of(iteration).fetch(problem, grad_output, Tile(params, iteration));
    if (iteration >= 2) write_dots(params, problem, Tile(params, iteration - 2), bundles, older);
    older = newer;
    if (iteration < iterations)
      newer = sort_tile<Sampler>(params, problem, levels, Tile(params, iteration), shared, bundles);
    if (iteration + 1 < iterations) prefetch_tile(problem, Tile(params, iteration + 1));
    wait_for_copies();
    // Only for racecheck, which otherwise does not count the barrier as following these warps' last
    // writes. It passes an mbarrier in that barrier's place too, but older GPUs have none.
    shared.sort.synchronise();
    if (iteration <= iterations) hand_over();
  }
}

template <class T, Specialization kSpec>
void launch_as(const Launch& launch, const void* grad_output, void* sums, void* grad_weights) {
  constexpr int kRowBytes = GradientTile<T>::kRowBytes;
  const Problem& problem = launch.problem;
  const int most_bytes = most_dynamic_shared_bytes();
  const int tile_queries =
      small_map_tile(problem, (most_bytes - sizeof(Shared)) / (2 * kRowBytes) - 1);
  const int64_t image_tiles = ceil_div(problem.queries, tile_queries);
  const int tiles = checked_grid(problem.check, image_tiles * problem.batch * problem.heads);
  const SmallMapParams params{.problem = problem,
                              .levels = launch.levels,
                              .grad_output = grad_output,
                              .sums = static_cast<float*>(sums),
                              .grad_weights = grad_weights,
                              .tile_queries = tile_queries,
                              .tiles = tiles,
                              .points = Divisor(problem.points),
                              .samples = Divisor(problem.samples),
                              .heads = Divisor(problem.heads),
                              .image_tiles = Divisor(image_tiles)};
  const int blocks = std::min(tiles, device_attribute(cudaDevAttrMultiProcessorCount));
  const int bytes = sizeof(Shared) + 2 * (tile_queries + 1) * kRowBytes;
  launch_kernel(small_map_kernel<T, kSpec>, Grid(blocks, kThreads, bytes, launch.stream), params);
}

}  // namespace

void launch_small_map(const Launch& launch, const void* grad_output, void* sums,
                      void* grad_weights) {
  dispatch_float(launch.problem.value_dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      const bool is_plain = specialization_of(launch.problem) == Specialization::plain &&
                            launch.problem.channels == kSmallMapChannels;
      (is_plain ? launch_as<T, Specialization::plain>
                : launch_as<T, Specialization::general>)(launch, grad_output, sums, grad_weights);
    }
  });
}

}  // namespace warpgather::ms_deform_attn
