// Launch shapes, chosen from sizes alone.
#pragma once

#include <cstdint>

#include "ms_deform_attn/problem.h"

#ifndef X_BT
#define X_BT 512
#define X_BB 2
#endif
#ifndef X_BOUNDS
#define X_BOUNDS X_BT, X_BB
#endif
#ifndef X_TILE
#define X_TILE 256
#endif
#define GATHER_BOUNDS __launch_bounds__(X_BOUNDS)

namespace warpgather::ms_deform_attn {

inline constexpr int kMaxGroupLanes = 8;

// See cuda_gather.cuh. All counts are powers of two.
struct GatherShape {
  bool packets;     // A lane reads 16 bytes at a time; otherwise one element.
  int lanes;        // In a group.
  int team;         // Lanes for one row.
  int threads;      // In a block.
  int block_heads;  // Adjacent heads in a block.
  int band_rows;    // See query_in_band_order; 0 keeps the queries' own order.
  bool heads_fastest;
};

struct ScatterShape {
  int tile_queries;
  int band_rows;
  int block_levels;
};

// `rows` is the output or its gradient.
GatherShape gather_shape(const Problem& problem, const void* rows);
ScatterShape scatter_shape(const Problem& problem);

// Keeps a block within the 64 KB of shared memory that the oldest supported GPUs have.
constexpr int max_scatter_tile(int64_t real_bytes) {
  return real_bytes == 4 ? X_TILE : 64;
}

constexpr bool clears_while_gathering(int64_t blocks, int64_t bytes) {
  return bytes <= blocks << 20;
}

}  // namespace warpgather::ms_deform_attn
