// The gradients of locations and weights: the forward pass's loads, with dot products for sums.
#include "ms_deform_attn/cuda_gather.cuh"

namespace warpgather::ms_deform_attn {
namespace {

// The dot products of the corners of `kTurns` samples with the output's gradient, summed over as
// many lanes. At each step of the sum a lane keeps half of the samples and sends the others to its
// partner, so it takes one shuffle per product, and lane i ends up with the sample of lane i.
template <int kTurns, int kLanes, class T, int kWidth, class Real = RealFor<T>>
__device__ __forceinline__ CornerValues<Real> corner_dots(const CornerReader<T, kWidth>& reader,
                                                          const Real (&gradient)[kWidth],
                                                          CellAddress own, int first_turn = 0) {
  CornerValues<Real> dots{};
  if constexpr (kTurns == 1) {
    const CellAddress cell = own.from_lane<kLanes>(first_turn);
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      const Packet<T, kWidth> packet = reader.read(cell, corner);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) dots.at[corner] += gradient[i] * packet[i];
    }
  } else {
    constexpr int kHalf = kTurns / 2;
    const auto lower = corner_dots<kHalf, kLanes>(reader, gradient, own, first_turn);
    const auto upper = corner_dots<kHalf, kLanes>(reader, gradient, own, first_turn + kHalf);
    const bool keeps_upper = (threadIdx.x & kHalf) != 0;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      const Real kept = keeps_upper ? upper.at[corner] : lower.at[corner];
      const Real sent = keeps_upper ? lower.at[corner] : upper.at[corner];
      dots.at[corner] = kept + __shfl_xor_sync(kWholeWarp, sent, kHalf);
    }
  }
  return dots;
}

struct Clearing {
  uint4* data;
  int64_t packets;
  int64_t block_packets;
};

template <class T, int kWidth, int kLanes>
__global__ __launch_bounds__(kGatherThreads, kGatherBlocksPerSm) void sample_gradients_kernel(
    const __grid_constant__ GatherParams params, const T* grad_output, Gradients gradients,
    Clearing clearing) {
  using Real = RealFor<T>;
  const Problem& problem = params.problem;
  Team<Real> team(params);
  for (int first = 0; first < problem.samples; first += team.size) {
    const Sample<Real> sample = team.take_sample(first, false);
    const Level level = team.level(first);
    const Cell<Real> cell = sample.cell_on(level);
    CornerValues<Real> dots{};
    for (int slice = 0; slice < problem.channels; slice += kLanes * kWidth) {
      const int channel = slice + threadIdx.x % kLanes * kWidth;
      Packet<T, kWidth> packet;
      if (team.has_row && channel < problem.channels) {
        packet = Packet<T, kWidth>::read(grad_output + team.row * problem.channels + channel);
      }
      Real gradient[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) gradient[i] = packet[i];
      const CornerValues<Real> more =
          corner_dots<kLanes, kLanes>(CornerReader<T, kWidth>(problem, team.values, channel),
                                      gradient, CellAddress::of(cell, level));
#pragma unroll
      for (int corner = 0; corner < kCorners; ++corner) dots.at[corner] += more.at[corner];
    }
    if (team.has_sample(first + team.lane)) {
      write_sample_gradient(problem, gradients, team.first_sample + (first + team.lane),
                            sample_gradient(dots.at, cell.fx, cell.fy, sample.weight, level.height,
                                            level.width, cell.inside != 0));
    }
  }

  const int64_t begin = blockIdx.x * clearing.block_packets;
  const int64_t end = smaller(begin + clearing.block_packets, clearing.packets);
  for (int64_t i = begin + threadIdx.x; i < end; i += kGatherThreads) clearing.data[i] = uint4{};
}

}  // namespace

void launch_sample_gradients(const Launch& launch, const GatherShape& shape,
                             const void* grad_output, const Gradients& gradients, Result to_clear) {
  const GatherParams params(launch, shape);
  const unsigned blocks = params.blocks();
  Clearing clearing{};
  if (is_aligned(to_clear.data, kPacketBytes) && to_clear.bytes % kPacketBytes == 0 &&
      clears_while_gathering(blocks, to_clear.bytes)) {
    clearing.data = static_cast<uint4*>(to_clear.data);
    clearing.packets = to_clear.bytes / kPacketBytes;
    clearing.block_packets = round_up(ceil_div(clearing.packets, blocks), kWarpSize);
  } else {
    clear_async(to_clear.data, to_clear.bytes, launch.stream);
  }
  dispatch_gather(launch.problem.value_dtype, shape, [&]<class T, int kWidth, int kLanes>() {
    sample_gradients_kernel<T, kWidth, kLanes><<<blocks, kGatherThreads, 0, launch.stream>>>(
        params, static_cast<const T*>(grad_output), gradients, clearing);
  });
  check_launch();
}

}  // namespace warpgather::ms_deform_attn
