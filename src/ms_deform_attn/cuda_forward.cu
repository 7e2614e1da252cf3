#include "ms_deform_attn/cuda_gather.cuh"

namespace warpgather::ms_deform_attn {
namespace {

template <class Real, int kTaps>
struct Terms {
  TapRows<kTaps> rows;
  Real factors[kTaps];

  __device__ __forceinline__ static Terms of(const LaneSample<Real>& sample) {
    // Geometry on the device cannot raise an error, but it must not give a plausible number.
    const Real weight = sample.cell.inside != 0 ? sample.weight
                        : is_bad(sample.level)  ? Real{NAN}
                                                : Real{0};
    Terms terms{.rows = TapRows<kTaps>::of(sample), .factors = {weight}};
    if constexpr (kTaps == kCorners) {
      const auto factors =
          corner_coefficients(line_weights(sample.cell.fx, sample.cell.fy, weight));
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) terms.factors[tap] = factors.at[tap];
    }
    return terms;
  }
};

template <class G>
using TermBoard = Board<Terms<typename G::Real, G::kTaps>, G::kLanes>;

template <class G>
__global__ __launch_bounds__(G::kMaxThreads,
                             1) void forward_kernel(const __grid_constant__ GatherParams params,
                                                    typename G::T* output) {
  using Real = typename G::Real;
  const Problem problem = G::known(params.problem);
  extern __shared__ uint4 shared[];
  const TermBoard<G> board(shared);
  Team<G, Pass::forward> team(params, problem);
  for (int step = 0; team.start(step); ++step) {
    for (int slice = 0; slice < problem.channels; slice += G::kSliceChannels) {
      const RowReader<G> reader(problem, team.values, slice);
      Real sums[G::kPackets][G::kWidth] = {};
      for (int round = 0; round < problem.samples; round += team.size) {
        board.post(Terms<Real, G::kTaps>::of(team.sample(round)));
        for_each_turn<forward_loads_in_flight(G::kTaps)>(
            reader, board, [&](int /*turn*/, const auto& terms, const auto& pieces) {
#pragma unroll
              for (int tap = 0; tap < G::kTaps; ++tap) {
#pragma unroll
                for (int packet = 0; packet < G::kPackets; ++packet) {
                  const auto piece = pieces.at[tap][packet];
#pragma unroll
                  for (int i = 0; i < G::kWidth; ++i)
                    sums[packet][i] += terms.factors[tap] * piece[i];
                }
              }
            });
      }
#pragma unroll
      for (int packet = 0; packet < G::kPackets; ++packet) {
#pragma unroll 1
        for (int apart = G::kLanes; apart < team.size; apart *= 2) {
#pragma unroll
          for (Real& sum : sums[packet]) sum += __shfl_xor_sync(kWholeWarp, sum, apart);
        }
        const int channel = slice + G::channel(packet);
        if (team.has_row && team.lane < G::kLanes && channel < problem.channels) {
          RowReader<G>::Piece::write(output + team.first().row * problem.channels + channel,
                                     sums[packet]);
        }
      }
    }
  }
  print_bad_levels(params.levels, team.levels());
}

}  // namespace

void launch_forward(const Launch& launch, const GatherShape& shape, void* output) {
  const GatherParams params(launch, shape);
  dispatch_gather(launch.problem, shape, [&]<class G>() {
    forward_kernel<G>
        <<<params.blocks(), shape.threads, TermBoard<G>::bytes(shape.threads), launch.stream>>>(
            params, static_cast<typename G::T*>(output));
  });
  check_launch();
}

}  // namespace warpgather::ms_deform_attn
