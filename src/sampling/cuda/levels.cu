#include "cuda/launch.cuh"
#include "sampling/cuda/levels.cuh"
#include "warpgather/context.h"

namespace warpgather {
namespace {

InlineColumn inline_column(IndexColumn column, int64_t first, int count) {
  InlineColumn result{.column = column, .host_copy = {}};
  if (column.on_host) {
    for (int level = 0; level < count; ++level) {
      result.host_copy[level] = static_cast<int32_t>(column[first + level]);
    }
  } else {
    result.column.data = static_cast<const std::byte*>(column.data) +
                         first * column.stride * (column.is_int64 ? 8 : 4);
  }
  return result;
}

// As many levels as fit, from `first` on.
LevelSource inline_levels(const Geometry& geometry, int64_t first) {
  const int count = static_cast<int>(smaller<int64_t>(kInlineLevels, geometry.levels - first));
  LevelSource source{.heights = inline_column(geometry.heights, first, count),
                     .widths = inline_column(geometry.widths, first, count),
                     .starts = inline_column(geometry.starts, first, geometry.packed ? 0 : count),
                     .packed = geometry.packed,
                     .count = count,
                     .pixels = static_cast<int32_t>(geometry.pixels),
                     .scales = static_cast<int32_t>(geometry.scales),
                     .all_levels = static_cast<int32_t>(geometry.levels),
                     .resolved = nullptr,
                     .results = {}};
  for (int level = 0, end = 0; level < count; ++level) {
    source.sample_ends[level] = end += static_cast<int>(geometry.points_on(first + level));
  }
  return source;
}

__global__ void resolve_levels_kernel(const __grid_constant__ LevelSource source, Level* levels,
                                      int first, Pass pass) {
  const Level before = first > 0 ? levels[first - 1] : Level{};
  const bool are_bad = resolve_levels<Pass::forward>(source, before, levels + first);
  __syncwarp();
  if (are_bad && pass == Pass::forward && threadIdx.x == 0) {
    print_bad_level(first, source.scales, source.pixels);
  }
}

}  // namespace

// All kernels are built for the same architectures, so any of them can tell.
void check_cuda_build() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, resolve_levels_kernel));
}

LevelSource make_level_source(const Geometry& geometry, Pass pass, const PassResults& results,
                              Level* workspace, cudaStream_t stream) {
  LevelSource source = inline_levels(geometry, 0);
  source.results = results;
  if (geometry.levels <= kInlineLevels) return source;
  for (int64_t first = 0; first < geometry.levels; first += kInlineLevels) {
    launch_kernel(resolve_levels_kernel, Grid(1, kWarpSize, 0, stream),
                  inline_levels(geometry, first), workspace, static_cast<int>(first), pass);
  }
  source.resolved = workspace;
  return source;
}

}  // namespace warpgather
