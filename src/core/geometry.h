// The caller's description of the levels: its checks, and reading the parts that are on the host.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "core/level.h"
#include "warpgather/tensor.h"

namespace warpgather {

// One integer per level, in the caller's memory.
struct IndexColumn {
  const void* data = nullptr;
  int64_t stride = 0;
  bool is_int64 = false;
  bool on_host = true;

  WARPGATHER_INLINE int64_t operator[](int64_t level) const {
    return is_int64 ? static_cast<const int64_t*>(data)[level * stride]
                    : static_cast<const int32_t*>(data)[level * stride];
  }
};

struct Geometry {
  int64_t levels = 0;
  int64_t scales = 0;  // Of a camera; 0 if the levels are not those of cameras.
  int64_t pixels = 0;  // Rows in the table that the levels describe.
  IndexColumn heights;
  IndexColumn widths;
  IndexColumn starts;
  bool packed = true;  // No starts were given: each level follows the one before.
  // A query's samples on each level, which the operator sets: a list on the host, or one count.
  const int64_t* point_list = nullptr;
  int64_t points = 0;

  [[nodiscard]] int64_t points_on(int64_t level) const {
    return point_list == nullptr ? points : point_list[level];
  }
};

// Checks whatever is on the host. `table` is [batch, pixels, ...].
Geometry checked_geometry(const Checker& check, const TensorView& spatial_shapes,
                          const std::optional<TensorView>& level_start_index, Argument table);

// Likewise for dense [cameras, scales, 2] and [cameras, scales]. Each scale of a camera is a level.
Geometry checked_camera_geometry(const Checker& check, const TensorView& spatial_shapes,
                                 const std::optional<TensorView>& start_index, Argument table);

// The pixels of the largest level; of the whole table if the shapes are on the device.
int64_t most_level_pixels(const Geometry& geometry);

// Fills in `geometry.levels` levels, from a geometry that is all on the host.
void read_levels(const Geometry& geometry, Level* levels);

}  // namespace warpgather
