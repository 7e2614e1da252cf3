// The backward pass of large windows at stride 1, on narrow channels-last images. A gather compares
// a position with every tap. Here a thread owns its channels' sums, in shared memory, and adds each
// gradient where the position points: without atomics, and in the order of the windows.
//
// Input and output are as wide, so pixels count straight through the rows. Those that the next
// few windows reach form a ring, and the first of them are complete once these windows are added.
#include "cuda/launch.cuh"
#include "cuda/vec.cuh"
#include "max_pool2d/cuda/kernels.h"

namespace warpgather::max_pool2d {
namespace {

constexpr int kBatch = 16;  // Windows that are read while as many are added.

template <class T>
class RingWorker {
  static constexpr int kChannels = ring_channels(sizeof(T));
  static constexpr uint32_t kSlotBytes = kWarpSize * kChannels * sizeof(float);
  using Positions = std::conditional_t<kChannels == 2, uint16_t, uint8_t>;

  struct Batch {
    Vec<T, kChannels> gradients[kBatch];
    uint32_t positions[kBatch];
  };

 public:
  __device__ __forceinline__ RingWorker(const Problem& problem, const BackwardData& data,
                                        const RingPlan& plan, int64_t image, int channel,
                                        char* ring)
      : problem_(problem),
        windows_(problem.y.outputs * problem.x.outputs),
        grad_output_(static_cast<const T*>(data.grad_output) + image * windows_ * problem.channels +
                     channel),
        positions_(static_cast<const uint8_t*>(data.positions) +
                   image * windows_ * problem.channels + channel),
        grad_input_(static_cast<T*>(data.grad_input) +
                    image * problem.y.inputs * problem.input_row() + channel),
        ring_(ring),
        ring_bytes_(plan.shared_bytes) {}

  __device__ __forceinline__ void run(Range pixels) {
    const int lead = problem_.y.padding * problem_.x.inputs + problem_.x.padding;
    int window = max(pixels.first + lead + 1 - static_cast<int>(ring_bytes_ / kSlotBytes), 0);
    Batch even = read(window);
    for (uint32_t slot = head_; slot < ring_bytes_; slot += kSlotBytes) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sum(slot, c) = 0;
    }
    for (;; window += 2 * kBatch) {
      const Batch odd = read(window + kBatch);
      add(even, window, window - lead, pixels);
      if (window + kBatch >= pixels.last + lead) return;
      even = read(window + 2 * kBatch);
      add(odd, window + kBatch, window + kBatch - lead, pixels);
      if (window + 2 * kBatch >= pixels.last + lead) return;
    }
  }

 private:
  __device__ __forceinline__ static uint32_t own_bytes() { return threadIdx.x * sizeof(float); }

  __device__ __forceinline__ float& sum(uint32_t slot, int channel) const {
    return *reinterpret_cast<float*>(ring_ + slot + channel * kWarpSize * sizeof(float));
  }

  // From a place in its first two laps.
  __device__ __forceinline__ uint32_t wrapped(uint32_t slot) const {
    return min(slot, slot - ring_bytes_);
  }

  template <class Element>
  __device__ __forceinline__ Element* at(Element* first, int pixel) const {
    Element* found = offset_by(first, pixel, problem_.channels * sizeof(Element));
    __builtin_assume(__isGlobal(found));
    return found;
  }

  __device__ __forceinline__ Batch read(int first) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int window = min(first + i, windows_ - 1);
      batch.gradients[i] = Vec<T, kChannels>::read_now(at(grad_output_, window));
      batch.positions[i] = *reinterpret_cast<const Positions*>(at(positions_, window));
    }
    const int later = min(first + kBatch + static_cast<int>(threadIdx.x % kBatch), windows_ - 1);
    prefetch(at(grad_output_, later));
    prefetch(at(positions_, later));
    __syncwarp();
    return batch;
  }

  __device__ __forceinline__ void add(const Batch& batch, int first_window, int first_pixel,
                                      Range pixels) {
    const uint32_t row_gain = problem_.x.inputs - (1 << problem_.column_bits);
#pragma unroll
    for (int first = 0; first < kBatch; first += kRingStep) {
#pragma unroll
      for (int i = first; i < first + kRingStep; ++i) {
        const auto gradients =
            first_window + i < windows_ ? batch.gradients[i] : Vec<T, kChannels>{};
        uint32_t slots[kChannels];
        float sums[kChannels];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          const uint32_t position = __byte_perm(batch.positions[i], 0, 0x4440 + c);
          const uint32_t distance =
              i - first + position + (position >> problem_.column_bits) * row_gain;
          // The bound is for positions that the forward pass did not make.
          slots[c] =
              min(wrapped(head_ + distance * kSlotBytes), ring_bytes_ - kSlotBytes + own_bytes());
          sums[c] = sum(slots[c], c);
        }
#pragma unroll
        for (int c = 0; c < kChannels; ++c) sum(slots[c], c) = sums[c] + gradients[c];
      }
      write_step(first_pixel + first, pixels);
    }
  }

  __device__ __forceinline__ void write_step(int first_pixel, Range pixels) {
    float sums[kRingStep][kChannels];
#pragma unroll
    for (int i = 0; i < kRingStep * kChannels; ++i) {
      float& complete = sum(head_ + i / kChannels * kSlotBytes, i % kChannels);
      sums[i / kChannels][i % kChannels] = complete;
      complete = 0;
    }
    head_ = wrapped(head_ + kRingStep * kSlotBytes);
#pragma unroll
    for (int i = 0; i < kRingStep; ++i) {
      T* target = at(grad_input_, first_pixel + i);
      if (static_cast<uint32_t>(first_pixel + i - pixels.first) < pixels.size())
        Vec<T, kChannels>::write(target, sums[i]);
    }
  }

  const Problem& problem_;
  const int windows_;
  const T* const grad_output_;
  const uint8_t* const positions_;
  T* const grad_input_;
  char* const ring_;
  const uint32_t ring_bytes_;
  uint32_t head_ = own_bytes();
};

// A block is one warp.
template <class T>
__global__ void __launch_bounds__(kWarpSize, 16)
    ring_gradients(const __grid_constant__ Problem problem, const BackwardData data,
                   const RingPlan plan) {
  extern __shared__ __align__(kLineBytes) char rings[];
  constexpr int kChannels = ring_channels(sizeof(T));
  // Spare lanes repeat the last one's work.
  const int channel =
      min(static_cast<int>(blockIdx.x % plan.slices * kWarpSize + threadIdx.x) * kChannels,
          problem.channels - kChannels);
  const int first = blockIdx.x / plan.slices % plan.strips * plan.strip_pixels;
  RingWorker<T>(problem, data, plan, blockIdx.x / plan.slices / plan.strips, channel, rings)
      .run({first, min(first + plan.strip_pixels, problem.y.inputs * problem.x.inputs)});
}

}  // namespace

void launch_rings(const Problem& problem, const BackwardData& data, const RingPlan& plan,
                  cudaStream_t stream) {
  dispatch_computed_in<float>(problem.dtype, [&]<class T>() {
    launch_kernel(ring_gradients<T>,
                  Grid(checked_grid(kBackwardCheck, problem.images * plan.strips * plan.slices),
                       kWarpSize, plan.shared_bytes, stream),
                  problem, data, plan);
  });
}

}  // namespace warpgather::max_pool2d
