// Which thread of a gather kernel takes which query head and sample.
//
// A subwarp is a power of two of adjacent lanes. It takes one query head, and in further steps the
// same head of other queries. It goes through the samples in rounds, in which each lane locates
// one.
#pragma once

#include <bit>

#include "core/divisor.h"
#include "cuda/warp.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"

namespace warpgather::ms_deform_attn {

struct GatherParams {
  Problem problem;
  LevelSource levels;
  int stripe_lines;
  int subwarp_log2;
  int block_heads_log2;
  int step_queries;
  int steps;
  Divisor points;
  // A block's index is made of these, the fastest-varying first. One count of groups is 1.
  Divisor inner_head_groups;
  Divisor tiles;
  Divisor outer_head_groups;

  GatherParams(const Launch& launch, const GatherShape& shape)
      : problem(launch.problem),
        levels(launch.levels),
        stripe_lines(shape.stripe_lines),
        subwarp_log2(std::countr_zero<unsigned>(shape.subwarp)),
        block_heads_log2(std::countr_zero<unsigned>(shape.block_heads)),
        step_queries(shape.threads / shape.subwarp / shape.block_heads),
        steps(shape.steps),
        points(problem.points),
        inner_head_groups(shape.interleaves_heads ? problem.heads / shape.block_heads : 1),
        tiles(ceil_div(problem.queries, step_queries * steps)),
        outer_head_groups(shape.interleaves_heads ? 1 : problem.heads / shape.block_heads) {}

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

// One lane's view of its subwarp. Lanes without a query or a sample stay, for the others' sake.
// They read the last one that there is, and skip it.
template <class G, Pass kPass>
class Subwarp {
  using Real = typename G::Real;

 public:
  // `problem` is that of `params`, in the kernel's specialization.
  __device__ __forceinline__ Subwarp(const GatherParams& params, const Problem& problem)
      : size(1 << params.subwarp_log2),
        lane(threadIdx.x & (size - 1)),
        params_(params),
        problem_(problem) {
    int image = blockIdx.x;
    int head_group = params.inner_head_groups.take_remainder(image);
    const uint32_t tile = params.tiles.take_remainder(image);
    head_group += params.outer_head_groups.take_remainder(image);
    const uint32_t subwarp = threadIdx.x >> params.subwarp_log2;
    head_ =
        (head_group << params.block_heads_log2) + (subwarp & ((1 << params.block_heads_log2) - 1));
    first_position_ =
        tile * params.step_queries * params.steps + (subwarp >> params.block_heads_log2);
    first_query_ = int64_t{image} * problem.queries;
    values = problem.head_values(image, head_);

    // Where the query does not depend on the levels, the two loads overlap.
    if (!is_reordered()) look_ahead();
    constexpr bool kAreInline = G::kSpec != Specialization::general;
    levels_ = kPass == Pass::forward ? stage_levels<kPass, kAreInline>(params.levels)
                                     : stage_levels_or_exit<kAreInline>(params.levels);
    if (!is_reordered()) return;
    const uint32_t position = min(position_in(lane), problem.queries - 1);
    own_query_ = query_in_stripe_order(position, params.stripe_lines, problem.queries, levels_,
                                       problem.levels);
    look_ahead();
  }

  // Moves to a step's query, unless no subwarp of the warp has one.
  __device__ __forceinline__ bool start(int step) {
    has_query = step < params_.steps && position_in(step) < problem_.queries;
    if (!__any_sync(kWholeWarp, has_query)) return false;
    query_ = next_query_;
    next_query_ = query_in(min(step + 1, params_.steps - 1));
    if constexpr (G::kSpec != Specialization::plain) prefetch_next_query_head();
    if (problem_.softmax) find_softmax();
    return true;
  }

  __device__ __forceinline__ const Level* levels() const { return levels_; }
  __device__ __forceinline__ SampleId first() const { return id_of(query_, 0); }
  __device__ __forceinline__ int64_t next_query_head() const {
    return id_of(next_query_, 0).query_head;
  }

