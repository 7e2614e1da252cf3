// Which thread of a gather kernel takes which row and sample.
//
// A team of lanes takes a row, (batch, query, head), and then in further steps the same head of
// other queries. It goes through a row's samples in rounds, in which each lane locates one.
#pragma once

#include <bit>

#include "common/cuda/divisor.cuh"
#include "ms_deform_attn/cuda_kernels.cuh"
#include "ms_deform_attn/cuda_samples.cuh"

namespace warpgather::ms_deform_attn {

struct GatherParams {
  Problem problem;
  LevelSource levels;
  int team_log2;
  int block_heads_log2;
  int step_queries;
  int steps;
  int band_rows;
  int prefetches;
  Divisor points;
  // A block's index is made of these, the fastest-varying first. One count of groups is 1.
  Divisor inner_head_groups;
  Divisor tiles;
  Divisor outer_head_groups;

  GatherParams(const Launch& launch, const GatherShape& shape)
      : problem(launch.problem),
        levels(launch.levels),
        team_log2(std::countr_zero<unsigned>(shape.team)),
        block_heads_log2(std::countr_zero<unsigned>(shape.block_heads)),
        step_queries(shape.threads / shape.team / shape.block_heads),
        steps(shape.steps),
        band_rows(shape.band_rows),
        prefetches(shape.prefetches),
        points(problem.points),
        inner_head_groups(shape.heads_take_turns ? problem.heads / shape.block_heads : 1),
        tiles(ceil_div(problem.queries, step_queries * steps)),
        outer_head_groups(shape.heads_take_turns ? 1 : problem.heads / shape.block_heads) {}

  unsigned blocks() const {
    return checked_grid(problem.check, int64_t{problem.batch} * inner_head_groups.value() *
                                           tiles.value() * outer_head_groups.value());
  }
};

template <class Real>
struct LaneSample : Sample<Real> {
  SampleId id;
  int level_index;
  Level level;
  bool exists;
};

// One lane's view of its team. Lanes without a row or a sample stay, for the others' sake. They
// read the last one that there is, and skip it.
template <class Real>
class Team {
 public:
  __device__ __forceinline__ explicit Team(const GatherParams& params)
      : size(1 << params.team_log2), lane(threadIdx.x & (size - 1)), params_(params) {
    const Problem& problem = params.problem;
    int image = blockIdx.x;
    int head_group = params.inner_head_groups.take_remainder(image);
    const uint32_t tile = params.tiles.take_remainder(image);
    head_group += params.outer_head_groups.take_remainder(image);
    const uint32_t team = threadIdx.x >> params.team_log2;
    head_ = (head_group << params.block_heads_log2) + (team & ((1 << params.block_heads_log2) - 1));
    first_position_ = tile * params.step_queries * params.steps + (team >> params.block_heads_log2);
    first_query_ = int64_t{image} * problem.queries;
    values = problem.head_values(image, head_);

    // Where the query does not depend on the levels, the two loads overlap.
    if (params.band_rows == 0 && params.prefetches & 2) prefetch_row(query_in(0));
    levels_ = stage_levels(params.levels);
    if (params.band_rows > 0) {
      banded_query_ = query_in_band_order(position_in(lane), params.band_rows, problem.queries,
                                          levels_, problem.levels);
    }
  }

  // Moves to a step's row, unless no team of the warp has one.
  __device__ __forceinline__ bool start(int step) {
    has_row = step < params_.steps && position_in(step) < params_.problem.queries;
    if (!__any_sync(kWholeWarp, has_row)) return false;
    first = first_sample_of(query_in(step));
    if (step + 1 < params_.steps && params_.prefetches & 1) prefetch_row(query_in(step + 1));
    if (params_.problem.softmax) find_softmax();
    return true;
  }

  // This lane's sample in the round that starts at sample `round`.
  template <int kTaps>
  __device__ __forceinline__ LaneSample<Real> sample(int round) const {
    const Problem& problem = params_.problem;
    const uint32_t number = min(round + lane, problem.samples - 1);
    const SampleId ids[] = {{first.query, first.row, first.index + number}};
    const int level_index = level_of_sample(problem, params_.points, levels_, number);
    const Level level = levels_[level_index];
    Sample<Real> samples[1];
    if constexpr (kTaps == 1) {
      read_pixels(problem, ids, [&](int) { return level; }, samples);
    } else {
      read_bilinear(problem, ids, level_index, level, samples);
    }
    if (problem.softmax) samples[0].weight = softmax.weight(samples[0].weight);
    const bool exists = has_row && round + lane < problem.samples;
    if (!exists) samples[0].cell.inside = 0;
    return {samples[0], ids[0], level_index, level, exists};
  }

  // Over the team's lanes that are a multiple of `apart` from this one.
  __device__ __forceinline__ Real sum(Real term, int apart = 1) const {
#pragma unroll 1
    for (; apart < size; apart *= 2) term += __shfl_xor_sync(kWholeWarp, term, apart);
    return term;
  }

  const int size;
  const int lane;
  const std::byte* values;
  bool has_row;
  SampleId first;
  Softmax<Real> softmax{};

 private:
  __device__ __forceinline__ uint32_t position_in(int step) const {
    return first_position_ + step * params_.step_queries;
  }

  // In band order, each lane has found the query of one step.
  __device__ __forceinline__ uint32_t query_in(int step) const {
    const uint32_t query = params_.band_rows == 0
                               ? position_in(step)
                               : __shfl_sync(kWholeWarp, banded_query_, step, size);
    return min(query, params_.problem.queries - 1);
  }

  __device__ __forceinline__ SampleId first_sample_of(uint32_t query) const {
    return SampleId::of(params_.problem, first_query_ + query, head_, 0);
  }

  __device__ __forceinline__ void prefetch_row(uint32_t query) const {
    prefetch_samples(params_.problem, first_sample_of(query).row, lane, params_.team_log2);
  }

  __device__ __forceinline__ void find_softmax() {
    const Problem& problem = params_.problem;
    with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
      constexpr int kAtOnce = 4;
      const T* logits = static_cast<const T*>(problem.weights) + first.index;
      const auto for_each_logit = [&](const auto& body) {
#pragma unroll 1
        for (int begin = lane; begin < problem.samples; begin += kAtOnce * size) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            const int sample = begin + i * size;
            const Real logit = read_element<T>(logits, min(sample, problem.samples - 1));
            body(sample < problem.samples ? logit : Real{-INFINITY});
          }
        }
      };
      softmax = {.largest = -INFINITY, .scale = 0};
      for_each_logit([&](Real logit) { softmax.largest = fmax(softmax.largest, logit); });
#pragma unroll 1
      for (int apart = 1; apart < size; apart *= 2) {
        softmax.largest =
            fmax(softmax.largest, __shfl_xor_sync(kWholeWarp, softmax.largest, apart));
      }
      for_each_logit([&](Real logit) { softmax.scale += softmax.unscaled(logit); });
    });
    softmax.scale = 1 / sum(softmax.scale);
  }

  const GatherParams& params_;
  const Level* levels_;
  int64_t first_query_;
  uint32_t first_position_;
  uint32_t head_;
  uint32_t banded_query_ = 0;
};

}  // namespace warpgather::ms_deform_attn
