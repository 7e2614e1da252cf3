// Walkers on planes. Rows are short and need not be aligned, so a block moves its whole tile
// through shared memory, and only there are single elements touched.
#include "common/cuda/divisor.cuh"
#include "max_pool2d/cuda_gradients.cuh"
#include "max_pool2d/cuda_maxima.cuh"
#include "max_pool2d/cuda_stretch.cuh"

namespace warpgather::max_pool2d {
namespace {

struct Tiling {
  Tiling(const TilePlan& plan, int walkers_in_a_thread)
      : plan(plan),
        bands(plan.bands),
        walkers(plan.walkers),
        strip_threads(ceil_div(plan.planes * plan.walkers, walkers_in_a_thread)),
        strips(ceil_div(plan.band_steps, plan.strip_steps)) {}

  TilePlan plan;
  Divisor bands;
  Divisor walkers;
  Divisor strip_threads;
  int strips;
};

// A block's planes and steps.
struct Tile {
  __device__ __forceinline__ Tile(const Problem& problem, const Tiling& tiling, Range all_steps) {
    int group = blockIdx.x;
    steps.first = all_steps.first + tiling.bands.take_remainder(group) * tiling.plan.band_steps;
    steps.last = min(steps.first + tiling.plan.band_steps, all_steps.last);
    first_plane = int64_t{group} * tiling.plan.planes;
    planes = smaller<int64_t>(tiling.plan.planes, problem.images - first_plane);
  }

  // Those rows of each plane, and all between them.
  template <class T>
  __device__ __forceinline__ Stretch<T> stretch(T* tensor, int height, int width, Range rows,
                                                char* room) const {
    return {tensor + (first_plane * height + rows.first) * width,
            ((planes - 1) * height + rows.size()) * width, room};
  }

  // Calls `body(walker, steps)` for the thread's share. Walkers count through all planes.
  template <class Body>
  __device__ __forceinline__ void for_each_strip(const Tiling& tiling, const Body& body) const {
    const int count = tiling.strips * tiling.strip_threads.value();
    for (int index = threadIdx.x; index < count; index += blockDim.x) {
      int strip = index;
      const int walker = tiling.strip_threads.take_remainder(strip);
      const int first = steps.first + strip * tiling.plan.strip_steps;
      if (first < steps.last && walker < planes * tiling.walkers.value()) {
        body(walker, Range{first, min(first + tiling.plan.strip_steps, steps.last)});
      }
    }
  }

  int64_t first_plane;
  int planes;
  Range steps;
};

// For one walker, or two in the halves of words. Rows count from the tile's first.
template <class T, class Walker, bool kKeepsPositions>
struct MaximaColumns {
  static constexpr int kWalkers = walkers_in_a_thread(Pass::forward, sizeof(T));
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using Found = Winners<T, 1, kKeepsPositions>;

  uint32_t taps[kWalkers][Walker::kTaps];
  uint32_t tap_positions[Walker::kTaps];
  int first_output[kWalkers];
  int outputs_left[kWalkers];
  Bits* output;
  uint8_t* positions;
  int input_row_bytes;
  int output_width;

  __device__ __forceinline__ Found load(int y, int tap) const {
    const auto read = [&](int half) -> uint32_t {
      return *static_cast<const Bits*>(__cvta_shared_to_generic(taps[half][tap] + y * input_row_bytes));
    };
    const uint32_t word = kWalkers == 2 ? read(kWalkers - 1) * 0x10000 + read(0) : read(0);
    return {{word}, {tap_positions[tap]}};
  }

  __device__ __forceinline__ void store(int y, int x, const Found& found) const {
#pragma unroll
    for (int half = 0; half < kWalkers; ++half) {
      if (x > 0 && x >= outputs_left[half]) continue;
      const int index = first_output[half] + y * output_width + x;
      output[index] = found.values[0] >> (16 * half);
      if constexpr (kKeepsPositions) positions[index] = found.positions[0] >> (16 * half);
    }
  }
};

template <class T, int kSize, int kStride, bool kKeepsPositions>
__global__ void __launch_bounds__(kMostThreads)
    tile_maxima(const Problem problem, const ForwardData data, const Tiling tiling) {
  using Walker = MaximaWalker<kSize, kStride>;
  using Columns = MaximaColumns<T, Walker, kKeepsPositions>;
  using Bits = typename Columns::Bits;
  constexpr int kElementBytes = sizeof(T);
  extern __shared__ __align__(kPacketBytes) char room[];
  const Side& y = problem.y;
  const Side& x = problem.x;

  const Tile tile(problem, tiling, steps_of(Pass::forward, y, kStride));
  const Range rows{max(y.start(tile.steps.first), 0),
                   min(y.start(tile.steps.last - 1) + kSize, y.inputs)};
  const auto input =
      tile.stretch(static_cast<const Bits*>(data.input), y.inputs, x.inputs, rows, room);
  input.fetch();
  const auto output = tile.stretch(static_cast<Bits*>(data.output), y.outputs, x.outputs,
                                   tile.steps, room + tiling.plan.output_offset);
  const auto positions = tile.stretch(static_cast<uint8_t*>(data.positions), y.outputs, x.outputs,
                                      tile.steps, room + tiling.plan.positions_offset);
  wait_for_stretches();

  tile.for_each_strip(tiling, [&](int walker, Range steps) {
    Columns columns{.output = output.shared(),
                    .positions = positions.shared(),
                    .input_row_bytes = x.inputs * kElementBytes,
                    .output_width = x.outputs};
#pragma unroll
    for (int half = 0; half < Columns::kWalkers; ++half) {
      // A thread that has no second walker does its first twice.
      int plane = walker + half * tiling.strip_threads.value();
      if (plane >= tile.planes * tiling.walkers.value()) plane = walker;
      const int first = tiling.walkers.take_remainder(plane) * Walker::kWidth;
      const int left = x.start(first);
      columns.first_output[half] = plane * y.outputs * x.outputs + first;
      columns.outputs_left[half] = x.outputs - first;
#pragma unroll
      for (int tap = 0; tap < Walker::kTaps; ++tap) {
        const int column = clamped(left + tap, {0, x.inputs});
        columns.taps[half][tap] = kept(__cvta_generic_to_shared(input.shared() + plane * y.inputs * x.inputs + column));
        columns.tap_positions[tap] |= (column - left) << (16 * half);
      }
    }
    Walker::walk(columns, {steps.first - tile.steps.first, steps.last - tile.steps.first},
                 {0, rows.size()}, rows.first - y.start(tile.steps.first));
  });

  __syncthreads();
  output.write_back();
  if constexpr (kKeepsPositions) positions.write_back();
}

// Windows outside a row are read too, and then masked.
template <class T, class Walker>
struct GradientColumns {
  const T* grad_output;
  const uint8_t* positions;
  T* grad_input;
  uint32_t outside[Walker::kWindows];
  int first_window_row;
  int first_input_row;
  int input_width;
  int output_width;
  bool is_inside[Walker::kColumns];

