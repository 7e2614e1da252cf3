// Sliding windows on channels-last images, in both passes. A thread owns a vector of channels in a
// strip of one or two columns, and loads it straight from global memory. The columns that it shares
// with its neighbours come from the L1 cache, so there is no shared memory.
#include "core/divisor.h"
#include "cuda/launch.cuh"
#include "max_pool2d/cuda/sliding/gradients.cuh"
#include "max_pool2d/cuda/sliding/maxima.cuh"

namespace warpgather::max_pool2d {
namespace {

struct Numbering {
  explicit Numbering(const PixelPlan& plan)
      : plan(plan),
        run_vecs(plan.run_vecs),
        sliding_windows(plan.sliding_windows),
        runs(plan.runs),
        strips(plan.strips) {}

  PixelPlan plan;
  Divisor run_vecs;
  Divisor sliding_windows;
  Divisor runs;
  Divisor strips;
};

struct Share {
  __device__ __forceinline__ Share(const Numbering& numbering, Range all_steps) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    exists = index < numbering.plan.all_threads;
    vec = numbering.run_vecs.take_remainder(index);
    sliding_window = numbering.sliding_windows.take_remainder(index);
    vec += numbering.runs.take_remainder(index) * numbering.plan.run_vecs;
    steps.first =
        all_steps.first + numbering.strips.take_remainder(index) * numbering.plan.strip_steps;
    steps.last = min(steps.first + numbering.plan.strip_steps, all_steps.last);
    image = index;
  }

  bool exists;
  int vec;
  int sliding_window;
  Range steps;
  int64_t image;
};

template <class T>
__device__ __forceinline__ T* pixel(T* row, int column, const Problem& problem) {
  return offset_by(row, column, problem.channels * sizeof(T));
}

template <class T, class Sliding, int kChannels, bool kKeepsPositions>
struct MaximaColumns {
  using Found = ArgmaxVec<T, kChannels * sizeof(T) / 4, kKeepsPositions>;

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
    for (int row = 0; row < Sliding::kWidth; ++row) {
      const T* pixels =
          input + int64_t{min(y + rows_ahead + row, problem.y.inputs - 1)} * problem.input_row();
#pragma unroll
      for (int x = 0; x < Sliding::kWidth; ++x) {
        prefetch(pixel(pixels, min(left + problem.x.padding + x, problem.x.inputs - 1), problem));
      }
    }
  }

  __device__ __forceinline__ void store(int y, const Found (&found)[Sliding::kWidth]) const {
#pragma unroll
    for (int x = 0; x < Sliding::kWidth; ++x) {
      const int64_t index = int64_t{y} * problem.output_row() + x * problem.channels;
      if (x == 0 || x < outputs_left) found[x].write(output + index, positions + index);
    }
  }
};

template <class T, int kSize, int kStride, bool kKeepsPositions>
__global__ void __launch_bounds__(kMostThreads)
    pixel_maxima(const Problem problem, const ForwardData data, const Numbering numbering) {
  using Sliding = SlidingMaxima<kSize, kStride>;
  constexpr int kChannels = sliding_channels(Pass::forward, kStride, sizeof(T));
  const Side& y = problem.y;
  const Share share(numbering, steps_of(Pass::forward, y, kStride));
  if (!share.exists) return;

  const int first = share.sliding_window * Sliding::kWidth;
  const int channel = share.vec * kChannels;
  const int64_t input = share.image * y.inputs * problem.input_row() + channel;
  const int64_t output =
      share.image * y.outputs * problem.output_row() + first * problem.channels + channel;
  const MaximaColumns<T, Sliding, kChannels, kKeepsPositions> columns{
      .input = static_cast<const T*>(data.input) + input,
      .output = static_cast<T*>(data.output) + output,
      .positions = static_cast<uint8_t*>(data.positions) + output,
      .left = problem.x.start(first),
      .outputs_left = problem.x.outputs - first,
      .rows_ahead = numbering.plan.rows_ahead,
      .problem = problem};
  Sliding::slide_down(columns, share.steps, {0, y.inputs}, y.padding);
}

