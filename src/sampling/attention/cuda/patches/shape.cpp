#include "sampling/attention/cuda/patches/shape.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/dtype.h"
#include "cuda/runtime.h"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kElementBytes = 2;
constexpr int kMostSharedBytes = 96 << 10;  // More leaves too little L1 for the value.
constexpr int kMostSamples = 128;  // Of a query head. With more, a tile has too few queries.

// Whether so many parts of a padded row are each one aligned load.
bool has_whole_parts(const Problem& problem, const void* grad_output, int parts) {
  const StridedValue& value = problem.value;
  const int64_t bytes = int64_t{patch_channels(problem) / parts} * kElementBytes;
  const int64_t strides = int64_t{problem.channels} * kElementBytes | value.batch_stride |
                          value.head_stride | value.pixel_stride;
  return problem.reads_in_place && problem.channels <= patch_channels(problem) &&
         strides % bytes == 0 && is_aligned(value.data, bytes) && is_aligned(grad_output, bytes);
}

// Equal tiles. Smaller ones need more atomics, but may fill the last wave of blocks.
int even_tile(const Problem& problem, int most_queries) {
  const int64_t tables = int64_t{problem.batch} * problem.heads;
  const int64_t fewest = ceil_div(problem.queries, most_queries);
  const int64_t filling = round_up(fewest * tables, kPatchBlocksPerSm * multiprocessors()) / tables;
  const int64_t most = ceil_div(problem.queries, most_queries / 4 + 1);
  return static_cast<int>(ceil_div(problem.queries, std::min(filling, most)));
}

// Levels that do not overlap have at most a patch for three pixels, and usually one for nine.
int64_t counters_for(const Problem& problem, int pixels_in_a_patch) {
  return round_up(problem.pixels / pixels_in_a_patch + problem.levels, 4) + kWarpSize;
}

}  // namespace

PatchLayout::PatchLayout(const Problem& problem, const PatchShape& shape) {
  const int queries = shape.tile_queries;
  const int samples = queries * problem.samples;
  bytes = std::max(16 * samples, 4 * shape.counters);
  const auto take = [&](int more) { return std::exchange(bytes, bytes + more); };
  gradients = take(queries * patch_channels(problem) * kElementBytes);
  softmaxes = take(problem.softmax ? 8 * queries : 0);
  means = take(problem.softmax ? 4 * queries : 0);
  this->queries = take(4 * queries);
  runs = take(4 * (samples + 1));
  sources = take(2 * samples);
  places = take(2 * samples);
}

std::optional<PatchShape> patch_shape(const Problem& problem, const void* grad_output) {
  if (size_of(problem.value_dtype) != kElementBytes || problem.taps() != kCorners ||
      problem.levels > kInlineLevels || problem.samples > kMostSamples ||
      counters_for(problem, 8) > kMaxPatchCounters || !has_whole_parts(problem, grad_output, 8) ||
      !has_patch_kernels()) {
    return std::nullopt;
  }
  constexpr int kReservedBytes = 1024;  // By the system, for each block.
  const int room =
      device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / kPatchBlocksPerSm -
      kReservedBytes - kStaticSharedBytes;
  PatchShape shape{
      .tile_queries = kPatchThreads / problem.samples * kPatchRounds,
      .counters = static_cast<int>(std::min<int64_t>(counters_for(problem, 3), kMaxPatchCounters)),
      .inner_heads = std::gcd(problem.heads, 4),
      .reads_halves = !has_whole_parts(problem, grad_output, 4)};
  while (PatchLayout(problem, shape).bytes > std::min(room, kMostSharedBytes)) {
    if (shape.tile_queries < kWarpSize) return std::nullopt;
    shape.tile_queries -= shape.tile_queries / 64 + 1;
  }
  shape.tile_queries = even_tile(problem, shape.tile_queries);
  return shape;
}

}  // namespace warpgather::ms_deform_attn
