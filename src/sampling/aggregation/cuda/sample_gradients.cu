// The gradients of locations and weights.
//
// Work:     a warp owns up to 32 pairs of one anchor, with all their scales and channels, so it
//           finishes their sums by itself. A group of channels has from 4 to 32 lanes.
// Shared:   the levels; each warp's staged samples, and what each adds to its location's gradient.
// Schedule: zero the gradients of the pairs' weights, and stage the samples in view. For four at a
//           time, find the corners' dot products with the output's gradient, and reduce them by
//           shuffles. Each lane then adds up the scales of its own pair.
// Limit:    L2 bandwidth, since anchors share few rows.
#include <algorithm>
#include <bit>

#include "cuda/launch.cuh"
#include "sampling/aggregation/cuda/pair_iterator.cuh"
#include "sampling/aggregation/cuda/tuning.h"

namespace warpgather::deformable_aggregation {
namespace {

constexpr int kWarps = kSampleGradientThreads / kWarpSize;
// Samples that are worked on together. Each lane ends up with the dot products of one.
constexpr int kUnroll = 4;
constexpr int kSamplesInFlight = 2;

struct GradientParams {
  IteratorParams iterator;
  const void* grad_output;
  Gradients gradients;
  int group_lanes_log2;  // A group of channels has from 4 to 32 lanes.
  int warps;
  Divisor parts;  // Of an anchor.
};

// Called by the whole warp.
template <class W>
__device__ __forceinline__ void clear(W* first, int64_t count) {
  constexpr int kWidth = kVecBytes / sizeof(W);
  if (is_aligned(first, kVecBytes) && count % kWidth == 0) {
#pragma unroll 1
    for (int64_t i = threadIdx.x % kWarpSize; i < count / kWidth; i += kWarpSize) {
      reinterpret_cast<uint4*>(first)[i] = {};
    }
  } else {
#pragma unroll 1
    for (int64_t i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) first[i] = {};
  }
}

template <class T, class W, int kWidth>
class WarpGradients {
  using Real = RealFor<T>;
  using RowVec = Vec<T, kWidth>;

 public:
  // `location_sums` has room for two numbers for each staged sample.
  __device__ __forceinline__ WarpGradients(const GradientParams& params,
                                           PairIterator<Real, Pass::backward>& iterator, int anchor,
                                           Real* location_sums)
      : params_(params),
        problem_(params.iterator.problem),
        iterator_(iterator),
        anchor_(anchor),
        features_(static_cast<const T*>(problem_.features) +
                  params.iterator.anchors.quotient(anchor) * problem_.image_elements()),
        location_sums_(location_sums) {}

  __device__ __forceinline__ void write() {
    while (iterator_.advance()) {
      // Those in view are then written again, while they are still in the cache.
      if (params_.gradients.weights != nullptr) {
        const int64_t pair_weights = int64_t{problem_.scales} * problem_.groups;
        clear(static_cast<W*>(params_.gradients.weights) + first_weight() +
                  iterator_.first_pair * pair_weights,
              min(iterator_.end_pair - iterator_.first_pair, kWarpSize) * pair_weights);
      }
      Pair<Real> location{0, 0};
      for (int first = 0; first < iterator_.round_samples; first += kWarpSize) {
        const int count = iterator_.stage(first);
#pragma unroll 1
        for (int group = 0; group < problem_.groups;
             group += kWarpSize >> params_.group_lanes_log2) {
          visit_staged(count, group);
        }
        __syncwarp();
        const SampleRange own = iterator_.own_samples();
#pragma unroll 1
        for (int place = max(own.first - first, 0);
             place < min(own.first + own.count - first, count); ++place) {
          location.x += location_sums_[2 * place];
          location.y += location_sums_[2 * place + 1];
        }
      }
      write_location(location);
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ int64_t first_weight() const {
    return int64_t{anchor_} * problem_.samples() * problem_.groups;
  }

  // Adds the products of the corners with the output's gradient, over the vecs of `kUnroll` lanes.
  // At each step of that sum a lane keeps half of the samples and sends the others to its partner.
  __device__ __forceinline__ void add_dots(int place, int channel, bool has_channel,
                                           Real (&totals)[kCorners]) const {
    const T* features = features_ + channel;
    const int32_t idle = has_channel ? 0 : -1;  // Makes any row negative.
    const auto gradient = load_row<RowVec>(static_cast<const T*>(params_.grad_output) + channel,
                                           anchor_ | idle, problem_.channels * sizeof(T));
    RowVec corners[kUnroll][kCorners];
    const auto load = [&](int nth) {
      const StagedSample<Real> sample = iterator_.staged(place + nth);
#pragma unroll
      for (int corner = 0; corner < kCorners; ++corner) {
        corners[nth][corner] =
            load_row<RowVec>(features, sample.rows[corner] | idle, problem_.channels * sizeof(T));
      }
    };
    Real dots[kUnroll][kCorners] = {};
#pragma unroll
    for (int nth = 0; nth < kSamplesInFlight - 1; ++nth) load(nth);
#pragma unroll
    for (int nth = 0; nth < kUnroll; ++nth) {
      if (nth + kSamplesInFlight - 1 < kUnroll) load(nth + kSamplesInFlight - 1);
      __syncwarp();
#pragma unroll
      for (int corner = 0; corner < kCorners; ++corner) {
        Real& dot = dots[nth][corner];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) dot += gradient[i] * corners[nth][corner][i];
#pragma unroll
        for (int apart = 1; apart < kUnroll; apart *= 2) {
          if ((nth + 1) % (2 * apart) == 0)
            dot = reduce_scatter(dots[nth - apart][corner], dot, apart);
        }
      }
    }
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) totals[corner] += dots[kUnroll - 1][corner];
  }

