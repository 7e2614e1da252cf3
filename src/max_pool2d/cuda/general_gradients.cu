// The backward pass for any window, layout and dtype. A thread owns a strip of one column, and sums
// it in shared memory: without atomics, and in the order of the windows.
//
// Windows of one row that won in the same column won in the same row, that of the column's first
// maximum. So the thread gathers from each row of windows, and adds the result at one place. That
// takes as many steps as a window is wide, whatever its height.
#include <numeric>

#include "cuda/launch.cuh"
#include "cuda/vec.cuh"
#include "max_pool2d/cuda/cover.cuh"

namespace warpgather::max_pool2d {
namespace {

constexpr int kRowsAtOnce = 4;  // Of windows, so that their loads are in flight together.

// From one window that reads a column to the next.
struct Steps {
  int windows;
  int taps;
};

// The windows of a row that read a column, and the tap with which the first does.
struct Readers {
  __device__ __forceinline__ Readers(const Side& x, int column)
      : windows(x.windows_over({column, column + 1})) {
    if (windows.size() <= 0) return;
    first_tap = column - x.start(windows.first);
    if (x.dilation == 1) return;
    for (; first_tap % x.dilation != 0 && windows.size() > 0; ++windows.first)
      first_tap -= x.stride;
    first_tap /= x.dilation;
  }

  Range windows;
  int first_tap = 0;
};

// What a row of windows sends to a column.
template <class Real, int kChannels>
struct Gathered {
  Real sums[kChannels];
  uint32_t positions[kChannels];  // Any, where the sum is of nothing.
};

template <class T, class Position, int kChannels>
__global__ void __launch_bounds__(kStripThreads)
    strip_gradients(const Problem problem, const BackwardData data, const Rows strips,
                    const int strip_rows, const Steps steps) {
  using Real = RealFor<T>;
  using Positions = std::conditional_t<kChannels == 1, Position, uint32_t>;
  static_assert(sizeof(Positions) == kChannels * sizeof(Position));
  extern __shared__ __align__(kLineBytes) char room[];
  const auto sum = [&](int row, int channel) -> Real& {
    return reinterpret_cast<Real*>(room)[(row * kChannels + channel) * kStripThreads + threadIdx.x];
  };

  const Place place = strips.place(blockIdx.x * kStripThreads + threadIdx.x);
  if (place.row >= strips.count) return;
  const Side& y = problem.y;
  const ImageRow strip = strips[place.row];
  const Range rows{strip.y * strip_rows, min((strip.y + 1) * strip_rows, y.inputs)};
  const int channel = place.vec * kChannels;
#pragma unroll 4
  for (int row = 0; row < rows.size(); ++row) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sum(row, c) = 0;
  }

  const Readers readers(problem.x, place.x);
  const Range window_rows = y.windows_over(rows);
#pragma unroll 1
  for (int first = window_rows.first; first < window_rows.last; first += kRowsAtOnce) {
    const int64_t base = (strip.image * y.outputs + first) * problem.output_row() + channel;
    const T* grad_output = static_cast<const T*>(data.grad_output) + base;
    const Position* positions = static_cast<const Position*>(data.positions) + base;
    Gathered<Real, kChannels> gathered[kRowsAtOnce] = {};
    uint32_t tap = readers.first_tap;
#pragma unroll 1
    for (int window = readers.windows.first; window < readers.windows.last;
         window += steps.windows, tap -= steps.taps) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        // A row has fewer than 2^30 elements.
        const uint32_t row = min(i, window_rows.last - 1 - first);
        const uint32_t index = row * problem.output_row() + window * problem.channels;
        const auto gradients = Vec<T, kChannels>::read(grad_output + index);
        const uint32_t word = __ldg(reinterpret_cast<const Positions*>(positions + index));
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          const uint32_t position = word >> (8 * c);
          if ((position & problem.column_mask()) != tap) continue;
          gathered[i].sums[c] += gradients[c];
          gathered[i].positions[c] = word;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (first + i >= window_rows.last) break;
      const int top = y.start(first + i) - rows.first;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const auto position = static_cast<Position>(gathered[i].positions[c] >> (8 * c));
        const uint32_t row = top + (uint32_t{position} >> problem.column_bits) * y.dilation;
        if (row < rows.size()) sum(row, c) += gathered[i].sums[c];
      }
    }
  }

  T* grad_input = static_cast<T*>(data.grad_input) +
                  (strip.image * y.inputs + rows.first) * problem.input_row() +
                  place.x * problem.channels + channel;
#pragma unroll 4
  for (int row = 0; row < rows.size(); ++row, grad_input += problem.input_row()) {
    Real sums[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] = sum(row, c);
    Vec<T, kChannels>::write(grad_input, sums);
  }
}

template <class T, class Position, int kChannels>
void launch(const Problem& problem, const BackwardData& data, int strip_rows, cudaStream_t stream) {
  const int common = std::gcd(problem.x.stride, problem.x.dilation);
  const Steps steps{.windows = problem.x.dilation / common, .taps = problem.x.stride / common};
  const size_t shared_bytes = sizeof(RealFor<T>) * strip_rows * kChannels * kStripThreads;
  cover(problem.images, ceil_div(problem.y.inputs, strip_rows), problem.x.inputs,
        problem.channels / kChannels, [&](const Rows& strips) {
          const int blocks = ceil_div(strips.count * strips.row_vecs(), kStripThreads);
          launch_kernel(strip_gradients<T, Position, kChannels>,
                        Grid(blocks, kStripThreads, shared_bytes, stream), problem, data, strips,
                        strip_rows, steps);
        });
}

}  // namespace

void launch_general(const Problem& problem, const BackwardData& data, const StripPlan& plan,
                    cudaStream_t stream) {
  if (plan.has_vecs) {
    return dispatch_computed_in<float>(problem.dtype, [&]<class T>() {
      launch<T, uint8_t, kStripChannels>(problem, data, plan.rows, stream);
    });
  }
  dispatch_float(problem.dtype, [&]<class T>() {
    problem.has_wide_positions ? launch<T, uint32_t, 1>(problem, data, plan.rows, stream)
                               : launch<T, uint8_t, 1>(problem, data, plan.rows, stream);
  });
}

}  // namespace warpgather::max_pool2d
