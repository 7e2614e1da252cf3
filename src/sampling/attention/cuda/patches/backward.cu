// The whole backward pass of a 16-bit value with many samples, on tensor cores.
//
// Work:     a block takes a tile of queries and one head (see tile.cuh). A thread owns up to seven
//           samples. Between two barriers, each warp takes a range of the sorted samples instead.
// Shared:   the tile's rows of the output's gradient, and its samples' records, sorted by patch.
// Schedule: locate the samples and sort them (sort.cuh). Run the products patch by patch
//           (sums.cuh), which adds to the sums with vector atomics, and leaves dot products in
//           the records. Read the samples again, and write their gradients.
// Limit:    instruction issue, and the pipeline of shared memory and L1.
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/patches/sums.cuh"
#include "sampling/attention/cuda/specialization.cuh"

namespace warpgather::ms_deform_attn {
namespace {

static_assert(kPatchThreads * kPatchRounds * kPlaceStep <= UINT16_MAX + 1);
static_assert(kMaxPatchCounters <= UINT16_MAX);

// Under a softmax, `numbers` has each weight times its gradient.
template <class Tile>
__device__ __forceinline__ void write_logit_gradients(const Tile& tile) {
  const Problem& problem = tile.problem;
  __syncthreads();
#pragma unroll 1
  for (int slot = threadIdx.x; slot < tile.slots; slot += kPatchThreads) {
    float mean = 0;
    tile.for_each_number(slot, [&](float product) { mean += product; });
    tile.means()[slot] = mean;
  }
  __syncthreads();
  const auto own = tile.own();
#pragma unroll 2
  for (int round = 0; tile.slot_in(own, round) < tile.slots; ++round) {
    const int slot = tile.slot_in(own, round);
    const SampleId id = tile.id_of(tile.queries()[slot], own.number);
    const float weight = tile.weight_of(slot, read_weight<float>(problem, id));
    write_weight_gradient(problem, tile.params.gradients.weights, id,
                          tile.numbers()[tile.position_in(round)] - weight * tile.means()[slot]);
  }
}

template <class Tile>
__device__ __forceinline__ void write_gradients(const Tile& tile) {
  const Problem& problem = tile.problem;
  const Gradients& gradients = tile.params.gradients;
  constexpr int kAtOnce = Tile::kAtOnce;
  const auto own = tile.own();
  const auto scale = problem.sampler.as<typename Tile::Sampler>().template scale<float>(own.level);
#pragma unroll 1
  for (int first = 0; first < kPatchRounds; first += kAtOnce) {
    if (first > 0 && !tile.has_round(first)) break;
    const typename Tile::template Batch<kAtOnce> batch(tile, own, first);
    if (first == 0) __syncthreads();  // For the products, while the first loads are in flight.
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = tile.slot_in(own, first + i);
      if (slot >= tile.slots) break;
      const auto [cell, stored_weight] = batch[i];
      const SampleId id = batch.id(i);
      const bool counts = cell.counts != 0;
      const float weight = tile.weight_of(slot, stored_weight);
      const int position = tile.position_in(first + i);
      const uint32_t place = counts ? tile.places()[position] : 0;
      const auto dots = *reinterpret_cast<const Vec4<float>*>(
          reinterpret_cast<const std::byte*>(tile.records()) +
          (place & -kPlaceStep) * (sizeof(PatchRecord) / kPlaceStep));
      const auto [fx, fy] = PatchRecord::fractions(cell, place);
      const Pair<float> mirrored{(place & CellTag::kColumn) != 0 ? -scale.x : scale.x,
                                 (place & CellTag::kLine) != 0 ? -scale.y : scale.y};
      const auto gradient = sample_gradient(dots.at, fx, fy, weight, mirrored, counts);
      write_location_gradient(problem, gradients, id, own.level_index, own.level, gradient.u,
                              gradient.v, counts);
      if (problem.softmax) {
        tile.numbers()[position] = weight * gradient.weight;
      } else if (gradients.weights != nullptr) {
        write_weight_gradient(problem, gradients.weights, id, gradient.weight);
      }
    }
  }
  if (problem.softmax && gradients.weights != nullptr) write_logit_gradients(tile);
}

template <class T, int kChannels, class Sampler, Specialization kSpec>
__global__ __launch_bounds__(kPatchThreads, kPatchBlocksPerSm) void patches_kernel(
    const __grid_constant__ PatchParams params) {
#if __CUDA_ARCH__ >= 900
  using Tile = PatchTile<T, kChannels, Sampler, kSpec>;
  const Problem problem = specialized<kSpec, T, Sampler>(params.problem);
  extern __shared__ uint4 shared[];
  pdl_wait();  // For the order of the queries, and the zeros in the sums.
  const Tile tile(params, problem, shared);
  const SortedTile sorted = PatchSort<Tile>(tile).run();
  if (sorted.runs < 0) {
    add_exactly(tile);
  } else {
    if (__all_sync(kWholeWarp, sorted.runs > 0)) add_runs(tile, sorted);
    add_lone_samples(tile, sorted.records, sorted.all_records);
  }
  write_gradients(tile);
#endif
}

}  // namespace

bool has_patch_kernels() {
  return compiled_architecture(
             patches_kernel<BFloat16, 32, BilinearSampler, Specialization::plain>) >= 90;
}

void launch_patches(const Launch& launch, const PatchShape& shape, const void* grad_output,
                    const Gradients& gradients, void* sums) {
  const Problem& problem = launch.problem;
  const PatchParams params{.problem = problem,
                           .levels = launch.levels,
                           .order = launch.order,
                           .grad_output = grad_output,
                           .sums = static_cast<float*>(sums),
                           .gradients = gradients,
                           .shape = shape,
                           .layout = PatchLayout(problem, shape),
                           .round_queries = kPatchThreads / problem.samples,
                           .samples = Divisor(problem.samples),
                           .points = Divisor(problem.points),
                           .inner_heads = Divisor(shape.inner_heads),
                           .tiles = Divisor(ceil_div(problem.queries, shape.tile_queries)),
                           .outer_heads = Divisor(problem.heads / shape.inner_heads)};
  const unsigned blocks =
      checked_grid(problem.check, int64_t{problem.batch} * problem.heads * params.tiles.value());
  const Grid grid(blocks, kPatchThreads, params.layout.bytes, launch.stream, true);
  const auto launch_as = [&]<class T, class Sampler, Specialization kSpec>() {
    launch_kernel(patch_channels(problem) == 16 ? patches_kernel<T, 16, Sampler, kSpec>
                                                : patches_kernel<T, 32, Sampler, kSpec>,
                  grid, params);
  };
  dispatch_float(problem.value_dtype, [&]<class T>() {
    problem.sampler.visit([&]<class S>(const S&) {
      if constexpr (sizeof(T) == 2 && S::kTaps == kCorners) {
        const Specialization spec =
            shape.reads_halves ? Specialization::general : specialization_of(problem);
        dispatch_specialization<S>(
            spec, [&]<Specialization kSpec>() { launch_as.template operator()<T, S, kSpec>(); });
      }
    });
  });
}

}  // namespace warpgather::ms_deform_attn