  // For as many groups as the warp has lanes for.
  __device__ __forceinline__ void visit_staged(int count, int first_group) const {
    const int group_lanes = 1 << params_.group_lanes_log2;
    const int group = first_group + (lane() >> params_.group_lanes_log2);
    const int group_lane = lane() & (group_lanes - 1);
    const bool has_group = group < problem_.groups;
    const int64_t group_weight = first_weight() + group;
    const int32_t sample_bytes = problem_.groups * sizeof(W);
#pragma unroll 1
    for (int place = 0; place < count; place += kUnroll) {
      const int own = place + lane() % kUnroll;
      const auto weight =
          load_row<Vec<W, 1>>(static_cast<const W*>(problem_.weights) + group_weight,
                              has_group ? iterator_.staged(own).weight_row : -1, sample_bytes);
      Real dots[kCorners] = {};
      int first = 0;
#pragma unroll 1
      do {
        const int within = first + group_lane * kWidth;
        add_dots(place, group * problem_.group_channels + within,
                 has_group && within < problem_.group_channels, dots);
        first += group_lanes * kWidth;
      } while (first < problem_.group_channels);

      const StagedSample<Real> sample = iterator_.staged(own);
      const Level level = iterator_.levels[sample.level];
      auto [u, v, weight_gradient] = sample_gradient(dots, sample.fx, sample.fy, weight[0],
                                                     BilinearSampler::scale<Real>(level), true);
      const Real sum = warp_reduce<kWarpSize, 2 * kUnroll>(reduce_scatter(u, v, kUnroll));
      Real& location_sum = location_sums_[2 * own + lane() / kUnroll % 2];
      if (lane() < 2 * kUnroll) location_sum = first_group == 0 ? sum : location_sum + sum;

      weight_gradient = warp_reduce(weight_gradient, group_lanes, kUnroll);
      W* target = offset_by(static_cast<W*>(params_.gradients.weights) + group_weight,
                            iterator_.number_of(sample), sample_bytes);
      __builtin_assume(__isGlobal(target));
      if (params_.gradients.weights != nullptr && has_group && group_lane < kUnroll &&
          sample.weight_row >= 0) {
        *target = narrow<W>(weight_gradient);
      }
    }
  }

  __device__ __forceinline__ void write_location(Pair<Real> gradient) const {
    const int pair = iterator_.first_pair + lane();
    if (params_.gradients.locations == nullptr || pair >= iterator_.end_pair) return;
    with_stored_type<Real>(problem_.locations_dtype, [&]<class L>() {
      L* target = static_cast<L*>(params_.gradients.locations) +
                  2 * (int64_t{anchor_} * problem_.pairs() + pair);
      target[0] = narrow<L>(gradient.x);
      target[1] = narrow<L>(gradient.y);
    });
  }

  const GradientParams& params_;
  const Problem& problem_;
  PairIterator<Real, Pass::backward>& iterator_;
  int anchor_;
  const T* features_;
  Real* location_sums_;
};

template <class T, int kWidth>
__global__ __launch_bounds__(
    kSampleGradientThreads,
    sample_gradient_blocks(
        sizeof(T),
        kWidth)) void sample_gradients_kernel(const __grid_constant__ GradientParams params) {
  using Real = RealFor<T>;
  extern __shared__ uint4 shared[];
  __shared__ Real location_sums[kWarps][2 * kWarpSize];
  const int warp = warp_in_block();
  const bool has_work = blockIdx.x * kWarps + warp < params.warps;
  int anchor = has_work ? blockIdx.x * kWarps + warp : 0;
  const int part = params.parts.take_remainder(anchor);
  PairIterator<Real, Pass::backward> iterator(params.iterator, anchor, part, shared);
  if (has_work) {
    with_stored_type<Real>(params.iterator.problem.weights_dtype, [&]<class W>() {
      WarpGradients<T, W, kWidth>(params, iterator, anchor, location_sums[warp]).write();
    });
  }
  if (blockIdx.x + 1 == gridDim.x) pdl_wait();
}

template <class T, int kWidth>
void launch_as(const Launch& launch, const void* grad_output, const Gradients& gradients,
               bool uses_pdl) {
  const Problem& problem = launch.problem;
  const int warp_pairs = sample_gradient_pairs(problem);
  const Divisor parts(ceil_div(problem.pairs(), warp_pairs));
  const unsigned group_lanes = std::clamp(problem.group_channels / kWidth, kUnroll, kWarpSize);
  const GradientParams params{
      .iterator = {launch, warp_pairs},
      .grad_output = grad_output,
      .gradients = gradients,
      .group_lanes_log2 = std::countr_zero(std::bit_ceil(group_lanes)),
      .warps = static_cast<int>(checked_grid(kCheck, problem.all_anchors() * parts.value())),
      .parts = parts};
  const Grid grid(static_cast<unsigned>(ceil_div(params.warps, kWarps)), kSampleGradientThreads,
                  PairIterator<RealFor<T>, Pass::backward>::shared_bytes(kSampleGradientThreads),
                  launch.stream, uses_pdl);
  launch_kernel(sample_gradients_kernel<T, kWidth>, grid, params);
}

}  // namespace

void launch_sample_gradients(const Launch& launch, const void* grad_output,
                             const Gradients& gradients, bool uses_pdl) {
  dispatch_float(launch.problem.features_dtype, [&]<class T>() {
    auto run = launch_as<T, 1>;
    if constexpr (!std::is_same_v<T, double>) {
      if (moves_vecs(launch.problem, {launch.problem.features, grad_output})) {
        run = launch_as<T, kVecBytes / sizeof(T)>;
      }
    }
    run(launch, grad_output, gradients, uses_pdl);
  });
}

}  // namespace warpgather::deformable_aggregation
