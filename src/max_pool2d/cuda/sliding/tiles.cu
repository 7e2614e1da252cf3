// Sliding windows on planes, in both passes. Rows are short and need not be aligned, so a block
// moves its whole tile through shared memory, and only there are single elements touched.
//
// Work:     a block owns a tile: some whole planes, or some rows of one. A thread slides down a
//           strip of one column of windows, or of two in the halves of 16-bit words.
// Shared:   the tile's input, output and positions, or their gradients.
// Schedule: fetch the tile, by a bulk copy (TMA) where there is one; slide; write the results back
//           as coalesced vectors.
// Limit:    memory bandwidth; at stride 1, instruction issue.
#include <algorithm>
#include <initializer_list>

#include "core/divisor.h"
#include "cuda/launch.cuh"
#include "max_pool2d/cuda/sliding/gradients.cuh"
#include "max_pool2d/cuda/sliding/maxima.cuh"
#include "max_pool2d/cuda/sliding/shared_span.cuh"

namespace warpgather::max_pool2d {
namespace {

struct Tiling {
  Tiling(const TilePlan& plan, int sliding_windows_per_thread)
      : plan(plan),
        plane_tiles(plan.plane_tiles),
        sliding_windows(plan.sliding_windows),
        strip_threads(ceil_div(plan.planes * plan.sliding_windows, sliding_windows_per_thread)),
        strips(ceil_div(plan.tile_steps, plan.strip_steps)) {}

  TilePlan plan;
  Divisor plane_tiles;
  Divisor sliding_windows;
  Divisor strip_threads;
  int strips;
};

// A block's planes and steps.
struct Tile {
  __device__ __forceinline__ Tile(const Problem& problem, const Tiling& tiling, Range all_steps) {
    int group = blockIdx.x;
    steps.first =
        all_steps.first + tiling.plane_tiles.take_remainder(group) * tiling.plan.tile_steps;
    steps.last = min(steps.first + tiling.plan.tile_steps, all_steps.last);
    first_plane = int64_t{group} * tiling.plan.planes;
    planes = smaller<int64_t>(tiling.plan.planes, problem.images - first_plane);
  }

  // Those rows of each plane, and all between them.
  template <class T>
  __device__ __forceinline__ SharedSpan<T> span(T* tensor, int height, int width, Range rows,
                                                char* room) const {
    return {tensor + (first_plane * height + rows.first) * width,
            ((planes - 1) * height + rows.size()) * width, room};
  }

  // Calls `body(window, steps)` for the thread's share. Sliding windows count through all
  // planes.
  template <class Body>
  __device__ __forceinline__ void for_each_strip(const Tiling& tiling, const Body& body) const {
    const int count = tiling.strips * tiling.strip_threads.value();
    for (int index = threadIdx.x; index < count; index += blockDim.x) {
      int strip = index;
      const int sliding_window = tiling.strip_threads.take_remainder(strip);
      const int first = steps.first + strip * tiling.plan.strip_steps;
      if (first < steps.last && sliding_window < planes * tiling.sliding_windows.value()) {
        body(sliding_window, Range{first, min(first + tiling.plan.strip_steps, steps.last)});
      }
    }
  }

  int64_t first_plane;
  int planes;
  Range steps;
};

// Shared memory bounds the 16-bit sliding windows at stride 1. With `kHasPairs`, each begins on a
// word in every row, and so moves two elements at a time.

// For one sliding window, or two in the halves of words. Rows count from the tile's first.
template <class T, class Sliding, bool kHasPairs, bool kKeepsPositions>
struct MaximaColumns {
  static constexpr int kHalves = sliding_windows_per_thread(Pass::forward, sizeof(T));
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using Found = ArgmaxVec<T, 1, kKeepsPositions>;

