#include "sampling/attention/cuda/tuning.h"

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "cuda/runtime.h"

namespace warpgather::ms_deform_attn {
namespace {

// A lane waits for its samples' loads a few at a time, so small inputs spread a query head's
// samples over more lanes: 10% faster at 5,000 query heads, but 20% slower at 350,000. Up to eight
// lanes also gain from reading adjacent locations, except on longer rows with a query for each
// pixel.
int subwarp_size(const Problem& problem, int64_t row_bytes, int lanes) {
  constexpr int kMaxSubwarp = 16;
  const int64_t most_threads = 8192 * multiprocessors();
  const bool coalesces = problem.taps() > 1 && (row_bytes < 64 || problem.queries < problem.pixels);
  const int least = coalesces ? std::clamp(problem.samples / 2, 4, 8) : 0;
  int subwarp = lanes;
  while (subwarp < kMaxSubwarp && problem.samples % (2 * subwarp) == 0 &&
         (2 * subwarp <= least || problem.query_heads() * 2 * subwarp <= most_threads)) {
    subwarp *= 2;
  }
  return subwarp;
}

// Where rows are read many times, a block's heads fill one cache line and no more, which leaves the
// most room in L1. Where they come from memory, several lines in a row are up to 10% faster.
int heads_in_block(const Problem& problem, int64_t row_bytes) {
  const bool are_read_once = int64_t{problem.queries} * problem.samples < problem.pixels;
  int64_t filling = (reuses_cached_rows(problem) ? 128 : are_read_once ? 512 : 256) / row_bytes;
  // With so few samples, four heads share a sector of the weights.
  if (problem.samples <= 2) filling = std::max<int64_t>(filling, 256 / row_bytes);
  int heads = 1;
  while (heads < 4 && 2 * heads <= filling && problem.heads % (2 * heads) == 0) heads *= 2;
  return heads;
}

// As many as fill the last wave best. A block's start takes about as long as a step.
int steps_that_fill_waves(const Problem& problem, const GatherShape& shape) {
  constexpr int kMostSteps = 16;
  const int64_t tables = int64_t{problem.batch} * problem.heads / shape.block_heads;
  const int64_t table_steps =
      ceil_div(problem.queries, shape.threads / shape.subwarp / shape.block_heads);
  const int64_t slots = multiprocessors() * (gather_threads_per_sm(problem.taps()) / shape.threads);
  const auto time = [&](int steps) {
    return ceil_div(tables * ceil_div(table_steps, steps), slots) * (steps + 1);
  };
  int best = 1;
  for (int steps = 2; steps <= kMostSteps; ++steps) {
    if (time(steps) < time(best)) best = steps;
  }
  return best;
}

// Further steps spare a block's start and find rows in L1, but make the last blocks' wait longer.
// An encoder gains 16% from 256 threads in four steps; other large inputs, 2% from two steps. Where
// a head's table is about as large as L1, blocks that stay on it gain up to 15%.
void choose_bilinear_block(const Problem& problem, int64_t row_bytes, GatherShape& shape) {
  const int64_t waves =
      problem.query_heads() * shape.subwarp / (multiprocessors() * gather_threads_per_sm(kCorners));
  const bool is_encoder = looks_like_encoder(problem);
  if (!is_encoder && waves >= 3 && problem.pixels * row_bytes <= 512 << 10 &&
      int64_t{problem.queries} * problem.samples >= problem.pixels) {
    shape.threads = 256;
    shape.steps = steps_that_fill_waves(problem, shape);
    return;
  }
  const bool has_one_round = problem.samples <= shape.subwarp;
  const bool has_16_bits = size_of(problem.value_dtype) == 2;
  const bool has_short_steps = shape.subwarp > shape.lanes;  // Of half as many queries.
  int most_steps = 2;
  if ((has_one_round && reuses_cached_rows(problem)) ||
      (has_16_bits ? has_short_steps : is_encoder)) {
    most_steps = 4;
  } else if (!has_16_bits && !reuses_cached_rows(problem) && !has_one_round) {
    most_steps = 1;
  }
  // With few samples or pixels, finding a query's place in a stripe costs more than it saves.
  shape.stripe_lines = is_encoder && problem.samples >= 8 && problem.pixels > 1024 ? 8 : 0;
  shape.interleaves_heads = is_encoder && problem.samples < 8;
  if (shape.stripe_lines > 0) most_steps = std::min(most_steps, shape.subwarp);
  shape.steps = static_cast<int>(std::clamp<int64_t>(waves / 3, 1, most_steps));
  shape.threads = shape.stripe_lines > 0 && shape.steps > 1 ? 256 : 128;
}

// A block stays long on one head, and is so large that the tables of all blocks on a multiprocessor
// fit in its L1 cache: 25 to 30% faster on MapTR's maps.
void choose_pixel_block(const Problem& problem, int64_t row_bytes, GatherShape& shape) {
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
  shape.steps = steps_that_fill_waves(problem, shape);
}

}  // namespace

Specialization specialization_of(const Problem& problem) {
  if (!problem.has_even_levels || !problem.has_dense_samples || !problem.has_aligned_pairs ||
      problem.levels > kInlineLevels || problem.query_heads() * problem.samples > INT32_MAX ||
      problem.value_dtype == DType::float64) {
    return Specialization::general;
  }
  if (problem.references.exist) {
    // Packed samples have three numbers each, which are counted in 32 bits.
    const bool is_layer =
        problem.softmax && problem.query_heads() * problem.samples <= UINT32_MAX / 3 &&
        !spills_weight_gradients(problem) && problem.locations_dtype == problem.value_dtype &&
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
  int64_t vec_bytes = kVecBytes;
  while (strides % vec_bytes != 0 || !is_aligned(value.data, vec_bytes) ||
         !is_aligned(rows, vec_bytes)) {
    vec_bytes /= 2;
  }
  GatherShape shape{.spec = Specialization::general,
                    .width = 1,
                    .vecs = 1,
                    .lanes = kMaxGroupLanes,
                    .subwarp = 0,
                    .threads = 128,
                    .block_heads = heads_in_block(problem, row_bytes),
                    .steps = 1,
                    .stripe_lines = 0,
                    .interleaves_heads = problem.taps() == 1 && !reuses_cached_rows(problem)};
  const int64_t row_vecs = row_bytes / vec_bytes;
  if (problem.value_dtype != DType::float64) {
    shape.width = static_cast<int>(vec_bytes / size_of(problem.value_dtype));
  }
  if (shape.width > 1 && vec_bytes == kVecBytes) {
    const int64_t fewest_lanes = problem.taps() == 1 ? 4 : shape.width == 8 ? 1 : 2;
    // Two vectors a lane spare locating the samples again, but take twice the room in L1.
    const bool is_short_of_cache = problem.taps() > 1 && problem.samples >= 16 &&
                                   reuses_cached_rows(problem) && !looks_like_encoder(problem);
    shape.vecs = row_vecs > kMaxGroupLanes && !is_short_of_cache ? 2 : 1;
    shape.lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(std::clamp<int64_t>(row_vecs, fewest_lanes, kMaxGroupLanes)));
  } else if (shape.width == 4 && row_vecs <= 4 && problem.taps() > 1) {
    shape.lanes = 4;
  }
  const bool is_narrow = shape.width * size_of(problem.value_dtype) < kVecBytes;
  const int64_t slice_vecs = int64_t{shape.vecs} * shape.lanes;
  if (shape.width > 1 && (problem.taps() == 1 ? row_vecs == slice_vecs : row_vecs <= slice_vecs) &&
      (!is_narrow || problem.sampler.is<BilinearSampler>())) {
    shape.spec = specialization_of(problem);
  }
  shape.subwarp = subwarp_size(problem, row_bytes, shape.lanes);
  if (is_backward && has_mma_dots(shape.spec, shape.width, shape.lanes, problem.taps())) {
    shape.subwarp = std::max(shape.subwarp, 2 * shape.lanes);
  }
  if (problem.taps() == kCorners) {
    choose_bilinear_block(problem, row_bytes, shape);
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

int most_scatter_queries(const Problem& problem) {
  constexpr int kSortedAtOnce = 4 * kScatterThreads;
  return std::bit_floor<unsigned>(
      std::clamp(kSortedAtOnce / problem.points, kMinScatterTile, kMaxScatterTile));
}

// Halving the tile costs an encoder 12%, in atomics; it pays only while multiprocessors are idle.
// Two levels in a block, which share its gradients, gain an encoder 4%; four gain nothing.
ScatterShape scatter_shape(const Problem& problem, int most_samples, int most_queries) {
  const int64_t wanted_blocks = multiprocessors();
  const auto blocks = [&](int tile) {
    return int64_t{problem.batch} * problem.heads * problem.levels *
           ceil_div(problem.queries, tile);
  };
  int tile = kMaxScatterTile;
  while (tile > kMinScatterTile && (tile > most_queries || blocks(tile) < wanted_blocks ||
                                    int64_t{tile} * problem.points > most_samples)) {
    tile /= 2;
  }
  // A tile's samples are counted in 32 bits.
  tile = std::min(tile, (1 << 30) / problem.points);
  const bool is_encoder = looks_like_encoder(problem);
  return {.tile_queries = tile,
          .block_levels = is_encoder && blocks(tile) >= 12 * wanted_blocks ? 2 : 1};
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