template <class T, class Sliding, int kChannels>
struct GradientColumns {
  const T* grad_output;
  const uint8_t* positions;
  T* grad_input;
  int first_window;
  int left;
  int rows_ahead;
  const Problem& problem;
  Vec<T, kChannels> gradients[Sliding::kWindows];
  Vec<uint8_t, kChannels> bytes[Sliding::kWindows];

  __device__ __forceinline__ void prepare(int y) {
    const int64_t row = int64_t{y} * problem.output_row();
    const int64_t later_row =
        int64_t{min(y + rows_ahead, problem.y.outputs - 1)} * problem.output_row();
#pragma unroll
    for (int window = 0; window < Sliding::kWindows; ++window) {
      const int column = clamped(first_window + window, {0, problem.x.outputs});
      gradients[window] = Vec<T, kChannels>::read(pixel(grad_output + row, column, problem));
      bytes[window] = Vec<uint8_t, kChannels>::read(pixel(positions + row, column, problem));
      const int own = window - Sliding::kEarlier / 2;
      if (Sliding::kWindows > 2 && own >= 0 && own < Sliding::kColumns) {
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
                                        const float (&sums)[Sliding::kColumns][kChannels]) const {
    T* row = grad_input + int64_t{y} * problem.input_row();
#pragma unroll
    for (int column = 0; column < Sliding::kColumns; ++column) {
      if (!problem.x.contains(left + column)) continue;
      Vec<T, kChannels>::write(pixel(row, left + column, problem), sums[column]);
    }
  }
};

template <class T, int kSize, int kStride>
__global__ void __launch_bounds__(kStride == 1 ? 384 : kMostThreads)
    pixel_gradients(const Problem problem, const BackwardData data, const Numbering numbering) {
  constexpr int kWidth = sliding_width(Pass::backward, kStride, sizeof(T), false);
  constexpr int kChannels = sliding_channels(Pass::backward, kStride, sizeof(T));
  using Sliding = SlidingGradients<kSize, kStride, kWidth, kChannels>;
  const Side& y = problem.y;
  const Share share(numbering, steps_of(Pass::backward, y, kStride));
  if (!share.exists) return;

  const int first =
      steps_of(Pass::backward, problem.x, kStride).first + share.sliding_window * kWidth;
  const int channel = share.vec * kChannels;
  const int64_t input = share.image * y.inputs * problem.input_row() + channel;
  const int64_t output = share.image * y.outputs * problem.output_row() + channel;
  GradientColumns<T, Sliding, kChannels> columns{
      .grad_output = static_cast<const T*>(data.grad_output) + output,
      .positions = static_cast<const uint8_t*>(data.positions) + output,
      .grad_input = static_cast<T*>(data.grad_input) + input,
      .first_window = first - Sliding::kEarlier,
      .left = problem.x.start(first),
      .rows_ahead = numbering.plan.rows_ahead,
      .problem = problem};
  Sliding::slide_down(columns, share.steps, y);
}

template <class Data>
void launch(void (*kernel)(Problem, Data, Numbering), const Problem& problem, const Data& data,
            const PixelPlan& plan, cudaStream_t stream) {
  launch_kernel(kernel, Grid(ceil_div(plan.all_threads, plan.threads), plan.threads, 0, stream),
                problem, data, Numbering(plan));
}

}  // namespace

void launch_pixels(const Problem& problem, const ForwardData& data, const PixelPlan& plan,
                   cudaStream_t stream) {
  dispatch_sliding(problem, [&]<class T, int kSize, int kStride>() {
    launch(data.positions == nullptr ? pixel_maxima<T, kSize, kStride, false>
                                     : pixel_maxima<T, kSize, kStride, true>,
           problem, data, plan, stream);
  });
}

void launch_pixels(const Problem& problem, const BackwardData& data, const PixelPlan& plan,
                   cudaStream_t stream) {
  dispatch_sliding(problem, [&]<class T, int kSize, int kStride>() {
    launch(pixel_gradients<T, kSize, kStride>, problem, data, plan, stream);
  });
}

}  // namespace warpgather::max_pool2d
