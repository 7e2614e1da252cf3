// Both passes, which differ in one more sum and in what they write.
//
// Work:     a block takes some groups of one anchor. Adjacent lanes share out the groups, and the
//           rest of the block the samples.
// Shared:   each warp's sums.
// Schedule: go through the samples for their running maximum and sums, and join those. Go through
//           them again, from the cache, and write the results.
// Limit:    memory bandwidth.
#include <algorithm>
#include <bit>
#include <cuda/std/limits>

#include "core/divisor.h"
#include "cuda/launch.cuh"
#include "cuda/vec.cuh"
#include "cuda/warp.cuh"
#include "glue/anchor_softmax.h"

namespace warpgather::glue {
namespace {

constexpr int kMostThreads = 512;
constexpr int kMostLanes = 8;

// Samples of a thread whose loads are in flight: as many as there are registers for.
__host__ __device__ constexpr int samples_at_once(bool is_backward) {
  return is_backward ? 3 : 5;
}

struct SoftmaxParams {
  AnchorSoftmax softmax;
  int lanes_log2;
  Divisor scales;
  Divisor cameras;
  Divisor slices;
  Divisor anchors;
};

__device__ __forceinline__ float exponential(float x) {
  return __expf(x);
}

__device__ __forceinline__ double exponential(double x) {
  return exp(x);
}

// One thread's groups of an anchor.
template <class T, int kWidth, bool kIsBackward>
class Groups {
 public:
  using Real = RealFor<T>;
  static constexpr int kAtOnce = samples_at_once(kIsBackward);

  struct Sample {
    Vec<T, kWidth> logits;
    Vec<Real, kWidth> gradients;
    Real factor;
  };

  __device__ __forceinline__ explicit Groups(const SoftmaxParams& params)
      : params_(params), softmax_(params.softmax) {
    image_ = blockIdx.x;
    const int lane = threadIdx.x & ((1 << params.lanes_log2) - 1);
    group_ = ((params.slices.take_remainder(image_) << params.lanes_log2) + lane) * kWidth;
    weights_ = static_cast<Real*>(softmax_.weights) + group_ +
               image_ * softmax_.samples() * softmax_.groups;
    anchor_ = params.anchors.take_remainder(image_);
    count_ = group_ < softmax_.groups ? softmax_.samples() : 0;
  }

  // Calls `body(samples, first)` for some at a time.
  template <class Body>
  __device__ __forceinline__ void for_each_batch(const Body& body) const {
#pragma unroll 1
    for (int first = threadIdx.x >> params_.lanes_log2; first < count_; first += kAtOnce * step()) {
      Sample samples[kAtOnce];
#pragma unroll
      for (int nth = 0; nth < kAtOnce; ++nth) {
        samples[nth] = read(has(first, nth) ? first + nth * step() : first);
      }
      body(samples, first);
    }
  }

  __device__ __forceinline__ bool has(int first, int nth) const {
    return first + nth * step() < count_;
  }

  __device__ __forceinline__ void write(int first, int nth, const Real (&results)[kWidth]) const {
    const int sample = first + nth * step();
    if constexpr (kIsBackward) {
      Vec<T, kWidth>::write(at<T>(softmax_.grad_logits, sample), results);
    } else {
      Vec<Real, kWidth>::write(weights_ + sample * softmax_.groups, results);
    }
  }

 private:
  __device__ __forceinline__ int step() const { return blockDim.x >> params_.lanes_log2; }

  template <class Element>
  __device__ __forceinline__ Element* at(const SampleView& view, int sample) const {
    const int scale = params_.scales.take_remainder(sample);
    const int camera = params_.cameras.take_remainder(sample);
    return view.of_anchor<Element>(image_, anchor_) + group_ * view.group + sample * view.point +
           camera * view.camera + scale * view.scale;
  }

  __device__ __forceinline__ Sample read(int sample) const {
    Sample found{.logits = Vec<T, kWidth>::read(at<T>(softmax_.logits, sample)), .factor = 1};
    if constexpr (kIsBackward) {
      found.gradients = Vec<Real, kWidth>::read(weights_ + sample * softmax_.groups);
    }
    if (softmax_.factors.data != nullptr) found.factor = __ldg(at<Real>(softmax_.factors, sample));
    return found;
  }

  const SoftmaxParams& params_;
  const AnchorSoftmax& softmax_;
  int image_;
  int anchor_;
  int group_;
  int count_;
  Real* weights_;
};

// Over all threads that have the same groups, in a fixed order.
template <class Real, int kWidth, class Combine = Plus>
__device__ __forceinline__ void block_reduce(Real (&values)[kWidth], int lanes, Real* shared,
                                             const Combine& combine = {}) {
  const int lane = threadIdx.x & (lanes - 1);
  const auto of_warp = [&](int warp) { return shared + (warp * kMostLanes + lane) * kWidth; };
  warp_reduce_each(values, kWarpSize, lanes, combine);
  if (threadIdx.x % kWarpSize < lanes) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) of_warp(threadIdx.x / kWarpSize)[i] = values[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = warp == 0 ? of_warp(warp)[i] : combine(values[i], of_warp(warp)[i]);
    }
  }
}

