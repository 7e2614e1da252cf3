#include "sampling/attention/cuda/scatter/bands/shape.h"

#include <algorithm>

#include "core/dtype.h"
#include "cuda/runtime.h"

namespace warpgather::ms_deform_attn {
namespace {

// Two such blocks leave 92 KB of L1 for the output's gradient. With 28 KB they are up to 30%
// slower.
constexpr int kUsualSharedBytes = 80 << 10;
constexpr int kMaxLevelSamples = 16384;  // Without bins.
constexpr int kMaxBinnedPixels = 1 << 26;

int vector_width(const Problem& problem, const void* grad_output, const void* grad_value) {
  const int64_t element = size_of(problem.value_dtype);
  int width = kLaneChannels;
  while (width > 1 && (problem.channels % width != 0 || !is_aligned(grad_output, width * element) ||
                       !is_aligned(grad_value, width * element))) {
    width /= 2;
  }
  return width;
}

// As many as run at once, unless they would be tiny.
int64_t band_count(const Problem& problem, int64_t level_terms) {
  constexpr int kLeastRowsAndTerms = 3000;
  constexpr int kSectorBytes = 32;
  const int64_t at_once = kBandBlocksPerSm * multiprocessors() / problem.batch / problem.heads;
  const int64_t bands = std::max<int64_t>(
      std::min(at_once, (problem.pixels + level_terms * problem.levels) / kLeastRowsAndTerms),
      problem.levels + problem.pixels / (4 * kMaxBandRows));
  // Heads that share sectors gain 10% from short bands, which they write at about the same time.
  const bool share_sectors = problem.channels * size_of(problem.value_dtype) % kSectorBytes != 0;
  return share_sectors ? std::max<int64_t>(bands, problem.pixels / 1400) : bands;
}

int64_t chunk_samples(const Problem& problem, int64_t chunks) {
  return ceil_div(problem.queries, chunks) * problem.points;
}

}  // namespace

std::optional<BandShape> band_shape(const Problem& problem, bool is_binned, const void* grad_output,
                                    const void* grad_value) {
  if (problem.value_dtype == DType::float64 || problem.queries > kMaxBandQueries) {
    return std::nullopt;
  }
  const int lanes = problem.channels <= 4 * kLaneChannels ? 4 : kSliceLanes;
  const int width = vector_width(problem, grad_output, grad_value);
  const int64_t level_samples = int64_t{problem.queries} * problem.points;
  const int64_t level_terms = level_samples * problem.taps();
  const auto terms_in = [&](int bytes) {
    return (bytes - band_shared_bytes(lanes, 0)) / kBandTermBytes;
  };
  const int64_t room = terms_in(most_dynamic_shared_bytes());
  int64_t capacity = std::min<int64_t>({level_terms, terms_in(kUsualSharedBytes), room});
  int64_t bands = band_count(problem, level_terms);
  int64_t chunks = 0;
  if (is_binned) {
    chunks = 1;
    while (chunks <= kMaxBinChunks && chunk_samples(problem, chunks) > kMaxBinChunk) chunks *= 2;
    if (chunks > kMaxBinChunks || problem.pixels > kMaxBinnedPixels) return std::nullopt;
    bands = std::max(bands, problem.levels * ceil_div(level_terms, capacity));
  } else {
    // Each band reads all samples of its level, once for every `capacity` of its terms.
    if (width < kLaneChannels || level_samples > std::min<int64_t>(kMaxLevelSamples, room)) {
      return std::nullopt;
    }
    capacity = std::max(capacity, level_samples);
  }

  const double level_cost = kBandRowsForASample * static_cast<double>(level_samples);
  const double spare =
      static_cast<double>(bands - problem.levels) / (problem.pixels + problem.levels * level_cost);
  return BandShape{.lanes = lanes,
                   .width = width,
                   .bands = static_cast<int>(bands),
                   .capacity = static_cast<int>(capacity),
                   .chunks = static_cast<int>(chunks),
                   .bands_per_row = static_cast<float>(spare),
                   .bands_per_level = static_cast<float>(spare * level_cost)};
}

Bins take_bins(Arena& arena, const Problem& problem, const BandShape& shape) {
  if (shape.chunks == 0) return {};
  const int64_t chunks = int64_t{problem.batch} * problem.levels * shape.chunks * problem.heads;
  const int64_t samples = chunk_samples(problem, shape.chunks);
  return {.chunks = shape.chunks,
          .chunk_samples = static_cast<int>(samples),
          .starts = arena.take<uint16_t>(chunks * kBins),
          .keys = arena.take<uint32_t>(chunks * samples),
          .records = arena.take<sorted_scatter::Record<float>>(chunks * samples)};
}

}  // namespace warpgather::ms_deform_attn
