// The features' gradient by the sorted scatter. All groups share one sort, whose records hold no
// weight. The kernel here sums the sorted records.
//
// Work:     a warp owns 8 or 16 pixels, spread over an image, and a slice of their channels. A lane
//           owns one or two vectors of channels.
// Shared:   the levels; each warp's staged terms.
// Schedule: lanes look up the pixels' runs of records, and stage 32 terms at a time. For each, the
//           warp loads the anchor's gradient and the weights. A pixel's last term writes it.
// Limit:    memory latency; with many points, the warp of the most crowded pixel.
#include "cuda/atomic.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "sampling/aggregation/cuda/pair_iterator.cuh"
#include "sampling/aggregation/cuda/tuning.h"
#include "sampling/cuda/sorted_scatter/launch.cuh"
#include "sampling/cuda/sorted_scatter/term_list.cuh"

namespace warpgather::deformable_aggregation {
namespace {

using sorted_scatter::Partition;
using sorted_scatter::Record;
using sorted_scatter::Run;

constexpr int kThreads = kSumThreads;
constexpr int kWarps = kThreads / kWarpSize;

// A level's samples are its camera's points, counted through the image. So are the sources.
template <class Real>
struct CameraSampler {
  Problem problem;
  Divisor scales;

  template <int kCount>
  __device__ __forceinline__ void read(Partition::Table table, const Level* levels, int level_index,
                                       const int (&indices)[kCount],
                                       Sample<Real> (&samples)[kCount]) const {
    const Level level = levels[level_index];
    const int64_t first_pair =
        table.image * problem.anchors * problem.pairs() + scales.quotient(level_index);
    Pair<Real> locations[kCount];
    with_stored_type<Real>(problem.locations_dtype, [&]<class T>() {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        locations[i] = read_pair<T>(problem.locations, first_pair + indices[i] * problem.cameras);
      }
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [u, v] = locations[i];
      samples[i] = {BilinearSampler::locate(u, v, level), 1};
      if (!is_in_view(u, v)) samples[i].cell.inside = 0;
    }
  }

  __device__ __forceinline__ int source(int index) const { return index; }
};

struct SumParams {
  Problem problem;
  Partition partition;
  const void* grad_output;
  void* grad_features;
  bool adds;
  int warp_pixels;  // At most 32.
  int skew;
  Divisor image_warps;
  Divisor image_blocks;
  Divisor slices;
  Divisor chunks;
  Divisor points;
  Divisor group_channels;
};

template <class Real>
struct alignas(16) StagedTerm {
  int32_t anchor;      // Negative for padding, as is the next.
  int32_t weight_row;  // Counted through the image.
  Real factor;
  int32_t pixel;
};

template <class Real>
using TermStaging = WarpStaging<StagedTerm<Real>, kWarpSize>;

// The terms of a warp's pixels, in the order of their slots. A pixel has a run of records for each
// level that it is on, each chunk and two lines of cells.
template <class Real>
class PixelTerms {
 public:
  // Each lane brings the pixel of one slot; past the last pixel if there is none.
  __device__ __forceinline__ PixelTerms(const SumParams& params, int table, const Level* levels,
                                        int pixel)
      : params_(params),
        table_(table),
        levels_(levels, params.problem.levels()),
        pixel_(pixel),
        first_level_(levels_.first_of(pixel)) {
    int count = 0;
    for (int index = first_level_; index < levels_.count; index = levels_.next_of(pixel, index)) {
      ++count;
    }
    // One, unless levels overlap.
    while (__any_sync(kWholeWarp, count > most_levels_)) ++most_levels_;
  }