template <class T, int kWidth, bool kIsBackward>
__global__ __launch_bounds__(
    kMostThreads,
    sizeof(T) < 8 && !kIsBackward
        ? 2
        : 1) void anchor_softmax_kernel(const __grid_constant__ SoftmaxParams params) {
  using Real = RealFor<T>;
  constexpr int kAtOnce = samples_at_once(kIsBackward);
  alignas(16) __shared__ Real shared[3][kMostThreads / kWarpSize * kMostLanes * kWidth];
  const Groups<T, kWidth, kIsBackward> groups(params);
  Real largest[kWidth];
  Real sums[kWidth] = {};      // Of exp(logit - largest).
  Real products[kWidth] = {};  // Of that times the weight's gradient.
#pragma unroll
  for (Real& logit : largest) logit = cuda::std::numeric_limits<Real>::lowest();  // -inf adds 0.
  const auto raise = [&](int i, Real logit) {
    const Real factor = exponential(largest[i] - logit);
    sums[i] *= factor;
    products[i] *= factor;
    largest[i] = logit;
  };

  groups.for_each_batch([&](const auto& samples, int first) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Real logit = largest[i];
#pragma unroll
      for (const auto& sample : samples) logit = fmax(logit, sample.logits[i]);
      raise(i, logit);
#pragma unroll
      for (int nth = 0; nth < kAtOnce; ++nth) {
        if (!groups.has(first, nth)) break;
        const Real term = exponential(samples[nth].logits[i] - logit);
        sums[i] += term;
        if (kIsBackward) products[i] += term * samples[nth].gradients[i] * samples[nth].factor;
      }
    }
  });
  const int lanes = 1 << params.lanes_log2;
  Real of_all[kWidth];
  memcpy(of_all, largest, sizeof(largest));
  block_reduce(of_all, lanes, shared[0], [](Real a, Real b) { return fmax(a, b); });
#pragma unroll
  for (int i = 0; i < kWidth; ++i) raise(i, of_all[i]);
  block_reduce(sums, lanes, shared[1]);
  if (kIsBackward) block_reduce(products, lanes, shared[2]);

  groups.for_each_batch([&](const auto& samples, int first) {
#pragma unroll
    for (int nth = 0; nth < kAtOnce; ++nth) {
      const auto& [logits, gradients, factor] = samples[nth];
      Real results[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const Real scale = reciprocal(sums[i]);
        results[i] = exponential(logits[i] - largest[i]) * scale *
                     (kIsBackward ? gradients[i] * factor - products[i] * scale : factor);
      }
      if (groups.has(first, nth)) groups.write(first, nth, results);
    }
  });
}

bool has_vecs(const SampleView& view, DType dtype) {
  const int64_t strides = view.image | view.anchor | view.point | view.camera | view.scale;
  return view.group == 1 && strides % kVec4Size == 0 &&
         is_aligned(view.data, kVec4Size * size_of(dtype));
}

template <class T, int kWidth>
void launch_as(const AnchorSoftmax& softmax, cudaStream_t stream) {
  const int64_t vecs = softmax.groups / kWidth;
  const auto lanes = std::bit_ceil<uint64_t>(std::min<int64_t>(vecs, kMostLanes));
  const SoftmaxParams params{.softmax = softmax,
                             .lanes_log2 = std::countr_zero(lanes),
                             .scales = Divisor(softmax.scales),
                             .cameras = Divisor(softmax.cameras),
                             .slices = Divisor(ceil_div(vecs, lanes)),
                             .anchors = Divisor(softmax.anchors)};
  const int64_t threads = std::min<int64_t>(
      round_up(ceil_div(softmax.samples(), samples_at_once(softmax.is_backward())) * lanes,
               kWarpSize),
      kMostThreads);
  const unsigned blocks = checked_grid(Checker("deformable_aggregation"),
                                       softmax.images * softmax.anchors * params.slices.value());
  launch_kernel(softmax.is_backward() ? anchor_softmax_kernel<T, kWidth, true>
                                      : anchor_softmax_kernel<T, kWidth, false>,
                Grid(blocks, threads, 0, stream), params);
}

}  // namespace

void run(const AnchorSoftmax& softmax, const CudaContext& context) {
  dispatch_float(softmax.dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      if (softmax.groups % kVec4Size == 0 && is_aligned(softmax.weights, kVecBytes) &&
          has_vecs(softmax.logits, softmax.dtype) &&
          (!softmax.is_backward() || has_vecs(softmax.grad_logits, softmax.dtype))) {
        return launch_as<T, kVec4Size>(softmax, context.stream);
      }
    }
    launch_as<T, 1>(softmax, context.stream);
  });
}

}  // namespace warpgather::glue
