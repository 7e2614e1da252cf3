#include "common/geometry.h"

#include <algorithm>
#include <cstddef>

#include "common/dtype.h"

namespace warpgather {
namespace {

IndexColumn checked_column(const Checker& check, Argument argument, Argument table,
                           int64_t offset) {
  const TensorView& view = argument.view;
  check.dtype(argument, {DType::int32, DType::int64});
  if (!view.device.is_host()) check.same_device(argument, table.view.device);
  const int64_t skipped_bytes = view.sizes[0] == 0 ? 0 : offset * size_of(view.dtype);
  return {.data = static_cast<const std::byte*>(view.data) + skipped_bytes,
          .stride = view.strides[0],
          .is_int64 = view.dtype == DType::int64,
          .on_host = view.device.is_host()};
}

void check_host_shapes(const Checker& check, const Geometry& geometry, const char* table_name) {
  int64_t described = 0;
  for (int64_t level = 0; level < geometry.levels; ++level) {
    const int64_t height = geometry.heights[level];
    const int64_t width = geometry.widths[level];
    if (!is_valid_side(height) || !is_valid_side(width)) {
      check.fail("spatial_shapes[", level, "] must be a height and a width from 1 to ",
                 kMaxLevelSide, ", but got (", height, ", ", width, ")");
    }
    const int64_t area = height * width;
    // Levels with starts of their own may overlap. The sum saturates instead of overflowing.
    described =
        geometry.packed ? std::min(described, INT64_MAX - area) + area : std::max(described, area);
  }
  if (described > geometry.pixels) {
    check.fail("spatial_shapes describes ", described, " pixels, but ", table_name, " has only ",
               geometry.pixels);
  }
}

void check_host_starts(const Checker& check, const Geometry& geometry, const char* table_name) {
  for (int64_t level = 0; level < geometry.levels; ++level) {
    const int64_t start = geometry.starts[level];
    if (start < 0 || start > kMaxAxisSize) {
      check.fail("level_start_index[", level, "] must be one of the ", geometry.pixels,
                 " pixels of ", table_name, ", but got ", start);
    }
    const int64_t area =
        geometry.heights.on_host ? geometry.heights[level] * geometry.widths[level] : 1;
    if (start + area > geometry.pixels) {
      check.fail("level_start_index[", level, "] = ", start, " and spatial_shapes[", level,
                 "] describe ", start + area, " pixels, but ", table_name, " has only ",
                 geometry.pixels);
    }
  }
}

}  // namespace

Geometry checked_geometry(const Checker& check, const TensorView& spatial_shapes,
                          const std::optional<TensorView>& level_start_index, Argument table) {
  const Argument shapes{"spatial_shapes", spatial_shapes};
  check.shape(shapes, {{"levels"}, {"hw", 2}});
  Geometry geometry{.levels = spatial_shapes.sizes[0],
                    .pixels = table.view.sizes[1],
                    .heights = checked_column(check, shapes, table, 0),
                    .widths = checked_column(check, shapes, table, spatial_shapes.strides[1]),
                    .starts = {},
                    .packed = !level_start_index};
  if (level_start_index) {
    const Argument starts{"level_start_index", *level_start_index};
    check.shape(starts, {{"levels", geometry.levels}});
    geometry.starts = checked_column(check, starts, table, 0);
  }
  if (geometry.heights.on_host) check_host_shapes(check, geometry, table.name);
  if (!geometry.packed && geometry.starts.on_host) check_host_starts(check, geometry, table.name);
  return geometry;
}

void read_levels(const Geometry& geometry, Level* levels) {
  int64_t packed_start = 0;
  int64_t sample_end = 0;
  for (int64_t level = 0; level < geometry.levels; ++level) {
    sample_end += geometry.points_on(level);
    levels[level] = {
        .height = static_cast<int32_t>(geometry.heights[level]),
        .width = static_cast<int32_t>(geometry.widths[level]),
        .start = static_cast<int32_t>(geometry.packed ? packed_start : geometry.starts[level]),
        .sample_end = static_cast<int32_t>(sample_end)};
    packed_start += geometry.heights[level] * geometry.widths[level];
  }
}

}  // namespace warpgather
