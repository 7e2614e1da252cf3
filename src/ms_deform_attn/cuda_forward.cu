#include "ms_deform_attn/cuda_gather.cuh"

namespace warpgather::ms_deform_attn {
namespace {

template <class Real, int kTaps>
struct Terms {
  TapRows<kTaps> rows;
  Real factors[kTaps];

  template <bool kGuarded>
  __device__ __forceinline__ static Terms of(const LaneSample<Real>& sample) {
    // Geometry on the device cannot raise an error, but it must not give a plausible number.
    const Real weight = sample.cell.inside != 0 ? sample.weight
                        : is_bad(sample.level)  ? Real{NAN}
                                                : Real{0};
    Terms terms{.rows = TapRows<kTaps>::template of<kGuarded>(sample), .factors = {weight}};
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

// One lane's channels of a slice of the output.
template <class G>
struct Sums {
  typename G::Real at[G::kPackets][G::kWidth];

  __device__ __forceinline__ bool are_finite() const {
    typename G::Real zero = 0;
#pragma unroll
    for (int i = 0; i < G::kPackets * G::kWidth; ++i) zero += 0 * at[i / G::kWidth][i % G::kWidth];
    return zero == 0;
  }
};

// Over the samples of this lane's group.
template <bool kGuarded, class G>
__device__ __forceinline__ Sums<G> sum_samples(const Problem& problem, Team<G>& team,
                                               const TermBoard<G>& board, int slice) {
  const RowReader<G, kGuarded> reader(problem, team.values, slice);
  Sums<G> sums{};
  for (int round = 0; round < problem.samples; round += team.size) {
    const auto sample = kGuarded ? team.sample(round) : team.next_sample(round);
    board.post(Terms<typename G::Real, G::kTaps>::template of<kGuarded>(sample));
    for_each_turn(reader, board, [&](int /*turn*/, const auto& terms, const auto& pieces) {
#pragma unroll
      for (int tap = 0; tap < G::kTaps; ++tap) {
#pragma unroll
        for (int packet = 0; packet < G::kPackets; ++packet) {
#pragma unroll
          for (int i = 0; i < G::kWidth; ++i) {
            sums.at[packet][i] += terms.factors[tap] * pieces.at[tap][packet][i];
          }
        }
      }
    });
  }
  return sums;
}

// Row 0, read in place of a tap off the map, is multiplied by 0. That changes nothing if all is
// finite. If not, it shows in the sums, which are then made again with guards.
template <class G>
__device__ __forceinline__ Sums<G> sum_slice(const Problem& problem, Team<G>& team,
                                             const TermBoard<G>& board, int slice) {
  if constexpr (G::kForm != Form::general) {
    const Sums<G> sums = sum_samples<false>(problem, team, board, slice);
    if (__all_sync(kWholeWarp, sums.are_finite())) return sums;
  }
  return sum_samples<true>(problem, team, board, slice);
}

template <class G>
__global__ __launch_bounds__(G::kMaxThreads, 1) void forward_kernel(
    const __grid_constant__ GatherParams params, typename G::T* output) {
  const Problem problem = G::known(params.problem);
  extern __shared__ uint4 shared[];
  const TermBoard<G> board(shared);
  Team<G> team(params, problem);
  for (int step = 0; team.start(step); ++step) {
    for (int slice = 0; slice < problem.channels; slice += G::kSliceChannels) {
      Sums<G> sums = sum_slice(problem, team, board, slice);
#pragma unroll
      for (int packet = 0; packet < G::kPackets; ++packet) {
#pragma unroll 1
        for (int apart = G::kLanes; apart < team.size; apart *= 2) {
#pragma unroll
          for (auto& sum : sums.at[packet]) sum += __shfl_xor_sync(kWholeWarp, sum, apart);
        }
        const int channel = slice + G::channel(packet);
        if (team.has_row && team.lane < G::kLanes && channel < problem.channels) {
          G::Piece::write(output + team.first().row * problem.channels + channel, sums.at[packet]);
        }
      }
    }
  }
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
