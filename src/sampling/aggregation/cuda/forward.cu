// The forward pass: a gather of the features, over the pairs that are in view.
//
// Work:     a block owns a slice of one anchor's channels. Its warps share out the pairs, and a
//           warp's subwarps the samples. A lane owns one vector of channels.
// Shared:   the levels; each warp's staged samples; at the end, the warps' sums.
// Schedule: a warp stages up to 32 samples (see pair_iterator.cuh), and each subwarp loads the
//           corners of two at a time. Shuffles add up the subwarps, and shared memory the warps.
// Limit:    L2 bandwidth, since anchors share few rows.
#include <bit>

#include "cuda/launch.cuh"
#include "sampling/aggregation/cuda/pair_iterator.cuh"
#include "sampling/aggregation/cuda/tuning.h"

namespace warpgather::deformable_aggregation {
namespace {

struct ForwardParams {
  IteratorParams iterator;
  int lanes_log2;
  Divisor slices;
  Divisor group_channels;
};

// A lane reads `kWidth` channels of each row.
template <class T, class W, int kWidth>
__device__ __forceinline__ void sum_samples(const ForwardParams& params,
                                            PairIterator<RealFor<T>, Pass::forward>& iterator,
                                            int anchor, int channel, RealFor<T> (&sums)[kWidth]) {
  using Real = RealFor<T>;
  using RowVec = Vec<T, kWidth>;
  const Problem& problem = params.iterator.problem;
  const int subwarps = kWarpSize >> params.lanes_log2;
  const int subwarp = threadIdx.x % kWarpSize >> params.lanes_log2;
  const T* features = static_cast<const T*>(problem.features) +
                      params.iterator.anchors.quotient(anchor) * problem.image_elements() + channel;
  const W* weights = static_cast<const W*>(problem.weights) +
                     int64_t{anchor} * problem.samples() * problem.groups +
                     params.group_channels.quotient(channel);
  while (iterator.advance()) {
    for (int first = 0; first < iterator.round_samples; first += kWarpSize) {
      const int count = iterator.stage(first);
#pragma unroll 1
      for (int place = 0; place < count; place += kForwardUnroll * subwarps) {
        RowVec corners[kForwardUnroll][kCorners];
        Vec<W, 1> factors[kForwardUnroll];
#pragma unroll
        for (int nth = 0; nth < kForwardUnroll; ++nth) {
          const StagedSample<Real> sample = iterator.staged(place + nth * subwarps + subwarp);
#pragma unroll
          for (int corner = 0; corner < kCorners; ++corner) {
            corners[nth][corner] =
                load_row<RowVec>(features, sample.rows[corner], problem.channels * sizeof(T));
          }
          factors[nth] =
              load_row<Vec<W, 1>>(weights, sample.weight_row, problem.groups * sizeof(W));
        }
        __syncwarp();
#pragma unroll
        for (int nth = 0; nth < kForwardUnroll; ++nth) {
          // Read again, or the compiler would start these sums before the last loads.
          const StagedSample<Real> sample = iterator.staged(place + nth * subwarps + subwarp);
          const CornerValues<Real> shares =
              corner_coefficients(line_weights(sample.fx, sample.fy, factors[nth][0]));
#pragma unroll
          for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
            for (int i = 0; i < kWidth; ++i) sums[i] += shares.at[corner] * corners[nth][corner][i];
          }
        }
      }
    }
  }
}

template <class T, int kWidth>
__global__ __launch_bounds__(kMaxForwardThreads, kWidth == 1 ? 1 : 2) void forward_kernel(
    const __grid_constant__ ForwardParams params, T* output) {
  using Real = RealFor<T>;
  const Problem& problem = params.iterator.problem;
  extern __shared__ uint4 shared[];
  const int lanes = 1 << params.lanes_log2;
  const int slice_channels = lanes * kWidth;
  int anchor = blockIdx.x;
  const int first_channel = params.slices.take_remainder(anchor) * slice_channels;
  const int warp = warp_in_block();
  const int lane = threadIdx.x % kWarpSize;

  PairIterator<Real, Pass::forward> iterator(params.iterator, anchor, warp, shared);
  Real sums[kWidth] = {};
  with_stored_type<Real>(problem.weights_dtype, [&]<class W>() {
    // A lane past the last channel works on that one, in vain.
    const int channel =
        min(first_channel + (lane & (lanes - 1)) * kWidth, problem.channels - kWidth);
    sum_samples<T, W, kWidth>(params, iterator, anchor, channel, sums);
  });

  // Geometry on the device cannot raise an error, but it must not give a plausible number.
  bool has_bad_level = false;
#pragma unroll 1
  for (int level = threadIdx.x; level < problem.levels(); level += blockDim.x) {
    has_bad_level |= is_bad(iterator.levels[level]);
  }
  warp_reduce_each(sums, kWarpSize, lanes);
  has_bad_level = __syncthreads_or(has_bad_level);

  struct alignas(sizeof(sums) < 16 ? sizeof(sums) : 16) LaneSums {
    Real at[kWidth];
  };
  static_assert(sizeof(LaneSums) * kWarpSize <=
                PairIterator<Real, Pass::forward>::shared_bytes(kWarpSize));
  if (lane < lanes) {
    LaneSums own;
    memcpy(own.at, sums, sizeof(sums));
    reinterpret_cast<LaneSums*>(shared)[warp * lanes + lane] = own;
  }
  __syncthreads();
  const int channels = min(slice_channels, problem.channels - first_channel);
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    Real sum = has_bad_level ? Real{NAN} : Real{0};
    for (int other = 0; other < blockDim.x / kWarpSize; ++other) {
      sum += reinterpret_cast<const Real*>(shared)[other * slice_channels + channel];
    }
    output[int64_t{anchor} * problem.channels + first_channel + channel] = narrow<T>(sum);
  }
  print_if_bad(params.iterator.levels, iterator.levels, params.iterator.levels.scales);
}

template <class T, int kWidth>
void launch_as(const Launch& launch, void* output) {
  const Problem& problem = launch.problem;
  const int vecs = problem.channels / kWidth;
  const ForwardShape shape = forward_shape(problem, vecs);
  const ForwardParams params{
      .iterator = {launch, static_cast<int>(ceil_div(problem.pairs(), shape.warps))},
      .lanes_log2 = std::countr_zero<unsigned>(shape.lanes),
      .slices = Divisor(ceil_div(vecs, shape.lanes)),
      .group_channels = Divisor(problem.group_channels)};
  const unsigned blocks = checked_grid(kCheck, problem.all_anchors() * params.slices.value());
  const int threads = shape.warps * kWarpSize;
  launch_kernel(forward_kernel<T, kWidth>,
                Grid(blocks, threads,
                     PairIterator<RealFor<T>, Pass::forward>::shared_bytes(threads), launch.stream),
                params, static_cast<T*>(output));
}

}  // namespace

void launch_forward(const Launch& launch, void* output) {
  dispatch_float(launch.problem.features_dtype, [&]<class T>() {
    auto run = launch_as<T, 1>;
    if constexpr (!std::is_same_v<T, double>) {
      if (moves_vecs(launch.problem, {launch.problem.features})) {
        run = launch_as<T, kVecBytes / sizeof(T)>;
      }
    }
    run(launch, output);
  });
}

}  // namespace warpgather::deformable_aggregation