  Bits* output;
  uint8_t* positions;
  int input_row_bytes;
  int output_width;
  uint32_t addresses[kHalves][Sliding::kTaps];
  uint32_t selectors[Sliding::kTaps];  // Which half of each sliding window's pair a tap is.
  uint32_t tap_positions[Sliding::kTaps];
  int first_output[kHalves];
  int outputs_left[kHalves];

  __device__ __forceinline__ void place(int half, const Bits* input, const Problem& problem,
                                        int plane, int first) {
    const Side& x = problem.x;
    const int left = x.start(first);
    first_output[half] = plane * problem.y.outputs * x.outputs + first;
    outputs_left[half] = x.outputs - first;
#pragma unroll
    for (int tap = 0; tap < Sliding::kTaps; ++tap) {
      const int column = clamped(left + tap, {0, x.inputs});
      const int index = plane * problem.y.inputs * x.inputs + (kHasPairs ? column & ~1 : column);
      addresses[half][tap] = kept(shared_address(input + index));
      selectors[tap] |= (0x10 + column % 2 * 0x22 + half * 0x44) << (8 * half);
      tap_positions[tap] |= (column - left) << (16 * half);
    }
  }

  __device__ __forceinline__ Found load(int y, int tap) const {
    const auto read = [&](int half) -> uint32_t {
      const uint32_t address = addresses[half][kHasPairs ? tap & ~1 : tap] + y * input_row_bytes;
      using Read = std::conditional_t<kHasPairs, uint32_t, Bits>;
      return *static_cast<const Read*>(__cvta_shared_to_generic(address));
    };
    uint32_t word = read(0);
    if constexpr (kHalves == 2)
      word = __byte_perm(word, read(1), kHasPairs ? selectors[tap] : 0x5410);
    return {{word}, {tap_positions[tap]}};
  }

  __device__ __forceinline__ void expect(int /*y*/) const {}

  __device__ __forceinline__ void store(int y, const Found (&found)[Sliding::kWidth]) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int first = first_output[half] + y * output_width;
      if constexpr (kHasPairs) {
        *reinterpret_cast<uint32_t*>(output + first) =
            __byte_perm(found[0].values[0], found[1].values[0], 0x5410 + half * 0x2222);
        if constexpr (kKeepsPositions) {
          *reinterpret_cast<uint16_t*>(positions + first) =
              __byte_perm(found[0].positions[0], found[1].positions[0], 0x40 + half * 0x22);
        }
      } else {
#pragma unroll
        for (int x = 0; x < Sliding::kWidth; ++x) {
          if (x > 0 && x >= outputs_left[half]) continue;
          output[first + x] = found[x].values[0] >> (16 * half);
          if constexpr (kKeepsPositions)
            positions[first + x] = found[x].positions[0] >> (16 * half);
        }
      }
    }
  }
};

template <class T, int kSize, int kStride, bool kHasPairs, bool kKeepsPositions>
__global__ void __launch_bounds__(kMostThreads)
    tile_maxima(const Problem problem, const ForwardData data, const Tiling tiling) {
  using Sliding = SlidingMaxima<kSize, kStride>;
  using Columns = MaximaColumns<T, Sliding, kHasPairs, kKeepsPositions>;
  using Bits = typename Columns::Bits;
  extern __shared__ __align__(kLineBytes) char room[];
  const Side& y = problem.y;
  const Side& x = problem.x;

  const Tile tile(problem, tiling, steps_of(Pass::forward, y, kStride));
  const Range rows{max(y.start(tile.steps.first), 0),
                   min(y.start(tile.steps.last - 1) + kSize, y.inputs)};
  const auto input =
      tile.span(static_cast<const Bits*>(data.input), y.inputs, x.inputs, rows, room);
  kStride > 1 && !kKeepsPositions ? fetch(input) : fetch_in_bulk(input);
  const auto output = tile.span(static_cast<Bits*>(data.output), y.outputs, x.outputs, tile.steps,
                                room + tiling.plan.output_offset);
  const auto positions = tile.span(static_cast<uint8_t*>(data.positions), y.outputs, x.outputs,
                                   tile.steps, room + tiling.plan.positions_offset);

  tile.for_each_strip(tiling, [&](int sliding_window, Range steps) {
    Columns columns{.output = output.shared(),
                    .positions = positions.shared(),
                    .input_row_bytes = x.inputs * static_cast<int>(sizeof(T)),
                    .output_width = x.outputs};
#pragma unroll
    for (int half = 0; half < Columns::kHalves; ++half) {
      // A thread that has no second sliding window does its first twice.
      int plane = sliding_window + half * tiling.strip_threads.value();
      if (plane >= tile.planes * tiling.sliding_windows.value()) plane = sliding_window;
      const int first = tiling.sliding_windows.take_remainder(plane) * Sliding::kWidth;
      columns.place(half, input.shared(), problem, plane, first);
    }
    Sliding::slide_down(columns, {steps.first - tile.steps.first, steps.last - tile.steps.first},
                        {0, rows.size()}, rows.first - y.start(tile.steps.first));
  });

  kKeepsPositions ? write_back(output, positions) : write_back(output);
}

