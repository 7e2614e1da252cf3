#include "sampling/attention/cuda/scatter/cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/dtype.h"
#include "cuda/runtime.h"

namespace warpgather::ms_deform_attn {
namespace {

// In the order of ScatterKind, from `atomic` on.
constexpr ScatterWork kMicroseconds[] = {
    {0, 0.328, 4.2, 0.336, 1.67, 3.67, 0.722, 2.16, 7.81},      // atomic
    {5.9, 0.608, 3.78, 0.206, 2.05, 3.41, 1.21, 2.71, 4.57},    // ordered atomic
    {7.2, 2.77, 2.78, 0.395, 1.06, 0.135, 1.45, 0, 4.03},       // bands
    {11.5, 6.93, 3.17, 0.502, 0.904, 0.121, 1.11, 0.97, 1.31},  // binned bands
    {10.6, 2.32, 0, 0, 5.72, 0, 0.67, 1.47, 3.2},               // patches
    {11.9, 2.72, 0, 0.0162, 4.73, 0, 1.29, 0, 4.57},            // ordered patches
};

// How many rows the tiles of a table add to, which is a guess: levels form a pyramid, and sorted
// queries sample within a few pixels of each other.
double rows_added_to(const Problem& problem, const QuerySort& sort, double tile_queries) {
  constexpr double kSpread = 10;
  constexpr int kDeepestLevel = 4;
  const double tiles = problem.queries / tile_queries;
  const double terms = tile_queries * problem.taps() * problem.samples / problem.levels;
  double pixels = problem.pixels * (problem.levels > 1 ? 0.75 : 1);
  double rows = 0;
  for (int level = 0; level < std::min(problem.levels, kDeepestLevel + 1); ++level, pixels /= 4) {
    const double side = std::sqrt(pixels / tiles) + kSpread;
    const double reach = sort.key == QuerySort::none ? pixels : std::min(pixels, side * side);
    rows += reach * terms / (reach + terms);
  }
  return rows * tiles;
}

}  // namespace

ScatterWork work_of(const Problem& problem, const Scatter& scatter) {
  const double tables = 1.0 * problem.batch * problem.heads;
  const double table_samples = 1.0 * problem.queries * problem.samples;
  const auto element_bytes = static_cast<double>(size_of(problem.value_dtype));
  auto slices = static_cast<double>(ceil_div(problem.channels, kSliceChannels));
  double blocks = 0;   // For a table, as is the next.
  double traffic = 0;  // Samples that bands read, or vectors of four atomics.
  if (const auto* bands = std::get_if<BandShape>(&scatter.kernel)) {
    const int slice_channels = bands->lanes * kLaneChannels;
    slices = static_cast<double>(ceil_div(problem.channels, slice_channels) * bands->lanes) /
             kSliceLanes;
    blocks = bands->bands;
    traffic = bands->chunks > 0 ? 1.0 * bands->chunks * problem.levels * kBins
                                : table_samples * bands->bands / problem.levels +
                                      table_samples * problem.queries * problem.points *
                                          problem.taps() / bands->capacity / 2;
  } else {
    const bool has_patches = std::holds_alternative<PatchShape>(scatter.kernel);
    const int tile = std::min(problem.queries, scatter.sort.tile_queries);
    blocks = static_cast<double>(ceil_div(problem.queries, tile)) *
             (has_patches ? 1 : problem.levels * slices);
    if (has_patches) slices = 1.0 * patch_channels(problem) / kSliceChannels;
    const int atomics = problem.channels % kLaneChannels == 0 ? problem.channels / kLaneChannels
                                                              : problem.channels / 2;
    traffic = rows_added_to(problem, scatter.sort, tile) * std::max(atomics, 4);
  }
  // In thousands for a multiprocessor.
  const double share = tables / static_cast<double>(1000 * multiprocessors());
  const double elements = share * problem.pixels * problem.channels;
  return {1,
          share * table_samples,
          share * table_samples * slices,
          share * table_samples * problem.channels * element_bytes / kVecBytes,
          elements * element_bytes / kVecBytes,
          element_bytes == 2 ? elements * element_bytes / kVecBytes : 0,
          share * traffic,
          share * blocks * 1000,
          table_samples * slices / blocks / 1000};
}

double microseconds_of(ScatterKind kind, const ScatterWork& work) {
  const ScatterWork& each =
      kMicroseconds[static_cast<int>(kind) - static_cast<int>(ScatterKind::atomic)];
  return std::inner_product(work.begin(), work.end(), each.begin(), 0.0);
}

}  // namespace warpgather::ms_deform_attn
