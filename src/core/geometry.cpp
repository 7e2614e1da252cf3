#include "core/geometry.h"

#include <algorithm>
#include <cstddef>
#include <string>

#include "core/dtype.h"

namespace warpgather {
namespace {

// What the caller calls the starts, and how it numbers the levels.
struct Naming {
  const char* starts;
  int64_t scales = 0;  // Unless they are [cameras, scales].

  [[nodiscard]] std::string index(int64_t level) const {
    std::ostringstream text;
    text << '[';
    if (scales > 0) text << level / scales << ", ";
    text << (scales > 0 ? level % scales : level) << ']';
    return text.str();
  }
};

IndexColumn checked_column(const Checker& check, Argument argument, Argument table, int64_t offset,
                           int64_t stride) {
  const TensorView& view = argument.view;
  check.dtype(argument, {DType::int32, DType::int64});
  if (!view.device.is_host()) check.same_device(argument, table.view.device);
  const int64_t skipped_bytes = has_no_elements(view) ? 0 : offset * size_of(view.dtype);
  return {.data = static_cast<const std::byte*>(view.data) + skipped_bytes,
          .stride = stride,
          .is_int64 = view.dtype == DType::int64,
          .on_host = view.device.is_host()};
}

void check_host_shapes(const Checker& check, const Geometry& geometry, const Naming& naming) {
  int64_t described = 0;
  for (int64_t level = 0; level < geometry.levels; ++level) {
    const int64_t height = geometry.heights[level];
    const int64_t width = geometry.widths[level];
    if (!is_valid_side(height) || !is_valid_side(width)) {
      check.fail("spatial_shapes", naming.index(level), " must be a height and a width from 1 to ",
                 kMaxLevelSide, ", but got (", height, ", ", width, ")");
    }
    const int64_t area = height * width;
    // Levels with starts of their own may overlap. The sum saturates instead of overflowing.
    described =
        geometry.packed ? std::min(described, INT64_MAX - area) + area : std::max(described, area);
  }
  if (described > geometry.pixels) {
    check.fail("spatial_shapes describes ", described, " pixels, but ", check.table_name(),
               " has only ", geometry.pixels);
  }
}

void check_host_starts(const Checker& check, const Geometry& geometry, const Naming& naming) {
  for (int64_t level = 0; level < geometry.levels; ++level) {
    const int64_t start = geometry.starts[level];
    if (start < 0 || start > kMaxAxisSize) {
      check.fail(naming.starts, naming.index(level), " must be one of the ", geometry.pixels,
                 " pixels of ", check.table_name(), ", but got ", start);
    }
    const int64_t area =
        geometry.heights.on_host ? geometry.heights[level] * geometry.widths[level] : 1;
    if (start + area > geometry.pixels) {
      check.fail(naming.starts, naming.index(level), " = ", start, " and spatial_shapes",
                 naming.index(level), " describe ", start + area, " pixels, but ",
                 check.table_name(), " has only ", geometry.pixels);
    }
  }
}

void check_host_parts(const Checker& check, const Geometry& geometry, const Naming& naming) {
  if (geometry.heights.on_host) check_host_shapes(check, geometry, naming);
  if (!geometry.packed && geometry.starts.on_host) check_host_starts(check, geometry, naming);
}

}  // namespace

Geometry checked_geometry(const Checker& check, const TensorView& spatial_shapes,
                          const std::optional<TensorView>& level_start_index, Argument table) {
  const Argument shapes{"spatial_shapes", spatial_shapes};
  check.shape(shapes, {{"levels"}, {"hw", 2}});
  Geometry geometry{.levels = spatial_shapes.sizes[0],
                    .pixels = table.view.sizes[1],
                    .heights = checked_column(check, shapes, table, 0, spatial_shapes.strides[0]),
                    .widths = checked_column(check, shapes, table, spatial_shapes.strides[1],
                                             spatial_shapes.strides[0]),
                    .starts = {},
                    .packed = !level_start_index};
  if (level_start_index) {
    const Argument starts{"level_start_index", *level_start_index};
    check.shape(starts, {{"levels", geometry.levels}});
    geometry.starts = checked_column(check, starts, table, 0, starts.view.strides[0]);
  }
  check_host_parts(check, geometry, {.starts = "level_start_index"});
  return geometry;
}

Geometry checked_camera_geometry(const Checker& check, const TensorView& spatial_shapes,
                                 const std::optional<TensorView>& start_index, Argument table) {
  const Argument shapes{"spatial_shapes", spatial_shapes};
  check.shape(shapes, {{"cameras"}, {"scales"}, {"hw", 2}});
  check.dense(shapes);
  const Axis cameras{"cameras", spatial_shapes.sizes[0]};
  const Axis scales{"scales", spatial_shapes.sizes[1]};
  Geometry geometry{.levels = cameras.size * scales.size,
                    .scales = scales.size,
                    .pixels = table.view.sizes[1],
                    .heights = checked_column(check, shapes, table, 0, 2),
                    .widths = checked_column(check, shapes, table, 1, 2),
                    .starts = {},
                    .packed = !start_index};
  if (start_index) {
    const Argument starts{"start_index", *start_index};
    check.shape(starts, {cameras, scales});
    check.dense(starts);
    geometry.starts = checked_column(check, starts, table, 0, 1);
  }
  check_host_parts(check, geometry, {.starts = "start_index", .scales = scales.size});
  return geometry;
}

int64_t most_level_pixels(const Geometry& geometry) {
  if (!geometry.heights.on_host) return geometry.pixels;
  int64_t most = 0;
  for (int64_t level = 0; level < geometry.levels; ++level) {
    most = std::max(most, geometry.heights[level] * geometry.widths[level]);
  }
  return most;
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