// Windows outside a row are read too, and then masked.
template <class T, class Sliding, bool kHasPairs>
struct GradientColumns {
  static constexpr int kAtOnce = kHasPairs ? 2 : 1;

  const T* grad_output;
  const uint8_t* positions;
  T* grad_input;
  int first_window_row;
  int first_input_row;
  int input_width;
  int output_width;
  uint32_t outside[Sliding::kWindows];
  bool is_inside[Sliding::kColumns];

  __device__ __forceinline__ Sent<1> load(int y, int window) const {
    const int row = (y - first_window_row) * output_width;
    const int first = window / kAtOnce * kAtOnce;
    const auto gradients = *reinterpret_cast<const Vec<T, kAtOnce>*>(grad_output + row + first);
    if constexpr (kHasPairs) {
      const uint32_t bytes = *reinterpret_cast<const uint16_t*>(positions + row + first);
      return {{gradients[window % 2]},
              {__byte_perm(bytes, outside[first], 0x5050 + window % 2 * 0x101)}};
    } else {
      return {{gradients[0]}, {(positions + row)[window] * kBothHalves + outside[window]}};
    }
  }

  __device__ __forceinline__ void prepare(int /*y*/) const {}

  __device__ __forceinline__ void store(int y, const float (&sums)[Sliding::kColumns][1]) const {
    T* row = grad_input + (y - first_input_row) * input_width;
#pragma unroll
    for (int column = 0; column < Sliding::kColumns; column += kAtOnce) {
      float some[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) some[i] = sums[column + i][0];
      if (is_inside[column]) Vec<T, kAtOnce>::write(row + column, some);
    }
  }
};

