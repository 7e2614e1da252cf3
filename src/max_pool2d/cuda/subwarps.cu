// The forward pass of windows that are long or lie far apart: rows, columns and whole planes. A
// subwarp shares out the taps of one window and channel, so that loads coalesce and threads
// suffice.
#include <bit>

#include "cuda/launch.cuh"
#include "max_pool2d/cuda/argmax.cuh"
#include "max_pool2d/cuda/cover.cuh"

namespace warpgather::max_pool2d {
namespace {

// The part of a window that is inside the input, in one channel. Positions count from its corner.
template <class T>
struct Window {
  const Problem& problem;
  const T* corner;
  int height;
  int width;

  // Its taps are equally far apart, as in a row, a column or a whole plane.
  __device__ __forceinline__ bool is_line() const {
    return height == 1 || width == 1 || width == problem.x.inputs;
  }

  // Positions count the taps. A lane that runs out of them repeats the last, which changes nothing.
  __device__ __forceinline__ Argmax<T> along_line(int lane, int lanes) const {
    constexpr int kAtOnce = 8;
    const int last = height * width - 1;
    const int step = width == 1 ? problem.input_row() : problem.channels;
    auto best = Argmax<T>::lowest(0);
#pragma unroll 1
    for (int first = lane; first <= last; first += kAtOnce * lanes) {
      Argmax<T> taps[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int tap = min(first + i * lanes, last);
        taps[i] = Argmax<T>::read(corner + int64_t{tap} * step, tap);
      }
#pragma unroll
      for (const Argmax<T>& tap : taps) best = best.then(tap);
    }
    return best;
  }

  __device__ __forceinline__ Argmax<T> row_by_row(int lane, int lanes) const {
    constexpr int kAtOnce = 4;
    const int rows_down = lanes / width;
    const int columns_across = lanes % width;
    int row = lane / width;
    int column = lane % width;
    auto best = Argmax<T>::lowest(0);
#pragma unroll 1
    while (row < height) {
      Argmax<T> taps[kAtOnce];
#pragma unroll
      for (Argmax<T>& tap : taps) {
        const int64_t pixel = row * problem.x.inputs + column;
        tap = row < height ? Argmax<T>::read(corner + pixel * problem.channels,
                                             row << problem.column_bits | column)
                           : Argmax<T>::lowest(0);
        column += columns_across;
        row += rows_down + (column >= width);
        if (column >= width) column -= width;
      }
#pragma unroll
      for (const Argmax<T>& tap : taps) best = best.then(tap);
    }
    return best;
  }
};

// The lanes of all channels count as the vectors of a pixel. No window is empty, since none is
// dilated.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    subwarp_maxima(const Problem problem, const ForwardData data, const Rows rows,
                   const int lanes_log2) {
  const int lanes = 1 << lanes_log2;
  const Place place = rows.place(blockIdx.x * blockDim.x + threadIdx.x);
  // Spare subwarps repeat work, so that whole warps reach the shuffles.
  const ImageRow window = rows[min(place.row, rows.count - 1)];
  const Side& y = problem.y;
  const Side& x = problem.x;
  const Range row_taps = y.taps(window.y);
  const Range column_taps = x.taps(place.x);
  const int width = column_taps.size();
  const int lane = place.vec & (lanes - 1);
  const int channel = place.vec >> lanes_log2;
  const T* corner =
      static_cast<const T*>(data.input) + channel +
      (window.image * y.inputs + y.start(window.y) + row_taps.first) * problem.input_row() +
      (x.start(place.x) + column_taps.first) * problem.channels;

  const Window<T> taps{problem, corner, row_taps.size(), width};
  auto best = taps.is_line() ? taps.along_line(lane, lanes) : taps.row_by_row(lane, lanes);
  best = warp_reduce(best, lanes, 1, [](const Argmax<T>& own, const Argmax<T>& other) {
    return own.position < other.position ? own.then(other) : other.then(own);
  });
  if (lane > 0 || place.row >= rows.count) return;
  if (taps.is_line() && data.positions != nullptr) {
    best.position = best.position / width << problem.column_bits | best.position % width;
  }
  best.moved_by(row_taps.first << problem.column_bits | column_taps.first)
      .write(problem, data,
             ((window.image * y.outputs + window.y) * x.outputs + place.x) * problem.channels +
                 channel);
}

}  // namespace

void launch_subwarps(const Problem& problem, const ForwardData& data, const SubwarpPlan& plan,
                     cudaStream_t stream) {
  dispatch_float(problem.dtype, [&]<class T>() {
    cover(problem.images, problem.y.outputs, problem.x.outputs, problem.channels * plan.lanes,
          [&](const Rows& rows) {
            const int blocks = ceil_div(rows.count * rows.row_vecs(), plan.threads);
            launch_kernel(subwarp_maxima<T>, Grid(blocks, plan.threads, 0, stream), problem, data,
                          rows, std::countr_zero<unsigned>(plan.lanes));
          });
  });
}

}  // namespace warpgather::max_pool2d
