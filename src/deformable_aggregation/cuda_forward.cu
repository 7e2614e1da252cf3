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
  int prefetch_from;
  int prefetch_mode;
};

// A lane reads `kPieces` pieces of `kWidth` channels from each row, for `kTurns` samples at once.
template <class T, class W, int kWidth, int kPieces, int kTurns>
__device__ __forceinline__ void sum_samples(const ForwardParams& params, PairWalk<RealFor<T>>& walk,
                                            int anchor, int first_channel,
                                            RealFor<T> (&sums)[kPieces][kWidth]) {
  using Real = RealFor<T>;
  using Piece = Packet<T, kWidth>;
  const Problem& problem = params.walk.problem;
  const int lanes = 1 << params.lanes_log2;
  const int teams = kWarpSize >> params.lanes_log2;
  const int team = threadIdx.x % kWarpSize >> params.lanes_log2;
  const T* features[kPieces];
  const W* weights[kPieces];
  const T* image = static_cast<const T*>(problem.features) +
                   params.walk.anchors.quotient(anchor) * problem.image_elements();
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    // A lane past the last channel works on that one, in vain.
    const int channel = min(first_channel + (piece * lanes + (threadIdx.x & (lanes - 1))) * kWidth,
                            problem.channels - kWidth);
    features[piece] = image + channel;
    weights[piece] = static_cast<const W*>(problem.weights) +
                     int64_t{anchor} * problem.samples() * problem.groups +
                     params.group_channels.quotient(channel);
  }

  while (walk.advance()) {
    for (int first = 0; first < walk.round_samples; first += kWarpSize) {
      const int count = walk.post(first, [&](const auto& sample, const Level& level) {
        if (level.height * level.width >= params.prefetch_from)
          prefetch_corners(sample, image + first_channel, problem.channels * sizeof(T),
                           lanes * kPieces * 16, params.prefetch_mode);
      });
#pragma unroll 1
      for (int place = 0; place < count; place += kTurns * teams) {
        Piece corners[kTurns][kPieces][kCorners];
        Packet<W, 1> factors[kTurns][kPieces];
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          const PostedSample<Real> sample = walk.posted(place + turn * teams + team);
#pragma unroll
          for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
            for (int corner = 0; corner < kCorners; ++corner) {
              corners[turn][piece][corner] = read_row<Piece>(
                  features[piece], sample.rows[corner], problem.channels * sizeof(T));
            }
            factors[turn][piece] = read_row<Packet<W, 1>>(weights[piece], sample.number,
                                                          problem.groups * sizeof(W));
          }
        }
        __syncwarp();
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          // Read again, or the compiler would start these sums before the last loads.
          const PostedSample<Real> sample = walk.posted(place + turn * teams + team);
#pragma unroll
          for (int piece = 0; piece < kPieces; ++piece) {
            const CornerValues<Real> shares = corner_coefficients(
                line_weights(sample.fx, sample.fy, factors[turn][piece][0]));
#pragma unroll
            for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
              for (int i = 0; i < kWidth; ++i) {
                sums[piece][i] += shares.at[corner] * corners[turn][piece][corner][i];
              }
            }
          }
        }
      }
    }
  }
}