  // Stages up to 32 terms at a time, and calls `body(count, ends)`, with a bit for each term that
  // is the last of its pixel. Every pixel has one, if only as padding.
  template <class Body>
  __device__ __forceinline__ void for_each_batch(const TermStaging<Real>& staging,
                                                 const Body& body) const {
    const sorted_scatter::Plan& plan = params_.partition.plan;
    const int levels = plan.sizes.levels;
    const auto* records = static_cast<const Record<Real>*>(params_.partition.records) +
                          int64_t{table_} * levels * plan.sizes.level_samples;
    const int lane = threadIdx.x % kWarpSize;
    for (int first = 0; first < 2 * plan.chunks * most_levels_ * params_.warp_pixels;
         first += kWarpSize) {
      int slot = (first + lane) / 2;
      const int chunk = params_.chunks.take_remainder(slot);
      int skipped_levels = 0;
      if (most_levels_ > 1) {
        skipped_levels = slot % most_levels_;
        slot /= most_levels_;
      }
      const int pixel = __shfl_sync(kWholeWarp, pixel_, slot);
      int level = __shfl_sync(kWholeWarp, first_level_, slot);
#pragma unroll 1
      for (int i = 0; i < skipped_levels; ++i) level = levels_.next_of(pixel, level);
      const bool exists = slot < params_.warp_pixels && pixel < plan.sizes.rows;
      Run run;
      if (exists && level < levels) {
        run = sorted_scatter::RunFinder(params_.partition, levels_.in_order, table_, level,
                                        levels_.levels[level], pixel)
                  .in_chunk(chunk);
      }
      const bool is_last = exists && chunk + 1 == plan.chunks && skipped_levels + 1 == most_levels_;
      const uint32_t last_runs = __ballot_sync(kWholeWarp, is_last);
      const int both_lines = warp_reduce<2>(run.length());
      const sorted_scatter::TermList<Real> terms(records, run,
                                                 is_last && both_lines == 0 ? lane % 2 : 0);
      auto term = terms.at(lane);
      for (int place = 0; place < terms.size; place += kWarpSize) {
        int anchor = term.record.source;
        const int point = params_.points.take_remainder(anchor);
        const int weight_row =
            anchor * params_.problem.samples() +
            params_.problem.weight_row(point, __shfl_sync(kWholeWarp, level, term.run));
        staging.stage({.anchor = term.is_padding ? -1 : anchor,
                       .weight_row = term.is_padding ? -1 : weight_row,
                       .factor = term.factor(),
                       .pixel = __shfl_sync(kWholeWarp, pixel, term.run)});
        const uint32_t ends =
            __ballot_sync(kWholeWarp, term.ends_lines && (last_runs >> term.run & 1) != 0);
        if (place + kWarpSize < terms.size) term = terms.at(place + kWarpSize + lane);
        body(min(terms.size - place, kWarpSize), ends);
      }
    }
  }

