// Choices that affect only the speed of the CPU kernels.
#pragma once

#include "core/dtype.h"
#include "max_pool2d/problem.h"

namespace warpgather::max_pool2d {

// Shapes that leave most lanes empty are changed: see the engine. A worker needs scratch memory for
// a column that has become a row.
inline constexpr int32_t kShortRow = 8;
inline constexpr int32_t kLongestTurnedColumn = 1 << 16;
inline constexpr int64_t kSmallPlane = 256;

// Channels that the backward pass selects at once.
inline constexpr int64_t kSelectedChannels = 16;

// By the time for a row of the output, in vector steps. The ring shares work between overlapping
// windows, but where lanes are windows it reads those more than two apart an element at a time.
WARPGATHER_INLINE bool finds_maxima_directly(const Problem& problem, int lanes) {
  const Side& x = problem.x;
  const Side& y = problem.y;
  if (x.dilation > 1 || y.dilation > 1) return false;
  const double height = smaller(y.kernel, y.inputs);
  const double width = smaller(x.kernel, x.inputs);
  const double new_rows = y.outputs == 1 ? height : smaller<double>(y.stride, height);
  if (problem.channels > 1) return height * width <= 1.5 * (new_rows * width + height);

  const double run_steps = static_cast<double>(ceil_div(smaller(x.kernel, x.inputs), lanes));
  const double window = width == x.inputs ? height * width / lanes : height * (run_steps + 1);
  const double tap = x.stride > 2 ? 2.0 * lanes : 2;
  const auto vectors = static_cast<double>(ceil_div(x.outputs, lanes));
  return x.outputs * (2 * window + 24) <=
         vectors * (new_rows * (x.kernel * tap + 10) + 2 * height + 10);
}

// Choosing between a gradient and 0 takes a vector step for each tap, where a scatter takes a
// scalar step for each window.
WARPGATHER_INLINE bool selects_gradients(const Problem& problem) {
  const Side& x = problem.x;
  const Side& y = problem.y;
  return problem.channels >= kSelectedChannels && x.dilation == 1 && y.dilation == 1 &&
         x.are_apart() && y.are_apart() && int64_t{x.kernel} * y.kernel <= 16;
}

// Sums in the gradient itself need its full precision, unless no element gets two terms. With
// a window for every four inputs, the ring's vectors are 15% faster.
WARPGATHER_INLINE bool scatters_directly(const Problem& problem) {
  const Side& x = problem.x;
  const Side& y = problem.y;
  const bool are_apart = x.are_apart() && y.are_apart();
  return x.dilation == 1 && y.dilation == 1 && (are_apart || size_of(problem.dtype) > 2) &&
         int64_t{x.inputs} * y.inputs >= int64_t{6} * x.outputs * y.outputs;
}

}  // namespace warpgather::max_pool2d
