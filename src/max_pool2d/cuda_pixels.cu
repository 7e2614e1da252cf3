// Walkers on channels-last images. Each reads packets of channels straight from global memory;
// the columns that it shares with its neighbours come from the L1 cache.
#include "common/cuda/divisor.cuh"
#include "max_pool2d/cuda_gradients.cuh"
#include "max_pool2d/cuda_maxima.cuh"

namespace warpgather::max_pool2d {
namespace {

struct Numbering {
  explicit Numbering(const PixelPlan& plan)
      : plan(plan),
        run_packets(plan.run_packets),
        walkers(plan.walkers),
        runs(plan.runs),
        strips(plan.strips) {}

  PixelPlan plan;
  Divisor run_packets;
  Divisor walkers;
  Divisor runs;
  Divisor strips;
};

struct Share {
  __device__ __forceinline__ Share(const Numbering& numbering, Range all_steps) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    exists = index < numbering.plan.all_threads;
    packet = numbering.run_packets.take_remainder(index);
    walker = numbering.walkers.take_remainder(index);
    packet += numbering.runs.take_remainder(index) * numbering.plan.run_packets;
    steps.first =
        all_steps.first + numbering.strips.take_remainder(index) * numbering.plan.strip_steps;
    steps.last = min(steps.first + numbering.plan.strip_steps, all_steps.last);
    image = index;
  }

  bool exists;
  int packet;
  int walker;
  Range steps;
  int64_t image;
};

template <class T>
__device__ __forceinline__ T* pixel(T* row, int column, const Problem& problem) {
  return offset_by(row, column, problem.channels * sizeof(T));
}

template <class T, class Walker, int kChannels, bool kKeepsPositions>
struct MaximaColumns {
  using Found = Winners<T, kChannels * sizeof(T) / 4, kKeepsPositions>;

  const T* input;
  T* output;
  uint8_t* positions;
  int left;
  int outputs_left;
  int rows_ahead;
  const Problem& problem;

  __device__ __forceinline__ Found load(int y, int tap) const {
    const int column = clamped(left + tap, {0, problem.x.inputs});
    return Found::read(pixel(input + int64_t{y} * problem.input_row(), column, problem),
                       column - left);
  }

  __device__ __forceinline__ void expect(int y) const {
    // The branch also keeps the compiler from spreading the loads before it among their uses.
    if (y + rows_ahead >= problem.y.inputs) return;
#pragma unroll
    for (int row = 0; row < Walker::kWidth; ++row) {
      const T* pixels =
          input + int64_t{min(y + rows_ahead + row, problem.y.inputs - 1)} * problem.input_row();
#pragma unroll
      for (int x = 0; x < Walker::kWidth; ++x) {
        prefetch(pixel(pixels, min(left + problem.x.padding + x, problem.x.inputs - 1), problem));
      }
    }
  }

  __device__ __forceinline__ void store(int y, const Found (&found)[Walker::kWidth]) const {
#pragma unroll
    for (int x = 0; x < Walker::kWidth; ++x) {
      const int64_t index = int64_t{y} * problem.output_row() + x * problem.channels;
      if (x == 0 || x < outputs_left) found[x].write(output + index, positions + index);
    }
  }
};

template <class T, int kSize, int kStride, bool kKeepsPositions>
__global__ void __launch_bounds__(kMostThreads)
    pixel_maxima(const Problem problem, const ForwardData data, const Numbering numbering) {
  using Walker = MaximaWalker<kSize, kStride>;
  constexpr int kChannels = walker_channels(Pass::forward, kStride, sizeof(T));
  const Side& y = problem.y;
  const Share share(numbering, steps_of(Pass::forward, y, kStride));
  if (!share.exists) return;

  const int first = share.walker * Walker::kWidth;
  const int channel = share.packet * kChannels;
  const int64_t input = share.image * y.inputs * problem.input_row() + channel;
  const int64_t output =
      share.image * y.outputs * problem.output_row() + first * problem.channels + channel;
  const MaximaColumns<T, Walker, kChannels, kKeepsPositions> columns{
      .input = static_cast<const T*>(data.input) + input,
      .output = static_cast<T*>(data.output) + output,
      .positions = static_cast<uint8_t*>(data.positions) + output,
      .left = problem.x.start(first),
      .outputs_left = problem.x.outputs - first,
      .rows_ahead = numbering.plan.rows_ahead,
      .problem = problem};
  Walker::walk(columns, share.steps, {0, y.inputs}, y.padding);
}

template <class T, class Walker, int kChannels>
struct GradientColumns {
  const T* grad_output;
  const uint8_t* positions;
  T* grad_input;
  int first_window;
  int left;
  int rows_ahead;
  const Problem& problem;
  Packet<T, kChannels> gradients[Walker::kWindows];
  Packet<uint8_t, kChannels> bytes[Walker::kWindows];