 private:
  const SumParams& params_;
  int table_;
  sorted_scatter::LevelFinder levels_;
  int pixel_;
  int first_level_;
  int most_levels_ = 1;
};

// No other thread adds to it, so an atomic is repeatable. It spares the wait for a load.
template <class T, int kWidth>
__device__ __forceinline__ void add_to_row(T* target, RealFor<T> (&sums)[kWidth]) {
  bool has_terms = false;
#pragma unroll
  for (const auto sum : sums) has_terms |= sum != 0;
  if (!has_terms) return;
  if constexpr (std::is_same_v<T, float> && kWidth == kVec4Size) {
    atomic_add(target, {sums[0], sums[1], sums[2], sums[3]});
  } else {
    const auto before = Vec<T, kWidth>::read_now(target);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += before[i];
    Vec<T, kWidth>::write(target, sums);
  }
}

// A lane has `kVecs` vecs of `kWidth` channels.
template <class T, class W, int kWidth, int kVecs>
__device__ __forceinline__ void sum_pixels(const SumParams& params, int table, int first_channel,
                                           const Level* levels, int pixel,
                                           const TermStaging<RealFor<T>>& staging) {
  using Real = RealFor<T>;
  using RowVec = Vec<T, kWidth>;
  constexpr int kUnroll = kSumLoadsInFlight / kVecs;
  const Problem& problem = params.problem;
  const int64_t image = params.partition.first_image + table;
  const int32_t row_bytes = problem.channels * sizeof(T);
  const auto channel_of = [&](int vec) -> int {
    return first_channel + (vec * kWarpSize + threadIdx.x % kWarpSize) * kWidth;
  };
  const T* sources[kVecs];
  const W* weights[kVecs];
#pragma unroll
  for (int vec = 0; vec < kVecs; ++vec) {
    // A lane past the last channel works on that one, in vain.
    const int channel = min(channel_of(vec), problem.channels - kWidth);
    sources[vec] = static_cast<const T*>(params.grad_output) +
                   image * problem.anchors * problem.channels + channel;
    weights[vec] = static_cast<const W*>(problem.weights) +
                   image * problem.anchors * problem.samples() * problem.groups +
                   params.group_channels.quotient(channel);
  }
  T* target =
      static_cast<T*>(params.grad_features) + image * problem.image_elements() + channel_of(0);

  Real sums[kVecs][kWidth] = {};
  PixelTerms<Real>(params, table, levels, pixel)
      .for_each_batch(staging, [&](int count, uint32_t ends) {
#pragma unroll 1
        for (int place = 0; place < count; place += kUnroll, ends >>= kUnroll) {
          RowVec rows[kUnroll][kVecs];
          Vec<W, 1> factors[kUnroll][kVecs];
#pragma unroll
          for (int nth = 0; nth < kUnroll; ++nth) {
            const StagedTerm<Real> term = staging.read(place + nth);
#pragma unroll
            for (int vec = 0; vec < kVecs; ++vec) {
              rows[nth][vec] = load_row<RowVec>(sources[vec], term.anchor, row_bytes);
              factors[nth][vec] =
                  load_row<Vec<W, 1>>(weights[vec], term.weight_row, problem.groups * sizeof(W));
            }
          }
          __syncwarp();
#pragma unroll
          for (int nth = 0; nth < kUnroll; ++nth) {
            const StagedTerm<Real> term = staging.read(place + nth);
#pragma unroll
            for (int vec = 0; vec < kVecs; ++vec) {
              const Real factor = term.factor * factors[nth][vec][0];
#pragma unroll
              for (int i = 0; i < kWidth; ++i) sums[vec][i] += factor * rows[nth][vec][i];
            }
            if ((ends >> nth & 1) == 0) continue;
            T* row = offset_by(target, term.pixel, row_bytes);
            __builtin_assume(__isGlobal(row));
#pragma unroll
            for (int vec = 0; vec < kVecs; ++vec) {
              if (channel_of(vec) < problem.channels) {
                T* own = row + vec * kWarpSize * kWidth;
                params.adds ? add_to_row(own, sums[vec]) : RowVec::write(own, sums[vec]);
              }
#pragma unroll
              for (Real& sum : sums[vec]) sum = 0;
            }
          }
        }
      });
}

template <class T, int kWidth, int kVecs>
__global__ __launch_bounds__(kThreads, sum_blocks(kWidth, kVecs)) void sum_pixels_kernel(
    const __grid_constant__ SumParams params) {
  using Real = RealFor<T>;
  __shared__ uint4 shared[TermStaging<Real>::bytes(kThreads) / sizeof(uint4)];
  int table = blockIdx.x;
  const int first_channel = params.slices.take_remainder(table) * kWarpSize * kVecs * kWidth;
  const int warp = params.image_blocks.take_remainder(table) * kWarps + warp_in_block();
  const Level* levels = stage_levels_or_exit(params.partition.levels);

  // A warp's pixels are spread over the image, so that all get a share of the coarse scales, where
  // a pixel has many terms. The skew keeps them from falling on the same place in each camera.
  const int slot = threadIdx.x % kWarpSize;
  int skewed = warp + slot * params.skew;
  const uint32_t place = static_cast<uint32_t>(slot) * params.image_warps.value() +
                         params.image_warps.take_remainder(skewed);
  const uint32_t pixels = params.problem.pixels;
  const int pixel = slot < params.warp_pixels ? min(place, pixels) : pixels;
  with_stored_type<Real>(params.problem.weights_dtype, [&]<class W>() {
    sum_pixels<T, W, kWidth, kVecs>(params, table, first_channel, levels, pixel,
                                    TermStaging<Real>(shared));
  });
}

template <class T, int kWidth, int kVecs>
void launch_sums(const Launch& launch, const Partition& partition, const void* grad_output,
                 const Gradients& gradients) {
  const Problem& problem = launch.problem;
  const int warp_pixels = sum_pixels_in_a_warp(problem);
  const int64_t image_blocks = ceil_div(problem.pixels, kWarps * warp_pixels);
  const SumParams params{.problem = problem,
                         .partition = partition,
                         .grad_output = grad_output,
                         .grad_features = gradients.features,
                         .adds = gradients.adds_to_features,
                         .warp_pixels = warp_pixels,
                         .skew = static_cast<int>(image_blocks * 3 / 32 * kWarps),
                         .image_warps = Divisor(image_blocks * kWarps),
                         .image_blocks = Divisor(image_blocks),
                         .slices = Divisor(ceil_div(problem.channels, kWarpSize * kVecs * kWidth)),
                         .chunks = Divisor(partition.plan.chunks),
                         .points = Divisor(problem.points),
                         .group_channels = Divisor(problem.group_channels)};
  const unsigned blocks =
      checked_grid(kCheck, partition.tables * image_blocks * params.slices.value());
  launch_kernel(sum_pixels_kernel<T, kWidth, kVecs>, Grid(blocks, kThreads, 0, launch.stream),
                params);
}

}  // namespace

void launch_feature_gradient(const Launch& launch, const sorted_scatter::Plan& plan,
                             const sorted_scatter::Buffers& buffers, const void* grad_output,
                             const Gradients& gradients,
                             const std::function<void()>& beside_the_sort) {
  const Problem& problem = launch.problem;
  dispatch_float(problem.features_dtype, [&]<class T>() {
    using Real = RealFor<T>;
    auto sum = launch_sums<T, 1, 1>;
    if constexpr (!std::is_same_v<T, double>) {
      constexpr int kWidth = kVecBytes / sizeof(T);
      if (moves_vecs(problem, {grad_output, gradients.features})) {
        sum = launch_sums<T, kWidth, 1>;
        if constexpr (sizeof(T) == sizeof(float)) {
          if (problem.channels % (2 * kWarpSize * kWidth) == 0) sum = launch_sums<T, kWidth, 2>;
        }
      }
    }
    sorted_scatter::launch<Real>(
        plan, buffers, launch.levels, CameraSampler<Real>{problem, Divisor(problem.scales)},
        launch.stream, beside_the_sort,
        [&](const Partition& partition) { sum(launch, partition, grad_output, gradients); });
  });
}

}  // namespace warpgather::deformable_aggregation