template <class T, int kWidth, int kPieces, int kTurns, int kBlocks>
__global__ __launch_bounds__(kMaxForwardThreads, kBlocks) void forward_kernel(
    const __grid_constant__ ForwardParams params, T* output) {
  using Real = RealFor<T>;
  const Problem& problem = params.walk.problem;
  extern __shared__ uint4 shared[];
  const int lanes = 1 << params.lanes_log2;
  const int slice_channels = lanes * kPieces * kWidth;
  int anchor = blockIdx.x;
  const int first_channel = params.slices.take_remainder(anchor) * slice_channels;
  const int warp = warp_in_block();
  const int lane = threadIdx.x % kWarpSize;

  PairWalk<Real> walk(params.walk, anchor, warp, shared);
  Real sums[kPieces][kWidth] = {};
  with_stored_type<Real>(problem.weights_dtype, [&]<class W>() {
    sum_samples<T, W, kWidth, kPieces, kTurns>(params, walk, anchor, first_channel, sums);
  });

  // Geometry on the device cannot raise an error, but it must not give a plausible number.
  bool has_bad_level = false;
#pragma unroll 1
  for (int level = threadIdx.x; level < problem.levels(); level += blockDim.x) {
    has_bad_level |= is_bad(walk.levels[level]);
  }
  has_bad_level = __syncthreads_or(has_bad_level);

  Real* warp_sums = reinterpret_cast<Real*>(shared);
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll 1
    for (int apart = lanes; apart < kWarpSize; apart *= 2) {
#pragma unroll
      for (Real& sum : sums[piece]) sum += __shfl_xor_sync(kWholeWarp, sum, apart);
    }
    if (lane >= lanes) continue;
    constexpr int kAtOnce = smaller<int>(kWidth, kPacketBytes / sizeof(Real));
#pragma unroll
    for (int first = 0; first < kWidth; first += kAtOnce) {
      Packet<Real, kAtOnce>::write(
          warp_sums + warp * slice_channels + (piece * lanes + lane) * kWidth + first,
          reinterpret_cast<const Real(&)[kAtOnce]>(sums[piece][first]));
    }
  }
  __syncthreads();
  const int channels = min(slice_channels, problem.channels - first_channel);
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    Real sum = has_bad_level ? Real{NAN} : Real{0};
    for (int other = 0; other < blockDim.x / kWarpSize; ++other) {
      sum += warp_sums[other * slice_channels + channel];
    }
    output[int64_t{anchor} * problem.channels + first_channel + channel] = narrow<T>(sum);
  }
}

template <class T, int kWidth, int kPieces, int kTurns, int kBlocks>
void launch_as(const Launch& launch, void* output) {
  const Problem& problem = launch.problem;
  const auto pieces = static_cast<int>(ceil_div(problem.channels, kWidth * kPieces));
  const ForwardShape shape = forward_shape(problem, pieces);
  const ForwardParams params{
      .walk = {launch, static_cast<int>(ceil_div(problem.pairs(), shape.warps))},
      .lanes_log2 = std::countr_zero<unsigned>(shape.lanes),
      .slices = Divisor(ceil_div(pieces, shape.lanes)),
      .group_channels = Divisor(problem.group_channels),
      .prefetch_from = knob("PF", 1 << 30),
      .prefetch_mode = knob("PM", 0)};
  const unsigned blocks = checked_grid(kCheck, problem.all_anchors() * params.slices.value());
  const int threads = shape.warps * kWarpSize;
  forward_kernel<T, kWidth, kPieces, kTurns, kBlocks>
      <<<blocks, threads, PairWalk<RealFor<T>>::shared_bytes(threads), launch.stream>>>(
          params, static_cast<T*>(output));
  check_launch();
}

}  // namespace

void launch_forward(const Launch& launch, void* output) {
  dispatch_float(launch.problem.features_dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      if (moves_packets(launch.problem, {launch.problem.features})) {
        constexpr int kWidth = kPacketBytes / sizeof(T);
        if constexpr (!std::is_same_v<T, Float16>) {
          const int v = knob("FV", 0);
          if (v == 1) return launch_as<T, kWidth, 1, 1, 2>(launch, output);
          if (v == 2) return launch_as<T, kWidth, 1, 4, 1>(launch, output);
          if (v == 3) return launch_as<T, kWidth, 1, 1, 3>(launch, output);
          if constexpr (sizeof(T) == 4)
            if (v == 4) return launch_as<T, kWidth, 2, 1, 2>(launch, output);
        }
        return launch_as<T, kWidth, 1, 2, 2>(launch, output);
      }
    }
    launch_as<T, 1, 1, 2, 1>(launch, output);
  });
}

}  // namespace warpgather::deformable_aggregation
