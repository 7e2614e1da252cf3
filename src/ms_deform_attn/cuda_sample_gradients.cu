// The gradients of locations and weights: the forward pass's loads, with dot products for sums.
#include "common/cuda/overlap.cuh"
#include "ms_deform_attn/cuda_dots.cuh"

namespace warpgather::ms_deform_attn {
namespace {

// A logit's gradient needs those of all the row's weights, which wait here meanwhile.
template <class G>
class LogitGradients {
  using Real = typename G::Real;

 public:
  __device__ __forceinline__ LogitGradients(const Team<G, Pass::backward>& team, Real* shared,
                                            void* spilled)
      : team_(team),
        waiting_(spilled == nullptr ? shared + threadIdx.x
                                    : static_cast<Real*>(spilled) + team.first().index + team.lane),
        step_(spilled == nullptr ? blockDim.x : team.size) {}

  // For this lane's samples, in order.
  __device__ __forceinline__ void add(Real weight, Real weight_gradient) {
    waiting_[count_++ * step_] = weight_gradient;
    mean_ += weight * weight_gradient;
  }

  // Called by the whole warp.
  __device__ __forceinline__ void write(const Problem& problem, void* gradients) const {
    const Real mean = team_.sum(mean_);
    with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
#pragma unroll 1
      for (int i = 0; i < count_; ++i) {
        const int64_t index = team_.first().index + (i * team_.size + team_.lane);
        const Real weight = team_.softmax.weight(read_element<T>(problem.weights, index));
        static_cast<T*>(gradients)[index] = narrow<T>(weight * (waiting_[i * step_] - mean));
      }
    });
  }

 private:
  const Team<G, Pass::backward>& team_;
  Real* waiting_;
  int step_;
  int count_ = 0;
  Real mean_ = 0;
};

struct Clearing {
  uint4* data;
  int64_t packets;
  int64_t block_packets;
};

template <class G>
__global__ __launch_bounds__(G::kMaxThreads, 1) void sample_gradients_kernel(
    const __grid_constant__ GatherParams params, const typename G::T* grad_output,
    const __grid_constant__ SampleResults results, int board_bytes, Clearing clearing) {
  using Real = typename G::Real;
  const Problem problem = G::known(params.problem);
  const Gradients& gradients = results.gradients;
  extern __shared__ uint4 shared[];
  const RowBoard<G> board(shared);
  allow_next_kernel();
  Team<G, Pass::backward> team(params, problem);
  for (int step = 0; team.start(step); ++step) {
    if (problem.softmax && results.softmax_rows != nullptr && team.has_row && team.lane == 0) {
      static_cast<Softmax<Real>*>(results.softmax_rows)[team.first().row] = team.softmax;
    }
    if (problem.softmax && !wants_sample_gradients(gradients)) continue;

    const auto* gradient_row = grad_output + team.first().row * problem.channels;
    GradientSlice<G> gradient;
    const bool has_one_slice = problem.channels <= G::kSliceChannels;
    if (has_one_slice) gradient.read(gradient_row, 0, problem.channels);
    if (G::kForm != Form::general)
      prefetch(grad_output + team.next_row() * problem.channels +
               threadIdx.x % G::kLanes * G::kPackets * G::kWidth);
    LogitGradients<G> logits(
        team, reinterpret_cast<Real*>(shared) + board_bytes / sizeof(Real),
        G::kForm == Form::general ? results.spilled_weight_gradients : nullptr);
    for (int round = 0; round < problem.samples; round += team.size) {
      const LaneSample<Real> sample = team.sample(round);
      board.post({TapRows<G::kTaps>::of(sample)});
      Dots<G> dots;
      for (int slice = 0; slice < problem.channels; slice += G::kSliceChannels) {
        if (!has_one_slice) gradient.read(gradient_row, slice, problem.channels);
        const Dots<G> more = tap_dots(RowReader<G>(problem, team.values, slice), gradient, board);
#pragma unroll
        for (int tap = 0; tap < G::kTaps; ++tap) {
          dots.at[tap] = slice == 0 ? more.at[tap] : dots.at[tap] + more.at[tap];
        }
      }
      if (!sample.exists) continue;

      const bool counts = sample.cell.inside != 0;
      Real weight_gradient = counts ? dots.at[0] : 0;
      if constexpr (G::kTaps == kCorners) {
        const auto [u, v, weight] =
            sample_gradient(dots.at, sample.cell.fx, sample.cell.fy, sample.weight,
                            sample.level.height, sample.level.width, counts);
        write_location_gradient(problem, gradients, sample.id, sample.level_index, sample.level, u,
                                v, counts);
        weight_gradient = weight;
      }
      if (gradients.weights == nullptr) continue;
      if (problem.softmax) {
        logits.add(sample.weight, weight_gradient);
      } else {
        write_weight_gradient(problem, gradients.weights, sample.id.index, weight_gradient);
      }
    }
    if (problem.softmax) logits.write(problem, gradients.weights);
  }

  const int64_t begin = blockIdx.x * clearing.block_packets;
  const int64_t end = smaller(begin + clearing.block_packets, clearing.packets);
  for (int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) clearing.data[i] = uint4{};
  if (blockIdx.x + 1 == gridDim.x) wait_for_kernel_before();
}

}  // namespace

void launch_sample_gradients(const Launch& launch, const GatherShape& shape,
                             const void* grad_output, const SampleResults& results, Result to_clear,
                             bool is_early) {
  const Problem& problem = launch.problem;
  const GatherParams params(launch, shape);
  const unsigned blocks = params.blocks();
  Clearing clearing{};
  if (is_aligned(to_clear.data, kPacketBytes) && to_clear.bytes % kPacketBytes == 0 &&
      clears_while_gathering(int64_t{blocks} * shape.threads, to_clear.bytes)) {
    clearing.data = static_cast<uint4*>(to_clear.data);
    clearing.packets = to_clear.bytes / kPacketBytes;
    clearing.block_packets = round_up(ceil_div(clearing.packets, blocks), kWarpSize);
  } else {
    clear_async(to_clear.data, to_clear.bytes, launch.stream);
  }
  dispatch_gather(problem, shape, [&]<class G>() {
    const int board_bytes = RowBoard<G>::bytes(shape.threads);
    const int waiting_bytes = waiting_bytes_per_thread(problem, shape.team) * shape.threads;
    const Grid grid{blocks, shape.threads, board_bytes + waiting_bytes, launch.stream, is_early};
    launch_kernel(sample_gradients_kernel<G>, grid, params,
                  static_cast<const typename G::T*>(grad_output), results, board_bytes, clearing);
  });
}

}  // namespace warpgather::ms_deform_attn
