// What the two kernels that read the value share: which thread takes what, and the corner loads.
//
// A team of lanes takes one row, (batch, query, head). In each round every lane finds the cell of
// one sample. The team is one or more groups of `kLanes` lanes; a group then visits its lanes'
// samples in turn, each lane reading its own packet of the four corners' channels.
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
  int band_rows;
  Divisor points;
  Divisor head_groups;
  Divisor tiles;

  GatherParams(const Launch& launch, const GatherShape& shape)
      : problem(launch.problem),
        levels(launch.levels),
        team_log2(std::countr_zero<unsigned>(shape.team)),
        block_heads_log2(std::countr_zero<unsigned>(shape.block_heads)),
        band_rows(shape.band_rows),
        points(problem.points),
        head_groups(problem.heads / shape.block_heads),
        tiles(ceil_div(problem.queries, kGatherThreads / shape.team / shape.block_heads)) {}

  unsigned blocks() const {
    return checked_grid(kCheck, int64_t{problem.batch} * head_groups.value() * tiles.value());
  }
};

// One lane's view of its team's row. Lanes without a row stay, for the shuffles, with no samples.
template <class Real>
class Team {
 public:
  __device__ __forceinline__ explicit Team(const GatherParams& params)
      : size(1 << params.team_log2), lane(threadIdx.x & (size - 1)), params_(params) {
    const Problem& problem = params.problem;
    int image = blockIdx.x;
    const int tile = params.tiles.take_remainder(image);
    const int head_group = params.head_groups.take_remainder(image);
    const uint32_t team = threadIdx.x >> params.team_log2;
    const uint32_t tile_queries = kGatherThreads >> (params.team_log2 + params.block_heads_log2);
    const uint32_t head =
        (head_group << params.block_heads_log2) + (team & ((1 << params.block_heads_log2) - 1));
    uint32_t query = tile * tile_queries + (team >> params.block_heads_log2);
    has_row = query < problem.queries;

    // Where the query does not depend on the levels, the two loads overlap.
    if (params.band_rows > 0) {
      levels_ = stage_levels(params.levels);
      query =
          query_in_band_order(query, params.band_rows, problem.queries, levels_, problem.levels);
    }
    row = problem.row(image, query, head);
    first_sample = row * static_cast<uint32_t>(problem.samples);
    values = problem.head_values(image, head);
    upcoming_ = read(lane);
    if (params.band_rows == 0) levels_ = stage_levels(params.levels);
  }

  // This lane's sample in the round that starts at sample `first`. Rounds come in order, starting
  // over after the last; the next one's loads are in flight while this one is worked on.
  __device__ __forceinline__ Sample<Real> take_sample(int first, bool starts_over) {
    const Sample<Real> sample = upcoming_;
    const bool is_last = first + size >= params_.problem.samples;
    if (!is_last || starts_over) upcoming_ = read(is_last ? lane : first + size + lane);
    return sample;
  }

  __device__ __forceinline__ Level level(int first) const {
    return levels_[min(params_.points.quotient(first + lane), params_.problem.levels - 1)];
  }

  __device__ __forceinline__ bool has_sample(int sample) const {
    return has_row && sample < params_.problem.samples;
  }

  const int size;
  const int lane;
  bool has_row;
  int64_t row;
  int64_t first_sample;
  const std::byte* values;

 private:
  __device__ __forceinline__ Sample<Real> read(int sample) const {
    if (!has_sample(sample)) return {};
    return read_sample<Real>(params_.problem, first_sample + static_cast<uint32_t>(sample));
  }

  const GatherParams& params_;
  const Level* levels_;
  Sample<Real> upcoming_;
};

// All that the other lanes need to read a cell, in two words.
struct CellAddress {
  int32_t row;
  uint32_t width_and_inside;

  template <class Real>
  __device__ __forceinline__ static CellAddress of(const Cell<Real>& cell, const Level& level) {
    return {cell.row, static_cast<uint32_t>(level.width) << kCorners | cell.inside};
  }

  // The one that belongs to a lane of this lane's group.
  template <int kLanes>
  __device__ __forceinline__ CellAddress from_lane(int lane) const {
    return {__shfl_sync(kWholeWarp, row, lane, kLanes),
            __shfl_sync(kWholeWarp, width_and_inside, lane, kLanes)};
  }
};

// One lane's packet of channels, in any pixel of one head.
template <class T, int kWidth>
class CornerReader {
 public:
  __device__ __forceinline__ CornerReader(const Problem& problem, const std::byte* values,
                                          int channel)
      : left_(values + channel * sizeof(T)),
        right_(left_ + problem.pixel_stride),
        stride_(problem.pixel_stride),
        wanted_(channel < problem.channels ? (1 << kCorners) - 1 : 0) {}

  // Zeros, and no access, for a corner off the map or a packet past the last channel.
  __device__ __forceinline__ Packet<T, kWidth> read(CellAddress cell, int corner) const {
    const int32_t row = corner_row(cell.row, cell.width_and_inside >> kCorners, corner & 2);
    const std::byte* address = offset_by(corner % 2 == 0 ? left_ : right_, row, stride_);
    Packet<T, kWidth> packet;
    if (cell.width_and_inside & wanted_ & (1 << corner)) packet = Packet<T, kWidth>::read(address);
    return packet;
  }

 private:
  const std::byte* left_;
  const std::byte* right_;
  int32_t stride_;
  uint32_t wanted_;
};

// Calls `body.template operator()<T, kWidth, kLanes>()` with the kernel's constants for a shape.
template <class Body>
void dispatch_gather(DType dtype, const GatherShape& shape, const Body& body) {
  dispatch_float(dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      constexpr int kWidth = kPacketBytes / sizeof(T);
      if (shape.packets && shape.lanes == 2) return body.template operator()<T, kWidth, 2>();
      if (shape.packets && shape.lanes == 4) return body.template operator()<T, kWidth, 4>();
      if (shape.packets) return body.template operator()<T, kWidth, kMaxGroupLanes>();
    }
    body.template operator()<T, 1, kMaxGroupLanes>();
  });
}

}  // namespace warpgather::ms_deform_attn
