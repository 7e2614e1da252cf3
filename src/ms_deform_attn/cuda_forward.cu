#include "ms_deform_attn/cuda_gather.cuh"

namespace warpgather::ms_deform_attn {
namespace {

// Lanes leave their samples in shared memory for their group. A spare slot after each group puts
// the groups of a warp in different banks.
__host__ __device__ constexpr int slot_of(int thread, int lanes) {
  return thread + thread / lanes;
}

template <class T, int kWidth, int kLanes>
__global__ GATHER_BOUNDS void forward_kernel(const __grid_constant__ GatherParams params,
                                             T* output) {
  using Real = RealFor<T>;
  const Problem& problem = params.problem;
#ifndef X_SHUFFLE
  extern __shared__ uint4 shared[];
  auto* coefficients = reinterpret_cast<CornerValues<Real>*>(shared);
  auto* cells = reinterpret_cast<CellAddress*>(coefficients + slot_of(blockDim.x, kLanes));
  const int own_slot = slot_of(threadIdx.x, kLanes);
  const int group_slot = own_slot - threadIdx.x % kLanes;
#endif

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
#ifndef X_SHUFFLE
      __syncwarp();
      coefficients[own_slot] = corner_coefficients(cell.fx, cell.fy, weight);
      cells[own_slot] = CellAddress::of(cell, level);
      __syncwarp();
#else
      const CellAddress own = CellAddress::of(cell, level);
      const Real own_top = weight * (1 - cell.fy), own_bottom = weight * cell.fy;
#endif
#pragma unroll
      for (int turn = 0; turn < kLanes; ++turn) {
#ifndef X_SHUFFLE
        const CellAddress address = cells[group_slot + turn];
        const CornerValues<Real> factors = coefficients[group_slot + turn];
#else
        const CellAddress address{__shfl_sync(kWholeWarp, own.row, turn, kLanes), __shfl_sync(kWholeWarp, own.width_and_inside, turn, kLanes)};
        const Real fx = __shfl_sync(kWholeWarp, cell.fx, turn, kLanes), top = __shfl_sync(kWholeWarp, own_top, turn, kLanes), bottom = __shfl_sync(kWholeWarp, own_bottom, turn, kLanes);
        const CornerValues<Real> factors{{top * (1 - fx), top * fx, bottom * (1 - fx), bottom * fx}};
#endif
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
#ifdef X_SHUFFLE
    const size_t shared_bytes = 0;
#else
    const size_t shared_bytes = slot_of(shape.threads, kLanes) *
                                (sizeof(CornerValues<RealFor<T>>) + sizeof(CellAddress));
#endif
    forward_kernel<T, kWidth, kLanes><<<params.blocks(), shape.threads, shared_bytes, launch.stream>>>(
        params, static_cast<T*>(output));
  });
  check_launch();
}

}  // namespace warpgather::ms_deform_attn