template <class T, int kSize, int kStride, bool kHasPairs>
__global__ void __launch_bounds__(kMostThreads)
    tile_gradients(const Problem problem, const BackwardData data, const Tiling tiling) {
  constexpr int kWidth = sliding_width(Pass::backward, kStride, sizeof(T), true);
  using Sliding = SlidingGradients<kSize, kStride, kWidth, 1>;
  extern __shared__ __align__(kLineBytes) char room[];
  const Side& y = problem.y;
  const Side& x = problem.x;

  const Tile tile(problem, tiling, steps_of(Pass::backward, y, kStride));
  const Range windows{clamped(tile.steps.first - Sliding::kEarlier, {0, y.outputs + 1}),
                      min(tile.steps.last, y.outputs)};
  const auto grad_output = tile.span(static_cast<const T*>(data.grad_output), y.outputs, x.outputs,
                                     windows, room + tiling.plan.output_offset);
  const auto positions = tile.span(static_cast<const uint8_t*>(data.positions), y.outputs,
                                   x.outputs, windows, room + tiling.plan.positions_offset);
  fetch_in_bulk(grad_output, positions);
  const Range rows{max(y.start(tile.steps.first), 0), min(y.start(tile.steps.last), y.inputs)};
  const auto grad_input =
      tile.span(static_cast<T*>(data.grad_input), y.inputs, x.inputs, rows, room);

  tile.for_each_strip(tiling, [&](int sliding_window, Range steps) {
    int plane = sliding_window;
    const int first = steps_of(Pass::backward, x, kStride).first +
                      tiling.sliding_windows.take_remainder(plane) * kWidth;
    const int first_window = first - Sliding::kEarlier;
    const int output = plane * y.outputs * x.outputs + first_window;
    const int input = plane * y.inputs * x.inputs + x.start(first);
    GradientColumns<T, Sliding, kHasPairs> columns{.grad_output = grad_output.shared() + output,
                                                   .positions = positions.shared() + output,
                                                   .grad_input = grad_input.shared() + input,
                                                   .first_window_row = windows.first,
                                                   .first_input_row = rows.first,
                                                   .input_width = x.inputs,
                                                   .output_width = x.outputs};
#pragma unroll
    for (int column = 0; column < Sliding::kColumns; ++column) {
      columns.is_inside[column] = x.contains(x.start(first) + column);
    }
#pragma unroll
    for (int window = 0; window < Sliding::kWindows; ++window) {
      const int column = first_window + window;
      const uint32_t is_outside = static_cast<uint32_t>(column | (x.outputs - 1 - column)) >> 31;
      columns.outside[window] = kept(is_outside) * kNowhere;
    }
    Sliding::slide_down(columns, steps, y);
  });

  write_back(grad_input);
}

// Calls `body.template operator()<T, kSize, kStride, kHasPairs>()`.
template <class Body>
void dispatch_tiles(const Problem& problem, std::initializer_list<const void*> tensors,
                    const Body& body) {
  dispatch_sliding(problem, [&]<class T, int kSize, int kStride>() {
    if constexpr (sizeof(T) == 2 && kStride == 1 && kSize / 2 % 2 == 0) {
      const auto begins_on_a_word = [](const void* tensor) { return is_aligned(tensor, 4); };
      if (problem.x.inputs % 2 == 0 && problem.x.padding % 2 == 0 &&
          std::ranges::all_of(tensors, begins_on_a_word)) {
        return body.template operator()<T, kSize, kStride, true>();
      }
    }
    body.template operator()<T, kSize, kStride, false>();
  });
}

template <class Data>
void launch(void (*kernel)(Problem, Data, Tiling), const Problem& problem, const Data& data,
            const Tiling& tiling, cudaStream_t stream) {
  const TilePlan& plan = tiling.plan;
  launch_kernel(
      kernel,
      Grid(checked_grid(kForwardCheck, plan.blocks), plan.threads, plan.shared_bytes, stream),
      problem, data, tiling);
}

}  // namespace

void launch_tiles(const Problem& problem, const ForwardData& data, const TilePlan& plan,
                  cudaStream_t stream) {
  dispatch_tiles(
      problem, {data.input, data.output, data.positions},
      [&]<class T, int kSize, int kStride, bool kHasPairs>() {
        launch(data.positions == nullptr ? tile_maxima<T, kSize, kStride, kHasPairs, false>
                                         : tile_maxima<T, kSize, kStride, kHasPairs, true>,
               problem, data, {plan, sliding_windows_per_thread(Pass::forward, sizeof(T))}, stream);
      });
}

void launch_tiles(const Problem& problem, const BackwardData& data, const TilePlan& plan,
                  cudaStream_t stream) {
  dispatch_tiles(problem, {data.grad_output, data.positions, data.grad_input},
                 [&]<class T, int kSize, int kStride, bool kHasPairs>() {
                   launch(tile_gradients<T, kSize, kStride, kHasPairs>, problem, data, {plan, 1},
                          stream);
                 });
}

}  // namespace warpgather::max_pool2d