  // This lane's sample in the round that starts at sample `round`. In the plain specialization,
  // rounds must come in order and once: the next one's loads are in flight while this one is worked
  // on.
  __device__ __forceinline__ LaneSample<Real> sample(int round) {
    const SampleId ids[] = {id_of(query_, number_in(round))};
    const int level_index = level_of_sample(problem_, params_.points, levels_, number_in(round));
    const Level level = levels_[level_index];
    const Site site{level, static_cast<int32_t>(query_), static_cast<int32_t>(number_in(round))};
    Sample<Real> samples[1];
    if constexpr (G::kSpec == Specialization::plain) {
      samples[0] = upcoming_.at(problem_, site);
      const bool is_last = round + size >= problem_.samples;
      upcoming_.read(problem_,
                     id_of(is_last ? next_query_ : query_, number_in(is_last ? 0 : round + size)));
    } else {
      read_samples<typename G::Sampler>(
          problem_, ids, level_index, [&](int) { return site; }, samples);
    }
    if (problem_.softmax) samples[0].weight = softmax.weight(samples[0].weight);
    const bool exists = has_query && round + lane < problem_.samples;
    if (!exists) samples[0].cell.inside = 0;
    return {samples[0], ids[0], level_index, level, exists};
  }

  __device__ __forceinline__ Real sum(Real term) const { return warp_reduce(term, size); }

  const int size;
  const int lane;
  const std::byte* values;
  bool has_query;
  Softmax<Real> softmax{};

 private:
  __device__ __forceinline__ bool is_reordered() const {
    return G::kTaps == kCorners && params_.stripe_lines > 0;
  }

  __device__ __forceinline__ uint32_t position_in(int step) const {
    return first_position_ + step * params_.step_queries;
  }

  __device__ __forceinline__ uint32_t query_in(int step) const {
    return is_reordered() ? __shfl_sync(kWholeWarp, own_query_, step, size)
                          : min(position_in(step), problem_.queries - 1);
  }

  __device__ __forceinline__ uint32_t number_in(int round) const {
    return min(round + lane, problem_.samples - 1);
  }

  __device__ __forceinline__ SampleId id_of(uint32_t query, uint32_t number) const {
    return SampleId::of(problem_, first_query_ + query, head_, number);
  }

  __device__ __forceinline__ void prefetch_next_query_head() const {
    prefetch_samples(problem_, first_query_ + next_query_, head_, lane, params_.subwarp_log2);
  }

  __device__ __forceinline__ void look_ahead() {
    next_query_ = query_in(0);
    if constexpr (G::kSpec == Specialization::plain) {
      upcoming_.read(problem_, id_of(next_query_, number_in(0)));
    } else {
      prefetch_next_query_head();
    }
  }

  __device__ __forceinline__ void find_softmax() {
    constexpr int kAtOnce = 4;
    const int64_t first_logit = first().weight;
    Real logits[kAtOnce];
    const auto read = [&](int begin) {
      with_stored_type<Real>(problem_.weights_dtype, [&]<class T>() {
        const T* own_logits = static_cast<const T*>(problem_.weights) + first_logit;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int sample = begin + i * size + lane;
          logits[i] =
              sample < problem_.samples ? read_element<T>(own_logits, sample) : Real{-INFINITY};
        }
      });
    };
    // Backwards and then forwards, so that the first few are read once.
    const int last = (problem_.samples - 1) & -(kAtOnce * size);
    softmax = {.largest = -INFINITY, .scale = 0};
#pragma unroll 1
    for (int begin = last; begin >= 0; begin -= kAtOnce * size) {
      read(begin);
#pragma unroll
      for (const Real logit : logits) softmax.largest = fmax(softmax.largest, logit);
    }
    softmax.largest =
        warp_reduce(softmax.largest, size, 1, [](Real a, Real b) { return fmax(a, b); });
#pragma unroll 1
    for (int begin = 0; begin <= last; begin += kAtOnce * size) {
      if (begin > 0) read(begin);
#pragma unroll
      for (const Real logit : logits) softmax.scale += softmax.unscaled(logit);
    }
    softmax.scale = reciprocal(sum(softmax.scale));
  }

  const GatherParams& params_;
  const Problem& problem_;
  const Level* levels_;
  int64_t first_query_;
  uint32_t first_position_;
  uint32_t head_;
  uint32_t own_query_ = 0;  // If queries are reordered, each lane finds that of one step.
  uint32_t query_;
  uint32_t next_query_;
  std::conditional_t<G::kSpec == Specialization::plain, PlainSample<typename G::Sampler>, bool>
      upcoming_;
};

}  // namespace warpgather::ms_deform_attn
