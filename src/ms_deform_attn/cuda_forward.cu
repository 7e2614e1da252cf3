#include "ms_deform_attn/cuda_gather.cuh"

namespace warpgather::ms_deform_attn {
namespace {

template <class T, int kWidth, int kLanes>
__global__ __launch_bounds__(kGatherThreads, kGatherBlocksPerSm) void forward_kernel(
    const __grid_constant__ GatherParams params, T* output) {
  using Real = RealFor<T>;
  const Problem& problem = params.problem;
  Team<Real> team(params);
  for (int slice = 0; slice < problem.channels; slice += kLanes * kWidth) {
    const int channel = slice + threadIdx.x % kLanes * kWidth;
    const CornerReader<T, kWidth> reader(problem, team.values, channel);
    Real sums[kWidth] = {};
    for (int first = 0; first < problem.samples; first += team.size) {
      const Sample<Real> sample =
          team.take_sample(first, slice + kLanes * kWidth < problem.channels);
      const Level level = team.level(first);
      const Cell<Real> cell = sample.cell_on(level);
      // Geometry on the device cannot raise an error, but it must not give a plausible number.
      const Real weight = cell.inside != 0 ? sample.weight : is_bad(level) ? Real{NAN} : Real{0};
      const CellAddress own = CellAddress::of(cell, level);
      const LineWeights<Real> own_weights = line_weights(cell.fx, cell.fy, weight);
#pragma unroll
      for (int turn = 0; turn < kLanes; ++turn) {
        const CellAddress address = own.from_lane<kLanes>(turn);
        const CornerValues<Real> factors = corner_coefficients<Real>(
            {.fx = __shfl_sync(kWholeWarp, own_weights.fx, turn, kLanes),
             .top = __shfl_sync(kWholeWarp, own_weights.top, turn, kLanes),
             .bottom = __shfl_sync(kWholeWarp, own_weights.bottom, turn, kLanes)});
#pragma unroll
        for (int corner = 0; corner < kCorners; ++corner) {
          const Packet<T, kWidth> packet = reader.read(address, corner);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) sums[i] += factors.at[corner] * packet[i];
        }
      }
    }
    for (int distance = kLanes; distance < team.size; distance *= 2) {
#pragma unroll
      for (Real& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    if (team.has_row && team.lane < kLanes && channel < problem.channels) {
      Packet<T, kWidth>::write(output + team.row * problem.channels + channel, sums);
    }
  }
}

}  // namespace

void launch_forward(const Launch& launch, const GatherShape& shape, void* output) {
  const GatherParams params(launch, shape);
  dispatch_gather(launch.problem.value_dtype, shape, [&]<class T, int kWidth, int kLanes>() {
    forward_kernel<T, kWidth, kLanes>
        <<<params.blocks(), kGatherThreads, 0, launch.stream>>>(params, static_cast<T*>(output));
  });
  check_launch();
}

}  // namespace warpgather::ms_deform_attn
