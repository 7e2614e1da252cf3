// A block sums a slice of one anchor's channels over the pairs in view, and writes it once.
#include <bit>

#include "deformable_aggregation/cuda_tuning.h"
#include "deformable_aggregation/cuda_walk.cuh"

namespace warpgather::deformable_aggregation {
namespace {

struct ForwardParams {
  WalkParams walk;
  int lanes_log2;
  Divisor slices;
  Divisor group_channels;
};

// A lane reads `kWidth` channels of each row.
template <class T, class W, int kWidth>
__device__ __forceinline__ void sum_samples(const ForwardParams& params,
                                            PairWalk<RealFor<T>, Pass::forward>& walk, int anchor,
                                            int channel, RealFor<T> (&sums)[kWidth]) {
  using Real = RealFor<T>;
  using Piece = Packet<T, kWidth>;
  const Problem& problem = params.walk.problem;
  const int teams = kWarpSize >> params.lanes_log2;
  const int team = threadIdx.x % kWarpSize >> params.lanes_log2;
  const T* features = static_cast<const T*>(problem.features) +
                      params.walk.anchors.quotient(anchor) * problem.image_elements() + channel;
  const W* weights = static_cast<const W*>(problem.weights) +
                     int64_t{anchor} * problem.samples() * problem.groups +
                     params.group_channels.quotient(channel);
  while (walk.advance()) {
    for (int first = 0; first < walk.round_samples; first += kWarpSize) {
      const int count = walk.post(first);
#pragma unroll 1
      for (int place = 0; place < count; place += kForwardTurns * teams) {
        Piece corners[kForwardTurns][kCorners];
        Packet<W, 1> factors[kForwardTurns];
#pragma unroll
        for (int turn = 0; turn < kForwardTurns; ++turn) {
          const PostedSample<Real> sample = walk.posted(place + turn * teams + team);
#pragma unroll
          for (int corner = 0; corner < kCorners; ++corner) {
            corners[turn][corner] =
                read_row<Piece>(features, sample.rows[corner], problem.channels * sizeof(T));
          }
          factors[turn] =
              read_row<Packet<W, 1>>(weights, sample.number, problem.groups * sizeof(W));
        }
        __syncwarp();
#pragma unroll
        for (int turn = 0; turn < kForwardTurns; ++turn) {
          // Read again, or the compiler would start these sums before the last loads.
          const PostedSample<Real> sample = walk.posted(place + turn * teams + team);
          const CornerValues<Real> shares =
              corner_coefficients(line_weights(sample.fx, sample.fy, factors[turn][0]));
#pragma unroll
          for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
            for (int i = 0; i < kWidth; ++i)
              sums[i] += shares.at[corner] * corners[turn][corner][i];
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
  const Problem& problem = params.walk.problem;
  extern __shared__ uint4 shared[];
  const int lanes = 1 << params.lanes_log2;
  const int slice_channels = lanes * kWidth;
  int anchor = blockIdx.x;
  const int first_channel = params.slices.take_remainder(anchor) * slice_channels;
  const int warp = warp_in_block();
  const int lane = threadIdx.x % kWarpSize;

  PairWalk<Real, Pass::forward> walk(params.walk, anchor, warp, shared);
  Real sums[kWidth] = {};
  with_stored_type<Real>(problem.weights_dtype, [&]<class W>() {
    // A lane past the last channel works on that one, in vain.
    const int channel =
        min(first_channel + (lane & (lanes - 1)) * kWidth, problem.channels - kWidth);
    sum_samples<T, W, kWidth>(params, walk, anchor, channel, sums);
  });

  // Geometry on the device cannot raise an error, but it must not give a plausible number.
  bool has_bad_level = false;
#pragma unroll 1
  for (int level = threadIdx.x; level < problem.levels(); level += blockDim.x) {
    has_bad_level |= is_bad(walk.levels[level]);
  }
#pragma unroll 1
  for (int apart = lanes; apart < kWarpSize; apart *= 2) {
#pragma unroll
    for (Real& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, apart);
  }
  has_bad_level = __syncthreads_or(has_bad_level);

  struct alignas(sizeof(sums) < 16 ? sizeof(sums) : 16) LaneSums {
    Real at[kWidth];
  };
  static_assert(sizeof(LaneSums) * kWarpSize <=
                PairWalk<Real, Pass::forward>::shared_bytes(kWarpSize));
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
  print_bad_levels(params.walk.levels, walk.levels);
}

template <class T, int kWidth>
void launch_as(const Launch& launch, void* output) {
  const Problem& problem = launch.problem;
  const int pieces = problem.channels / kWidth;
  const ForwardShape shape = forward_shape(problem, pieces);
  const ForwardParams params{
      .walk = {launch, static_cast<int>(ceil_div(problem.pairs(), shape.warps))},
      .lanes_log2 = std::countr_zero<unsigned>(shape.lanes),
      .slices = Divisor(ceil_div(pieces, shape.lanes)),
      .group_channels = Divisor(problem.group_channels)};
  const unsigned blocks = checked_grid(kCheck, problem.all_anchors() * params.slices.value());
  const int threads = shape.warps * kWarpSize;
  forward_kernel<T, kWidth>
      <<<blocks, threads, PairWalk<RealFor<T>, Pass::forward>::shared_bytes(threads),
         launch.stream>>>(params, static_cast<T*>(output));
  check_launch();
}

}  // namespace

void launch_forward(const Launch& launch, void* output) {
  dispatch_float(launch.problem.features_dtype, [&]<class T>() {
    auto run = launch_as<T, 1>;
    if constexpr (!std::is_same_v<T, double>) {
      if (moves_packets(launch.problem, {launch.problem.features})) {
        run = launch_as<T, kPacketBytes / sizeof(T)>;
      }
    }
    run(launch, output);
  });
}

}  // namespace warpgather::deformable_aggregation
