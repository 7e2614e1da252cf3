// The forward pass of large windows on planes, where they lie far apart: up to the whole plane.
// With a thread for each window, no load would coalesce, so a subwarp shares out a window's taps.
#include "cuda/launch.cuh"
#include "max_pool2d/cuda/argmax.cuh"
#include "max_pool2d/cuda/cover.cuh"

namespace warpgather::max_pool2d {
namespace {

constexpr int kTapsAtOnce = 4;

// A subwarp's lanes count as the vectors of a pixel. No window is empty, since none is dilated.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    subwarp_maxima(const Problem problem, const ForwardData data, const Rows rows) {
  const int lanes = rows.vecs.value();
  const Place place = rows.place(blockIdx.x * blockDim.x + threadIdx.x);
  // Spare subwarps repeat work, so that whole warps reach the shuffles.
  const ImageRow window = rows[min(place.row, rows.count - 1)];
  const Side& y = problem.y;
  const Side& x = problem.x;
  const Range row_taps = y.taps(window.y);
  const Range column_taps = x.taps(place.x);
  const int width = column_taps.size();
  const T* corner = static_cast<const T*>(data.input) +
                    (window.image * y.inputs + y.start(window.y) + row_taps.first) * x.inputs +
                    x.start(place.x) + column_taps.first;

  const int rows_down = lanes / width;
  const int columns_across = lanes % width;
  int row = place.vec / width;
  int column = place.vec % width;
  auto best = Argmax<T>::lowest(0);
  while (row < row_taps.size()) {
    Argmax<T> taps[kTapsAtOnce];
#pragma unroll
    for (Argmax<T>& tap : taps) {
      tap = row < row_taps.size() ? Argmax<T>::read(corner + (row * x.inputs + column),
                                                    row << problem.column_bits | column)
                                  : Argmax<T>::lowest(0);
      column += columns_across;
      row += rows_down + (column >= width);
      if (column >= width) column -= width;
    }
#pragma unroll
    for (const Argmax<T>& tap : taps) best = best.then(tap);
  }

  best = warp_reduce(best, lanes, 1, [](const Argmax<T>& own, const Argmax<T>& other) {
    return own.position < other.position ? own.then(other) : other.then(own);
  });
  if (place.vec > 0 || place.row >= rows.count) return;
  best.moved_by(row_taps.first << problem.column_bits | column_taps.first)
      .write(problem, data, (window.image * y.outputs + window.y) * x.outputs + place.x);
}

}  // namespace

void launch_subwarps(const Problem& problem, const ForwardData& data, const SubwarpPlan& plan,
                     cudaStream_t stream) {
  dispatch_float(problem.dtype, [&]<class T>() {
    cover(problem.images, problem.y.outputs, problem.x.outputs, plan.lanes, [&](const Rows& rows) {
      const int blocks = ceil_div(rows.count * rows.row_vecs(), plan.threads);
      launch_kernel(subwarp_maxima<T>, Grid(blocks, plan.threads, 0, stream), problem, data, rows);
    });
  });
}

}  // namespace warpgather::max_pool2d