  __device__ __forceinline__ void prepare(int y) {
    const int64_t row = int64_t{y} * problem.output_row();
    const int64_t later_row =
        int64_t{min(y + rows_ahead, problem.y.outputs - 1)} * problem.output_row();
#pragma unroll
    for (int window = 0; window < Walker::kWindows; ++window) {
      const int column = clamped(first_window + window, {0, problem.x.outputs});
      gradients[window] = Packet<T, kChannels>::read(pixel(grad_output + row, column, problem));
      bytes[window] = Packet<uint8_t, kChannels>::read(pixel(positions + row, column, problem));
      const int own = window - Walker::kEarlier / 2;
      if (Walker::kWindows > 2 && own >= 0 && own < Walker::kColumns) {
        prefetch(pixel(grad_output + later_row, column, problem));
        prefetch(pixel(positions + later_row, column, problem));
      }
    }
  }

  __device__ __forceinline__ Sent<kChannels> load(int /*y*/, int window) const {
    uint32_t words[(kChannels + 3) / 4] = {};
    memcpy(words, &bytes[window].words, kChannels);
    const bool is_outside = static_cast<uint32_t>(first_window + window) >= problem.x.outputs;
    Sent<kChannels> sent;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      sent.gradients[i] = gradients[window][i];
      sent.positions[i] = __byte_perm(words[i / 4], is_outside, 0x4040 + i % 4 * 0x0101);
    }
    return sent;
  }

  __device__ __forceinline__ void store(int y,
                                        const float (&sums)[Walker::kColumns][kChannels]) const {
    T* row = grad_input + int64_t{y} * problem.input_row();
#pragma unroll
    for (int column = 0; column < Walker::kColumns; ++column) {
      if (!problem.x.contains(left + column)) continue;
      Packet<T, kChannels>::write(pixel(row, left + column, problem), sums[column]);
    }
  }
};

template <class T, int kSize, int kStride>
__global__ void __launch_bounds__(kStride == 1 ? 384 : kMostThreads)
    pixel_gradients(const Problem problem, const BackwardData data, const Numbering numbering) {
  constexpr int kWidth = walker_width(Pass::backward, kStride, sizeof(T), false);
  constexpr int kChannels = walker_channels(Pass::backward, kStride, sizeof(T));
  using Walker = GradientWalker<kSize, kStride, kWidth, kChannels>;
  const Side& y = problem.y;
  const Share share(numbering, steps_of(Pass::backward, y, kStride));
  if (!share.exists) return;

  const int first = steps_of(Pass::backward, problem.x, kStride).first + share.walker * kWidth;
  const int channel = share.packet * kChannels;
  const int64_t input = share.image * y.inputs * problem.input_row() + channel;
  const int64_t output = share.image * y.outputs * problem.output_row() + channel;
  GradientColumns<T, Walker, kChannels> columns{
      .grad_output = static_cast<const T*>(data.grad_output) + output,
      .positions = static_cast<const uint8_t*>(data.positions) + output,
      .grad_input = static_cast<T*>(data.grad_input) + input,
      .first_window = first - Walker::kEarlier,
      .left = problem.x.start(first),
      .rows_ahead = numbering.plan.rows_ahead,
      .problem = problem};
  Walker::walk(columns, share.steps, y);
}

template <class Data>
void launch(void (*kernel)(Problem, Data, Numbering), const Problem& problem, const Data& data,
            const PixelPlan& plan, cudaStream_t stream) {
  kernel<<<ceil_div(plan.all_threads, plan.threads), plan.threads, 0, stream>>>(problem, data,
                                                                                Numbering(plan));
  check_launch();
}

}  // namespace

void launch_pixels(const Problem& problem, const ForwardData& data, const PixelPlan& plan,
                   cudaStream_t stream) {
  dispatch_walker(problem, [&]<class T, int kSize, int kStride>() {
    launch(data.positions == nullptr ? pixel_maxima<T, kSize, kStride, false>
                                     : pixel_maxima<T, kSize, kStride, true>,
           problem, data, plan, stream);
  });
}

void launch_pixels(const Problem& problem, const BackwardData& data, const PixelPlan& plan,
                   cudaStream_t stream) {
  dispatch_walker(problem, [&]<class T, int kSize, int kStride>() {
    launch(pixel_gradients<T, kSize, kStride>, problem, data, plan, stream);
  });
}

}  // namespace warpgather::max_pool2d
