// Launch shapes, chosen from sizes and alignment alone. Measurements are from an H100.
#pragma once

#include <cstdint>

#include "sampling/attention/problem.h"
#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::ms_deform_attn {

// A guess that only changes the order of work: the queries are the pixels.
inline bool looks_like_encoder(const Problem& problem) {
  return problem.queries == problem.pixels;
}

// Rows are read often enough to come from a cache, not from memory.
inline bool reuses_cached_rows(const Problem& problem) {
  return int64_t{problem.queries} * problem.samples >= int64_t{4} * problem.pixels;
}

inline constexpr int kMaxGroupLanes = 8;

// Bilinear kernels get 80 registers. With 64 and four loads, encoders gain 1% but the smallest
// inputs lose 15%; with 128 and sixteen, encoders lose 8%.
constexpr int gather_threads_per_sm(int taps) {
  return taps == 1 ? 1024 : 768;
}

WARPGATHER_INLINE constexpr int forward_loads_in_flight(int taps) {
  return taps == 1 ? 4 : 8;
}

// Eight would spill registers in 16 bits, and cost 5%.
WARPGATHER_INLINE constexpr int dot_loads_in_flight(int taps, int64_t element_bytes) {
  return taps == 1 || element_bytes == 2 ? 4 : 8;
}

// What a kernel knows of the samples when it is compiled. In all but the general specialization,
// levels are few and have equal points, and samples are dense, aligned, and counted in 31 bits.
enum class Specialization : uint8_t {
  general,
  plain,  // float32 weights, and the sampler's usual locations.
  layer,  // Reference points, and offsets and logits in the value's dtype.
};

Specialization specialization_of(const Problem& problem);

// See mma_dots.
WARPGATHER_INLINE constexpr bool has_mma_dots(Specialization spec, int width, int lanes, int taps) {
  return spec != Specialization::general && width == 8 && lanes == 4 && taps == kCorners;
}

// See gather/subwarp.cuh. All counts but `steps` are powers of two.
struct GatherShape {
  Specialization spec;     // Not general only if a row is one slice: see Gather::known.
  int width;               // Elements in a vector.
  int vecs;                // That a lane reads of one row.
  int lanes;               // In a group.
  int subwarp;             // Lanes for one query head.
  int threads;             // In a block.
  int block_heads;         // Adjacent heads in a block; divides their number.
  int steps;               // Queries for a subwarp; in stripe order, at most its lanes.
  int stripe_lines;        // See query_in_stripe_order; 0 keeps the queries' own order.
  bool interleaves_heads;  // Consecutive blocks differ in their heads, not in their queries.
};

// `rows` is the output or its gradient.
GatherShape gather_shape(const Problem& problem, const void* rows, bool is_backward);

// Under a softmax, the gradients of a query head's weights wait in shared memory, or in the
// workspace.
inline bool spills_weight_gradients(const Problem& problem) {
  return problem.softmax && problem.samples > 64;
}

int waiting_bytes_per_thread(const Problem& problem, int subwarp);

// Zeroing the sums in the gather kernel saves 4 to 25 us over a launch of its own, as long as there
// are threads enough to share the work.
constexpr bool clears_while_gathering(int64_t threads, int64_t bytes) {
  return bytes <= threads << 10;
}

// See scatter/sort_queries.cu.
struct QuerySort {
  enum Key : uint8_t { none, pixels, samples };

  Key key = none;
  int tile_queries = 0;
};

// Sorting 2048 samples at once, not 1024, gains 9 to 13% on scattered ones, and loses 3% on some
// encoders' samples.
inline constexpr int kScatterThreads = 512;
inline constexpr int kScatterBlocksPerSm = 2;
inline constexpr int kMaxScatterTile = 512;

struct ScatterShape {
  int tile_queries;
  int block_levels;
};

inline constexpr int kMinScatterTile = 32;

// In a tile, if a block has room for them and there are blocks enough.
int most_scatter_queries(const Problem& problem);

// A block has room for so many samples in its sort, and so many queries' gradients.
ScatterShape scatter_shape(const Problem& problem, int most_samples, int most_queries);

// Whether the atomic scatter moves four channels at a time.
bool scatters_vectors(const Problem& problem, const void* grad_output, const void* sums);

// What scatter/small_map.cu has room for.
inline constexpr int kSmallMapPixels = 512;
inline constexpr int kSmallMapChannels = 64;
inline constexpr int kSmallMapTileSamples = 4096;
inline constexpr int kSmallMapSharedBytes = 96 << 10;  // At the least.

// Queries in a tile.
int small_map_tile(const Problem& problem, int64_t most_queries);

}  // namespace warpgather::ms_deform_attn