  __device__ __forceinline__ Sent<1> load(int y, int window) const {
    const int row = (y - first_window_row) * output_width;
    return {{widen((grad_output + row)[window])}, {(positions + row)[window] * kBothHalves + outside[window]}};
  }

  __device__ __forceinline__ void expect(int /*y*/) const {}

  __device__ __forceinline__ void store(bool is_due, int y, int column, const float (&sum)[1]) const {
    const T value = narrow<T>(sum[0]);
    T* row = grad_input + (y - first_input_row) * input_width;
    if (is_due && is_inside[column]) row[column] = value;
  }
};

template <class T, int kSize, int kStride>
__global__ void __launch_bounds__(kMostThreads)
    tile_gradients(const Problem problem, const BackwardData data, const Tiling tiling) {
  constexpr int kWidth = walker_width(Pass::backward, kStride, true);
  using Walker = GradientWalker<kSize, kStride, kWidth, 1>;
  extern __shared__ __align__(kPacketBytes) char room[];
  const Side& y = problem.y;
  const Side& x = problem.x;

  const Tile tile(problem, tiling, steps_of(Pass::backward, y, kStride));
  const Range windows{clamped(tile.steps.first - Walker::kEarlier, {0, y.outputs + 1}),
                      min(tile.steps.last, y.outputs)};
  const auto grad_output = tile.stretch(static_cast<const T*>(data.grad_output), y.outputs,
                                        x.outputs, windows, room + tiling.plan.output_offset);
  const auto positions = tile.stretch(static_cast<const uint8_t*>(data.positions), y.outputs,
                                      x.outputs, windows, room + tiling.plan.positions_offset);
  grad_output.fetch();
  positions.fetch();
  const Range rows{max(y.start(tile.steps.first), 0), min(y.start(tile.steps.last), y.inputs)};
  const auto grad_input =
      tile.stretch(static_cast<T*>(data.grad_input), y.inputs, x.inputs, rows, room);
  wait_for_stretches();

  tile.for_each_strip(tiling, [&](int walker, Range steps) {
    int plane = walker;
    const int first =
        steps_of(Pass::backward, x, kStride).first + tiling.walkers.take_remainder(plane) * kWidth;
    const int first_window = first - Walker::kEarlier;
    const int output = plane * y.outputs * x.outputs + first_window;
    const int input = plane * y.inputs * x.inputs + x.start(first);
    GradientColumns<T, Walker> columns{.grad_output = grad_output.shared() + output,
                                       .positions = positions.shared() + output,
                                       .grad_input = grad_input.shared() + input,
                                       .first_window_row = windows.first,
                                       .first_input_row = rows.first,
                                       .input_width = x.inputs, .output_width = x.outputs};
#pragma unroll
    for (int column = 0; column < Walker::kColumns; ++column) {
      columns.is_inside[column] = x.contains(x.start(first) + column);
    }
#pragma unroll
    for (int window = 0; window < Walker::kWindows; ++window) {
      const int column = first_window + window;
      columns.outside[window] = kept(static_cast<uint32_t>(column | (x.outputs - 1 - column)) >> 31) * kNowhere;
    }
    Walker::walk(columns, steps, y);
  });

  __syncthreads();
  grad_input.write_back();
}

template <class Data>
void launch(void (*kernel)(Problem, Data, Tiling), const Problem& problem, const Data& data,
            const Tiling& tiling, cudaStream_t stream) {
  const TilePlan& plan = tiling.plan;
  allow_shared_memory(kernel, plan.shared_bytes);
  kernel<<<checked_grid(kForwardCheck, plan.blocks), plan.threads, plan.shared_bytes, stream>>>(
      problem, data, tiling);
  check_launch();
}

}  // namespace

void launch_tiles(const Problem& problem, const ForwardData& data, const TilePlan& plan,
                  cudaStream_t stream) {
  dispatch_walker(problem, [&]<class T, int kSize, int kStride>() {
    launch(data.positions == nullptr ? tile_maxima<T, kSize, kStride, false>
                                     : tile_maxima<T, kSize, kStride, true>,
           problem, data, {plan, walkers_in_a_thread(Pass::forward, sizeof(T))}, stream);
  });
}

void launch_tiles(const Problem& problem, const BackwardData& data, const TilePlan& plan,
                  cudaStream_t stream) {
  dispatch_walker(problem, [&]<class T, int kSize, int kStride>() {
    launch(tile_gradients<T, kSize, kStride>, problem, data, {plan, 1}, stream);
  });
}

}  // namespace warpgather::max_pool2d
