#include "sampling/attention/cuda/tuning.h"

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "cuda/runtime.h"

namespace warpgather::ms_deform_attn {
namespace {

// A lane waits for its samples' loads a few at a time, so small inputs spread a query head's
// samples over more lanes: 10% faster at 5,000 query heads, but 20% slower at 350,000.
int subwarp_size(const Problem& problem, int lanes) {
  constexpr int kMaxSubwarp = 16;
  const int64_t most_threads = 8192 * multiprocessors();
  int subwarp = lanes;
  while (subwarp < kMaxSubwarp && problem.samples % (2 * subwarp) == 0 &&
         problem.query_heads() * 2 * subwarp <= most_threads) {
    subwarp *= 2;
  }
  return subwarp;
}

// Where rows are read many times, a block's heads fill one cache line and no more, which leaves the
// most room in L1. Where they come from memory, several lines in a row are up to 10% faster.
int heads_in_block(const Problem& problem, int64_t row_bytes) {
  const int64_t filling = (reuses_cached_rows(problem) ? 128 : 512) / row_bytes;
  int heads = 1;
  while (heads < 4 && 2 * heads <= filling && problem.heads % (2 * heads) == 0) heads *= 2;
  return heads;
}

// Further steps spare a block's start and find rows in L1, but make the last blocks' wait longer.
// An encoder gains 16% from 256 threads in four steps; other large inputs, 2% from two steps.
void choose_bilinear_block(const Problem& problem, GatherShape& shape) {
  const int64_t waves =
      problem.query_heads() * shape.subwarp / (multiprocessors() * gather_threads_per_sm(kCorners));
  const bool is_encoder = looks_like_encoder(problem);
  int most_steps = 2;
  if (size_of(problem.value_dtype) == 2) {
    if (shape.subwarp > shape.lanes) most_steps = 4;  // A step has half as many queries.
  } else if (is_encoder) {
    most_steps = 4;
  } else if (!reuses_cached_rows(problem)) {
    most_steps = 1;
  }
  shape.steps =
      static_cast<int>(std::clamp<int64_t>(waves / 3, 1, std::min(most_steps, shape.subwarp)));
  shape.threads = is_encoder && shape.steps > 1 ? 256 : 128;
  shape.stripe_lines = is_encoder ? 8 : 0;
}

// A block stays long on one head, and is so large that the tables of all blocks on a multiprocessor
// fit in its L1 cache: 25 to 30% faster on MapTR's maps. Steps are chosen to fill the last wave.
void choose_pixel_block(const Problem& problem, int64_t row_bytes, GatherShape& shape) {
  constexpr int kMostSteps = 16;
  constexpr int kMostWaitingBytes = 32 << 10;  // Of the 48 KB that a block gets without asking.
  const int resident_threads = gather_threads_per_sm(1);
  const int64_t table_bytes = problem.pixels * row_bytes * shape.block_heads;
  // Blocks are kept small enough for all multiprocessors to get some.
  int64_t most_threads = std::min<int64_t>(
      resident_threads, problem.query_heads() * shape.subwarp / multiprocessors());
  if (const int bytes = waiting_bytes_per_thread(problem, shape.subwarp); bytes > 0) {
    most_threads = std::min<int64_t>(most_threads, kMostWaitingBytes / bytes);
  }
  while (2 * shape.threads <= most_threads &&
         table_bytes * (resident_threads / shape.threads) > 48 << 10) {
    shape.threads *= 2;
  }
  const int64_t tables = int64_t{problem.batch} * problem.heads / shape.block_heads;
  const int64_t table_steps =
      ceil_div(problem.queries, shape.threads / shape.subwarp / shape.block_heads);
  const int64_t slots = multiprocessors() * (resident_threads / shape.threads);
  const auto time = [&](int steps) {
    return ceil_div(tables * ceil_div(table_steps, steps), slots) * (steps + 1);
  };
  for (int steps = 2; steps <= kMostSteps; ++steps) {
    if (time(steps) < time(shape.steps)) shape.steps = steps;
  }
}

}  // namespace

Specialization specialization_of(const Problem& problem) {
  if (!problem.has_even_levels || !problem.has_dense_samples || !problem.has_aligned_pairs ||
      problem.levels > kInlineLevels || problem.query_heads() * problem.samples > INT32_MAX ||
      problem.value_dtype == DType::float64) {
    return Specialization::general;
  }
  if (problem.references.exist) {
    const bool is_layer = problem.softmax && !spills_weight_gradients(problem) &&
                          problem.locations_dtype == problem.value_dtype &&
                          problem.weights_dtype == problem.value_dtype;
    return is_layer ? Specialization::layer : Specialization::general;
  }
  bool is_plain = !problem.softmax && problem.weights_dtype == DType::float32;
  problem.sampler.visit([&]<class S>(const S&) {
    using Usual = typename S::UsualCoordinate;
    is_plain &=
        !std::is_void_v<Usual> &&
        problem.locations_dtype == (std::is_integral_v<Usual> ? DType::int64 : DType::float32);
  });
  return is_plain ? Specialization::plain : Specialization::general;
}

GatherShape gather_shape(const Problem& problem, const void* rows, bool is_backward) {
  const StridedValue& value = problem.value;
  const int64_t row_bytes = problem.channels * size_of(problem.value_dtype);
  const int64_t strides = row_bytes | value.batch_stride | value.head_stride | value.pixel_stride;
  GatherShape shape{.spec = Specialization::general,
                    .vecs = 0,
                    .lanes = kMaxGroupLanes,
                    .subwarp = 0,
                    .threads = 128,
                    .block_heads = heads_in_block(problem, row_bytes),
                    .steps = 1,
                    .stripe_lines = 0,
                    .interleaves_heads = !reuses_cached_rows(problem)};
  if (problem.value_dtype != DType::float64 && strides % kVecBytes == 0 &&
      is_aligned(value.data, kVecBytes) && is_aligned(rows, kVecBytes)) {
    const int64_t row_vecs = row_bytes / kVecBytes;
    const int64_t fewest_lanes = problem.taps() == 1 ? 4 : 2;
    shape.vecs = problem.taps() == 1 && row_vecs > kMaxGroupLanes ? 2 : 1;
    shape.lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(std::clamp<int64_t>(row_vecs, fewest_lanes, kMaxGroupLanes)));
    if (row_vecs == int64_t{shape.vecs} * shape.lanes) shape.spec = specialization_of(problem);
  }
  shape.subwarp = subwarp_size(problem, shape.lanes);
  if (is_backward &&
      has_mma_dots(shape.spec, size_of(problem.value_dtype), shape.lanes, problem.taps())) {
    shape.subwarp = std::max(shape.subwarp, 2 * shape.lanes);
  }
  if (problem.taps() == kCorners) {
    choose_bilinear_block(problem, shape);
  } else if (reuses_cached_rows(problem)) {
    choose_pixel_block(problem, row_bytes, shape);
  }
  return shape;
}

