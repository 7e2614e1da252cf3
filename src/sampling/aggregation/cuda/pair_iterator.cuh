// How a warp finds the samples that are in view, among some pairs of one anchor.
//
// In a round each lane looks at one pair. Then each locates one scale of a pair that is in view,
// and stages it for all to read.
#pragma once

#include "core/divisor.h"
#include "cuda/vec.cuh"
#include "cuda/warp.cuh"
#include "sampling/aggregation/cuda/kernels.cuh"
#include "sampling/samplers/bilinear.h"

namespace warpgather::deformable_aggregation {

struct IteratorParams {
  Problem problem;
  LevelSource levels;
  int warp_pairs;
  Divisor anchors;
  Divisor cameras;
  Divisor scales;

  IteratorParams(const Launch& launch, int pairs_in_a_warp)
      : problem(launch.problem),
        levels(launch.levels),
        warp_pairs(pairs_in_a_warp),
        anchors(problem.anchors),
        cameras(problem.cameras),
        scales(problem.scales) {}
};

template <class Real>
struct alignas(16) StagedSample {
  int32_t rows[kCorners];  // Negative off the map, and past the last sample.
  Real fx;
  Real fy;
  int32_t weight_row;  // Negative past the last sample.
  int32_t level;
};

template <class Real, Pass kPass>
class PairIterator {
  using Samples = WarpStaging<StagedSample<Real>, kWarpSize>;
  using Lanes = WarpStaging<int, kWarpSize>;

 public:
  __host__ __device__ static constexpr int shared_bytes(int threads) {
    return Samples::bytes(threads) + Lanes::bytes(threads);
  }

  // Made by the whole block. `anchor` is counted through the batch, and has a warp for each `part`.
  __device__ __forceinline__ PairIterator(const IteratorParams& params, int64_t anchor, int part,
                                          void* shared)
      : first_pair(part * params.warp_pairs - kWarpSize),
        end_pair(min(first_pair + kWarpSize + params.warp_pairs, params.problem.pairs())),
        params_(params),
        anchor_(anchor),
        samples_(shared),
        lanes_(static_cast<std::byte*>(shared) + Samples::bytes(blockDim.x)) {
    look_ahead();
    levels = kPass == Pass::forward ? stage_levels<kPass>(params.levels)
                                    : stage_levels_or_exit(params.levels);
  }

  // Moves to the next round, or returns false after the last.
  __device__ __forceinline__ bool advance() {
    first_pair += kWarpSize;
    if (first_pair >= end_pair) return false;
    location_ = upcoming_;
    look_ahead();
    const bool counts = is_in_view(location_.x, location_.y);
    in_view_ = __ballot_sync(kWholeWarp, counts);
    round_samples = __popc(in_view_) * params_.problem.scales;
    if (counts) lanes_.write(rank(), lane());
    __syncwarp();
    return true;
  }

  // Stages the round's samples from `first` on, and returns how many.
  __device__ __forceinline__ int stage(int first) const {
    const Problem& problem = params_.problem;
    const bool exists = first + lane() < round_samples;
    int nth = exists ? first + lane() : 0;
    const int scale = params_.scales.take_remainder(nth);
    const int owner = lanes_.read(nth);
    int point = first_pair + owner;
    const int level_index = params_.cameras.take_remainder(point) * problem.scales + scale;
    const int weight_row = problem.weight_row(point, level_index);
    const Level level = levels[level_index];
    Cell<Real> cell = BilinearSampler::locate(__shfl_sync(kWholeWarp, location_.x, owner),
                                              __shfl_sync(kWholeWarp, location_.y, owner), level);
    if (!exists) cell.inside = 0;
    StagedSample<Real> sample{
        .fx = cell.fx, .fy = cell.fy, .weight_row = exists ? weight_row : -1, .level = level_index};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      sample.rows[corner] = corner_row_or_none(cell, level.width, corner);
    }
    prefetch(static_cast<const std::byte*>(problem.weights) +
             (anchor_ * problem.samples() + weight_row) * problem.groups *
                 size_of(problem.weights_dtype));
    samples_.stage(sample);
    return min(round_samples - first, kWarpSize);
  }

  __device__ __forceinline__ StagedSample<Real> staged(int place) const {
    return samples_.read(place);
  }

  // Within the anchor, which is where its weights' gradients go.
  __device__ __forceinline__ int number_of(const StagedSample<Real>& sample) const {
    const Problem& problem = params_.problem;
    if (problem.weight_point_stride != 1) return sample.weight_row;
    return (sample.weight_row - sample.level * problem.weight_level_stride) * problem.levels() +
           sample.level;
  }

  // Those of this lane's pair, among the round's.
  __device__ __forceinline__ SampleRange own_samples() const {
    const int scales = params_.problem.scales;
    return {.first = rank() * scales, .count = (in_view_ >> lane() & 1) != 0 ? scales : 0};
  }

  int first_pair;  // Of this round.
  const int end_pair;
  int round_samples = 0;
  const Level* levels;

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ int rank() const { return __popc(in_view_ & ((1U << lane()) - 1)); }

  __device__ __forceinline__ void look_ahead() {
    const Problem& problem = params_.problem;
    const int pair = first_pair + kWarpSize + lane();
    upcoming_ = {0, 0};
    if (pair >= end_pair) return;
    upcoming_ = read_pair<Real>(problem.locations, problem.locations_dtype,
                                anchor_ * problem.pairs() + pair);
  }

  const IteratorParams& params_;
  int64_t anchor_;
  Samples samples_;
  Lanes lanes_;  // Those whose pairs are in view.
  uint32_t in_view_;
  Pair<Real> location_;
  Pair<Real> upcoming_;
};

}  // namespace warpgather::deformable_aggregation
