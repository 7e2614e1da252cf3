#include "sampling/attention/cuda/scatter/choice.h"

#include <algorithm>
#include <optional>

#include "core/dtype.h"
#include "cuda/overrides.h"
#include "cuda/runtime.h"

namespace warpgather::ms_deform_attn {
namespace {

bool is_small_map(const Problem& problem) {
  return problem.taps() == 1 && !problem.softmax && problem.value_dtype != DType::float64 &&
         problem.pixels <= kSmallMapPixels && problem.channels <= kSmallMapChannels &&
         problem.channels % kLaneChannels == 0 && problem.samples <= kSmallMapTileSamples &&
         reuses_cached_rows(problem);
}

bool can_take_small_map(const Problem& problem, const void* grad_output, const void* grad_value) {
  const StridedValue& value = problem.value;
  const int64_t part_bytes = kLaneChannels * size_of(problem.value_dtype);
  // A 16-bit gradient is summed in the workspace, which is aligned.
  const bool has_aligned_sums = part_bytes < kVecBytes || is_aligned(grad_value, kVecBytes);
  return problem.reads_in_place && shared_memory_limit() >= kSmallMapSharedBytes &&
         (value.batch_stride | value.head_stride | value.pixel_stride) % part_bytes == 0 &&
         is_aligned(value.data, part_bytes) && is_aligned(grad_output, part_bytes) &&
         has_aligned_sums;
}

// Bands are up to twice as fast as atomics. They lose up to a quarter on narrow rows, on a pixel's
// many samples that atomics merge, and where a float32 gradient is nearly all a zero fill.
bool bands_are_faster(const Problem& problem) {
  const int64_t samples = int64_t{problem.queries} * problem.samples;
  return !is_small_map(problem) && problem.channels >= kSliceChannels / 2 &&
         samples <= int64_t{8} * problem.pixels &&
         (size_of(problem.value_dtype) == 2 || 4 * samples * problem.taps() >= problem.pixels);
}

// Nothing if a level's samples do not fit in a block.
std::optional<BandShape> band_shape(const Problem& problem) {
  const int64_t level_samples = int64_t{problem.queries} * problem.points;
  const int64_t room = (shared_memory_limit() - kBandFixedBytes) / kBandTermBytes;
  if (problem.value_dtype == DType::float64 ||
      level_samples > std::min<int64_t>(kMaxBandSamples, room)) {
    return std::nullopt;
  }
  // As many bands as run at once, unless they would be tiny: each reads all samples of its level.
  constexpr int kLeastRowsAndTerms = 3000;
  constexpr double kRowsForASample = 2.5;  // In time. From 1 to 10 are within 5%.
  constexpr int kMostTermsOfTwoBlocks = 8192;
  const int64_t level_terms = level_samples * problem.taps();
  const int64_t at_once = kBandBlocksPerSm * multiprocessors() / problem.batch / problem.heads;
  const int64_t bands = std::max<int64_t>(
      std::min(at_once, (problem.pixels + level_terms * problem.levels) / kLeastRowsAndTerms),
      problem.levels + problem.pixels / (4 * kMaxBandRows));
  const double level_cost = kRowsForASample * static_cast<double>(level_samples);
  const double spare =
      static_cast<double>(bands - problem.levels) / (problem.pixels + problem.levels * level_cost);
  const int64_t capacity = std::min<int64_t>({level_terms, kMostTermsOfTwoBlocks, room});
  return BandShape{.bands = static_cast<int>(bands),
                   .capacity = static_cast<int>(std::max(capacity, level_samples)),
                   .bands_per_row = static_cast<float>(spare),
                   .bands_per_level = static_cast<float>(spare * level_cost)};
}

sorted_scatter::Plan sorted_plan(const Problem& problem, bool prefers_global) {
  using sorted_scatter::kMaxLevelsTimesRows;
  using sorted_scatter::kMaxTableSamples;
  const int64_t samples = int64_t{problem.queries} * problem.levels * problem.points;
  const int64_t level_pixels = int64_t{problem.levels} * problem.pixels;
  if (samples > kMaxTableSamples || level_pixels > kMaxLevelsTimesRows) {
    problem.check.fail("a repeatable gradient of value takes at most ", kMaxTableSamples,
                       " queries * levels * points and ", kMaxLevelsTimesRows,
                       " levels * pixels, but got ", samples, " and ", level_pixels);
  }
  const sorted_scatter::Sizes sizes{.images = problem.batch,
                                    .heads = problem.heads,
                                    .channels = problem.channels,
                                    .slice_channels = std::min(problem.channels, kSliceChannels),
                                    .sources = problem.queries,
                                    .rows = problem.pixels,
                                    .levels = problem.levels,
                                    .level_rows = problem.pixels,
                                    .level_samples = problem.queries * problem.points,
                                    .taps = problem.taps(),
                                    .dtype = problem.value_dtype};
  return make_plan(sizes, prefers_global);
}

// It takes about 10 us, and saves over a third of the scatter where queries come in long lines.
bool sorts_queries(const Problem& problem) {
  return problem.sampler.is<BilinearSampler>() && problem.value_dtype != DType::float64 &&
         !looks_like_encoder(problem) && problem.queries >= 4 * kMaxScatterTile &&
         problem.query_heads() * problem.samples >= 1 << 21;
}

}  // namespace

Scatter choose_scatter(const Problem& problem, const CudaContext& context, const void* grad_output,
                       const void* grad_value) {
  using enum ForcedScatter;
  const ForcedScatter forced = overrides_of(context).scatter;
  if (context.repeatable || forced == sorted || forced == globally_sorted) {
    return sorted_plan(problem, forced == globally_sorted);
  }
  if (forced == none && is_small_map(problem) &&
      can_take_small_map(problem, grad_output, grad_value)) {
    return SmallMapScatter{};
  }
  if (forced == band || (forced == none && bands_are_faster(problem))) {
    if (const auto shape = band_shape(problem)) return *shape;
  }
  return AtomicScatter{.sorts_queries = sorts_queries(problem)};
}

}  // namespace warpgather::ms_deform_attn
