// The forward pass: a gather of the value's rows, summed in registers.
//
// Work:     a block takes a tile of queries, for one to four adjacent heads. A subwarp owns one
//           query head at a time (see subwarp.cuh), and a lane owns some of its channels.
// Shared:   the levels; for each warp, its lanes' corner rows and coefficients.
// Schedule: in a round, each lane locates one sample and stages it. Each lane group then loads
//           those samples' rows, several in flight, as coalesced vectors. Shuffles add up the
//           groups, and the output is written once.
// Limit:    in an encoder, L1 bandwidth in float32 and instruction issue in 16 bits.
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/gather/rows.cuh"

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
using TermStaging = WarpStaging<Terms<typename G::Real, G::kTaps>, G::kLanes>;

template <class G>
__global__ __launch_bounds__(G::kMaxThreads,
                             1) void forward_kernel(const __grid_constant__ GatherParams params,
                                                    typename G::T* output) {
  using Real = typename G::Real;
  const Problem problem = G::known(params.problem);
  extern __shared__ uint4 shared[];
  const TermStaging<G> staging(shared);
  Subwarp<G, Pass::forward> subwarp(params, problem);
  for (int step = 0; subwarp.start(step); ++step) {
    for (int slice = 0; slice < G::end_of_slices(problem); slice += G::kSliceChannels) {
      const RowReader<G> reader(problem, subwarp.values, slice);
      Real sums[G::kVecs][G::kWidth] = {};
      for (int round = 0; round < problem.samples; round += subwarp.size) {
        staging.stage(Terms<Real, G::kTaps>::of(subwarp.sample(round)));
        for_each_staged<forward_loads_in_flight(G::kTaps)>(
            reader, staging, problem.samples - round,
            [&](int /*source*/, const auto& terms, const auto& vecs) {
#pragma unroll
              for (int tap = 0; tap < G::kTaps; ++tap) {
#pragma unroll
                for (int vec = 0; vec < G::kVecs; ++vec) {
                  const auto row_vec = vecs.at[tap][vec];
#pragma unroll
                  for (int i = 0; i < G::kWidth; ++i)
                    sums[vec][i] += terms.factors[tap] * row_vec[i];
                }
              }
            });
      }
#pragma unroll
      for (int vec = 0; vec < G::kVecs; ++vec) {
        warp_reduce_each(sums[vec], subwarp.size, G::kLanes);
        const int channel = slice + G::channel(vec);
        if (subwarp.has_query && subwarp.lane < G::kLanes && channel < problem.channels) {
          RowReader<G>::RowVec::write(
              output + subwarp.first().query_head * problem.channels + channel, sums[vec]);
        }
      }
    }
  }
  print_if_bad(params.levels, subwarp.levels());
}

}  // namespace

void launch_forward(const Launch& launch, const GatherShape& shape, void* output) {
  const GatherParams params(launch, shape);
  dispatch_gather(launch.problem, shape, [&]<class G>() {
    launch_kernel(
        forward_kernel<G>,
        Grid(params.blocks(), shape.threads, TermStaging<G>::bytes(shape.threads), launch.stream),
        params, static_cast<typename G::T*>(output));
  });
}

}  // namespace warpgather::ms_deform_attn
