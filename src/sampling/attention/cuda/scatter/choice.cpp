#include "sampling/attention/cuda/scatter/choice.h"

#include <algorithm>
#include <optional>

#include "core/dtype.h"
#include "cuda/overrides.h"
#include "cuda/runtime.h"
#include "sampling/attention/cuda/scatter/cost.h"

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

sorted_scatter::Plan sorted_plan(const Problem& problem, bool prefers_global) {
  using sorted_scatter::kMaxLevelsTimesRows;
  using sorted_scatter::kMaxTableSamples;
  const int64_t samples = int64_t{problem.queries} * problem.levels * problem.points;
  const int64_t level_rows = most_level_pixels(problem.geometry);
  const int64_t level_pixels = problem.levels * level_rows;
  if (samples > kMaxTableSamples || level_pixels > kMaxLevelsTimesRows) {
    problem.check.fail("a repeatable gradient of value takes at most ", kMaxTableSamples,
                       " queries * levels * points and ", kMaxLevelsTimesRows,
                       " levels * pixels, but got ", samples, " and ", level_pixels,
                       "; with spatial_shapes on the host, only the largest map's pixels count");
  }
  const sorted_scatter::Sizes sizes{.images = problem.batch,
                                    .heads = problem.heads,
                                    .channels = problem.channels,
                                    .slice_channels = std::min(problem.channels, kSliceChannels),
                                    .sources = problem.queries,
                                    .rows = problem.pixels,
                                    .levels = problem.levels,
                                    .level_rows = static_cast<int32_t>(level_rows),
                                    .level_samples = problem.queries * problem.points,
                                    .taps = problem.taps(),
                                    .dtype = problem.value_dtype};
  return make_plan(sizes, prefers_global);
}

// Nothing if it cannot take the problem.
std::optional<Scatter> scatter_of(ScatterKind kind, const Problem& problem,
                                  const std::optional<PatchShape>& patch, const void* grad_output,
                                  const void* grad_value) {
  using enum ScatterKind;
  if (kind == bands || kind == binned_bands) {
    const auto shape = band_shape(problem, kind == binned_bands, grad_output, grad_value);
    return shape ? std::optional(Scatter{*shape}) : std::nullopt;
  }
  Scatter scatter{AtomicScatter{}, {.tile_queries = most_scatter_queries(problem)}};
  if (kind == patches || kind == ordered_patches) {
    if (!patch) return std::nullopt;
    scatter = {*patch, {.tile_queries = patch->tile_queries}};
  }
  const bool has_tiles = problem.queries > scatter.sort.tile_queries;
  if (kind == ordered_atomic || kind == ordered_patches) {
    if (!has_tiles || looks_like_encoder(problem) || !problem.sampler.is<BilinearSampler>() ||
        problem.value_dtype == DType::float64) {
      return std::nullopt;
    }
    scatter.sort.key = QuerySort::samples;
  } else if (has_tiles && looks_like_encoder(problem)) {
    scatter.sort.key = QuerySort::pixels;
  }
  return scatter;
}

}  // namespace

Scatter choose_scatter(const Problem& problem, const CudaContext& context, const void* grad_output,
                       const void* grad_value) {
  using enum ScatterKind;
  const CudaOverrides overrides = overrides_of(context);
  const ScatterKind forced = overrides.scatter;
  if (context.repeatable || forced == sorted || forced == globally_sorted) {
    return {sorted_plan(problem, forced == globally_sorted)};
  }
  if (forced == any && is_small_map(problem) &&
      can_take_small_map(problem, grad_output, grad_value)) {
    return {SmallMapScatter{}};
  }
  const auto patch = patch_shape(problem, grad_output);  // Once, since it asks the driver.
  Scatter best{AtomicScatter{}};                         // It can take any problem.
  double least = 0;
  for (const auto kind : {atomic, ordered_atomic, bands, binned_bands, patches, ordered_patches}) {
    const auto scatter = scatter_of(kind, problem, patch, grad_output, grad_value);
    if (!scatter) continue;
    const ScatterWork work = work_of(problem, *scatter);
    if (kind == forced) {
      if (overrides.work != nullptr) *overrides.work = work;
      return *scatter;
    }
    const double time = microseconds_of(kind, work);
    if (kind == atomic || (forced == any && time < least)) {
      best = *scatter;
      least = time;
    }
  }
  return best;
}

}  // namespace warpgather::ms_deform_attn
