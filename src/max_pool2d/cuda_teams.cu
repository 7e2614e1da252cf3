// The forward pass of large windows on planes, where they lie far apart: up to the whole plane. A
// thread for each would read a cache line of its own, so a team of lanes shares out a window's
// taps.
#include "max_pool2d/cuda_cover.cuh"
#include "max_pool2d/cuda_winners.cuh"

namespace warpgather::max_pool2d {
namespace {

constexpr int kTapsAtOnce = 4;

// A team's lanes count as the packets of a pixel. No window is empty, since none is dilated.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    team_maxima(const Problem problem, const ForwardData data, const Rows rows) {
  const int lanes = rows.packets.value();
  const Place place = rows.place(blockIdx.x * blockDim.x + threadIdx.x);
  // Spare teams repeat work, so that whole warps reach the shuffles.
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
  int row = place.packet / width;
  int column = place.packet % width;
  auto best = Winner<T>::lowest(0);
  while (row < row_taps.size()) {
    Winner<T> taps[kTapsAtOnce];
#pragma unroll
    for (Winner<T>& tap : taps) {
      tap = row < row_taps.size() ? Winner<T>::read(corner + (row * x.inputs + column),
                                                    row << problem.column_bits | column)
                                  : Winner<T>::lowest(0);
      column += columns_across;
      row += rows_down + (column >= width);
      if (column >= width) column -= width;
    }
#pragma unroll
    for (const Winner<T>& tap : taps) best = best.then(tap);
  }

  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const Winner<T> other{__shfl_xor_sync(kWholeWarp, best.value, distance),
                          __shfl_xor_sync(kWholeWarp, best.position, distance)};
    best = best.position < other.position ? best.then(other) : other.then(best);
  }
  if (place.packet > 0 || place.row >= rows.count) return;
  best.moved_by(row_taps.first << problem.column_bits | column_taps.first)
      .write(problem, data, (window.image * y.outputs + window.y) * x.outputs + place.x);
}

}  // namespace

void launch_teams(const Problem& problem, const ForwardData& data, const TeamPlan& plan,
                  cudaStream_t stream) {
  dispatch_float(problem.dtype, [&]<class T>() {
    cover(problem.images, problem.y.outputs, problem.x.outputs, plan.lanes, [&](const Rows& rows) {
      const int blocks = ceil_div(rows.count * rows.row_packets(), plan.threads);
      team_maxima<T><<<blocks, plan.threads, 0, stream>>>(problem, data, rows);
    });
  });
}

}  // namespace warpgather::max_pool2d
