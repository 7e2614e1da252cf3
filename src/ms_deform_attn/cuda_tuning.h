// Launch shapes, chosen from sizes and alignment alone. Measurements are from an H100.
#pragma once

#include <cstdint>
#include <optional>

#include "common/cuda/sorted_scatter/plan.h"
#include "ms_deform_attn/problem.h"

namespace warpgather::ms_deform_attn {

// 80 registers a thread. With 64, encoders' forward passes gain 4% but small inputs lose 10%.
inline constexpr int kGatherThreads = 128;
inline constexpr int kGatherBlocksPerSm = 6;
inline constexpr int kMaxGroupLanes = 8;

// See cuda_gather.cuh. All counts are powers of two.
struct GatherShape {
  bool packets;     // A lane reads 16 bytes at a time; otherwise one element.
  int lanes;        // In a group.
  int team;         // Lanes for one row.
  int block_heads;  // Adjacent heads in a block; divides their number.
  int band_rows;    // See query_in_band_order; 0 keeps the queries' own order.
};

// `rows` is the output or its gradient.
GatherShape gather_shape(const Problem& problem, const void* rows);

// How the value's gradient is sorted, or nothing if it is summed with atomics.
std::optional<sorted_scatter::Plan> sorted_scatter_plan(const Problem& problem, bool repeatable);

// Zeroing the sums in the gather kernel saves 4 to 25 us over a launch of its own, as long as there
// are blocks enough to share the work.
constexpr bool clears_while_gathering(int64_t blocks, int64_t bytes) {
  return bytes <= blocks << 17;
}

// Sorting 2048 samples at once gains 10% on scattered ones, but loses 6% on an encoder's.
inline constexpr int kScatterThreads = 256;
inline constexpr int kScatterThreadSamples = 4;
inline constexpr int kScatterBlocksPerSm = 4;

// Keeps a block within the 64 KB of shared memory that the oldest supported GPUs have.
constexpr int max_scatter_tile(int64_t real_bytes) {
  return real_bytes == 4 ? 256 : 64;
}

struct ScatterShape {
  int tile_queries;
  int band_rows;
};

ScatterShape scatter_shape(const Problem& problem);

}  // namespace warpgather::ms_deform_attn