int waiting_bytes_per_thread(const Problem& problem, int subwarp) {
  if (!problem.softmax || spills_weight_gradients(problem)) return 0;
  return static_cast<int>(ceil_div(problem.samples, subwarp) *
                          size_of(real_dtype_for(problem.value_dtype)));
}

// Halving the tile costs an encoder 12%, in atomics; it pays only while multiprocessors are idle.
// Two levels in a block, which share its gradients, gain an encoder 4%; four gain nothing.
ScatterShape scatter_shape(const Problem& problem, int most_samples, int most_queries) {
  constexpr int kMinTile = 32;
  const int64_t wanted_blocks = multiprocessors();
  const auto blocks = [&](int tile) {
    return int64_t{problem.batch} * problem.heads * problem.levels *
           ceil_div(problem.queries, tile);
  };
  int tile = kMaxScatterTile;
  while (tile > kMinTile && (tile > most_queries || blocks(tile) < wanted_blocks ||
                             int64_t{tile} * problem.points > most_samples)) {
    tile /= 2;
  }
  // A tile's samples are counted in 32 bits.
  tile = std::min(tile, (1 << 30) / problem.points);
  const bool is_encoder = looks_like_encoder(problem);
  return {.tile_queries = tile,
          .block_levels = is_encoder && blocks(tile) >= 12 * wanted_blocks ? 2 : 1,
          .stripe_lines = is_encoder ? 16 : 0};
}

bool scatters_vectors(const Problem& problem, const void* grad_output, const void* sums) {
  return device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9 &&
         problem.channels % kLaneChannels == 0 && is_aligned(sums, kVecBytes) &&
         is_aligned(grad_output, kLaneChannels * size_of(problem.value_dtype));
}

// Equal tiles, made smaller while multiprocessors would be idle.
int small_map_tile(const Problem& problem, int64_t most_queries) {
  constexpr int kMinTile = 32;
  most_queries = std::min<int64_t>(most_queries, kSmallMapTileSamples / problem.samples);
  const int64_t wanted_tiles =
      std::min(ceil_div(multiprocessors(), int64_t{problem.batch} * problem.heads),
               ceil_div(problem.queries, kMinTile));
  const int64_t tiles = std::max(ceil_div(problem.queries, most_queries), wanted_tiles);
  return static_cast<int>(ceil_div(problem.queries, tiles));
}

}  // namespace warpgather::ms_deform_attn
