// A checked call, in the form that the kernels of both devices take.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/inline.h"
#include "warpgather/max_pool2d.h"

namespace warpgather::max_pool2d {

inline constexpr Checker kForwardCheck("max_pool2d", "input");
inline constexpr Checker kBackwardCheck("max_pool2d", "grad_output");

inline constexpr int kMostThreads = 512;
inline constexpr int kMostTileBytes = 64 * 1024;

// From `first` up to `last`.
struct Range {
  int32_t first;
  int32_t last;

  [[nodiscard]] WARPGATHER_INLINE int32_t size() const { return last - first; }
};

// The windows along the height or the width. A tap is a place within a window.
struct Side {
  int32_t inputs;
  int32_t outputs;
  int32_t kernel;
  int32_t stride;
  int32_t padding;
  int32_t dilation;

  [[nodiscard]] WARPGATHER_INLINE int32_t extent() const { return (kernel - 1) * dilation + 1; }
  [[nodiscard]] WARPGATHER_INLINE bool are_apart() const {
    return outputs == 1 || stride >= extent();
  }
  [[nodiscard]] WARPGATHER_INLINE int32_t start(int32_t output) const {
    return output * stride - padding;
  }
  [[nodiscard]] WARPGATHER_INLINE bool contains(int32_t input) const {
    return static_cast<uint32_t>(input) < static_cast<uint32_t>(inputs);
  }

  // Those that lie inside the input. Dilation can leave none.
  [[nodiscard]] WARPGATHER_INLINE Range taps(int32_t output) const {
    const int32_t before = -start(output);
    return {before > 0 ? taps_in(before) : 0, smaller(kernel, taps_in(inputs + before))};
  }

  // The windows whose extent meets those inputs.
  [[nodiscard]] WARPGATHER_INLINE Range windows_over(Range some) const {
    const int32_t reach = some.first + padding - extent();
    return {reach < 0 ? 0 : reach / stride + 1,
            smaller(outputs, (some.last - 1 + padding) / stride + 1)};
  }

 private:
  [[nodiscard]] WARPGATHER_INLINE int32_t taps_in(int32_t length) const {
    return dilation == 1 ? length : (length + dilation - 1) / dilation;
  }
};

// Tensors are [images, height, width, channels]. In the channels-first layout each plane counts as
// an image of one channel.
//
// A position is `row tap << column_bits | column tap`. That of a window with no tap inside the
// input points outside it.
struct Problem {
  DType dtype;
  Device device;
  int64_t images;
  int32_t channels;
  Side y;
  Side x;
  int32_t column_bits;
  bool has_wide_positions;

  [[nodiscard]] WARPGATHER_INLINE int32_t input_row() const { return x.inputs * channels; }
  [[nodiscard]] WARPGATHER_INLINE int32_t output_row() const { return x.outputs * channels; }
  [[nodiscard]] WARPGATHER_INLINE int64_t input_count() const {
    return images * y.inputs * input_row();
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t output_count() const {
    return images * y.outputs * output_row();
  }
  [[nodiscard]] WARPGATHER_INLINE uint32_t column_mask() const { return (1U << column_bits) - 1; }

  [[nodiscard]] WARPGATHER_INLINE uint32_t position(const void* positions, int64_t index) const {
    return has_wide_positions ? static_cast<const uint32_t*>(positions)[index]
                              : static_cast<const uint8_t*>(positions)[index];
  }

  // 0 for a window with no tap inside the input.
  [[nodiscard]] WARPGATHER_INLINE int64_t index_of(uint32_t position, int32_t output_y,
                                                   int32_t output_x) const {
    const int32_t row = y.start(output_y) + (position >> column_bits) * y.dilation;
    const int32_t column = x.start(output_x) + (position & column_mask()) * x.dilation;
    return y.contains(row) && x.contains(column) ? int64_t{row} * x.inputs + column : 0;
  }
};

// The batch and the channels of a view that has been checked.
inline Shape with_sides(const TensorView& view, int64_t height, int64_t width) {
  return {view.sizes[0], view.sizes[1], height, width};
}

Problem forward_problem(const Inputs& inputs);
Problem backward_problem(const BackwardInputs& inputs);

}  // namespace warpgather::max_pool2d
