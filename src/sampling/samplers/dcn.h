// DCNv3 and DCNv4: a query is an output pixel, and its samples are the points of a convolution's
// kernel, column by column. Their locations are offsets from those points, in pixels.
#pragma once

#include "core/divisor.h"
#include "sampling/samplers/sampler.h"

namespace warpgather {

struct DcnAxis {
  int32_t stride = 0;
  int32_t dilation = 0;
  int32_t radius = 0;        // From the kernel's first point to its center, in pixels.
  int32_t first_center = 0;  // The input pixel at the center of the first output's kernel.
};

struct DcnSampler : SamplerDefaults {
  static constexpr int kTaps = kCorners;
  static constexpr bool kTakesStrides = true;  // DCNv4 packs offsets and weights in one tensor.
  using UsualCoordinate = float;

  Pair<DcnAxis> axes;
  Divisor output_width;
  Divisor kernel_height;
  int32_t removed_point = 0;  // Past the last, if the center is kept.
  float narrow_scale = 0;
  double wide_scale = 0;

  template <class Real>
  [[nodiscard]] WARPGATHER_INLINE Pair<Real> scale(const Level& /*level*/) const {
    if constexpr (sizeof(Real) == sizeof(float)) {
      return {narrow_scale, narrow_scale};
    } else {
      return {wide_scale, wide_scale};
    }
  }

  template <class Real>
  [[nodiscard]] WARPGATHER_INLINE Cell<Real> locate(Real offset_x, Real offset_y,
                                                    const Site& site) const {
    int line = site.query;
    const int column = output_width.take_remainder(line);
    int point_x = site.sample + static_cast<int>(site.sample >= removed_point);
    const int point_y = kernel_height.take_remainder(point_x);
    const Real factor = scale<Real>(site.level).x;
    const auto x = position(axes.x, column, point_x, offset_x, factor, site.level.width);
    const auto y = position(axes.y, line, point_y, offset_y, factor, site.level.height);
    return cell_at<Real>({x.pixel, y.pixel}, {x.fraction, y.fraction}, (x.counts & y.counts) != 0,
                         site.level);
  }

 private:
  template <class Real>
  struct Position {
    int32_t pixel;
    Real fraction;
    uint32_t counts;  // With a bool, GCC keeps the struct in memory and does not vectorise.
  };

  // The center stays an integer, so that the fraction is as precise on a large map as on a small.
  template <class Real>
  WARPGATHER_INLINE static Position<Real> position(const DcnAxis& axis, int output, int point,
                                                   Real offset, Real factor, int32_t side) {
    const int32_t center = output * axis.stride + axis.first_center;
    Real shift =
        rounded_product(static_cast<Real>(point * axis.dilation - axis.radius) + offset, factor);
    // False for NaN. Only shifts that pass are converted to integers.
    const bool counts =
        (shift > static_cast<Real>(-1 - center)) & (shift < static_cast<Real>(side - center));
    shift = counts ? shift : Real{0};
    const int32_t whole = floor_to_int(shift);
    return {center + whole, shift - static_cast<Real>(whole), static_cast<uint32_t>(counts)};
  }
};

}  // namespace warpgather
