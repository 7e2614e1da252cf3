// The gradients of locations and weights: the forward pass's loads, with dot products for sums.
//
// Work:     as in forward.cu. A lane owns the gradients of the samples that it located.
// Shared:   the levels; for each warp, its lanes' corner rows; under a softmax, the gradients of
//           each lane's weights, until the query head's last is known.
// Schedule: in a round, each lane stages one sample, and its lane group finds the dot products of
//           the corners with the output's gradient (see dots.cuh). A block ends by zeroing its
//           share of the sums of an atomic scatter that follows.
// Limit:    in an encoder, L1 bandwidth.
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/gather/dots.cuh"

namespace warpgather::ms_deform_attn {
namespace {

// A logit's gradient needs those of all the query head's weights, which wait here meanwhile.
template <class G>
class LogitGradients {
  using Real = typename G::Real;

 public:
  __device__ __forceinline__ LogitGradients(const Subwarp<G, Pass::backward>& subwarp, Real* shared,
                                            void* spilled)
      : subwarp_(subwarp),
        waiting_(spilled == nullptr
                     ? shared + threadIdx.x
                     : static_cast<Real*>(spilled) + subwarp.first().index + subwarp.lane),
        step_(spilled == nullptr ? blockDim.x : subwarp.size) {}

  // For this lane's samples, in order.
  __device__ __forceinline__ void add(Real weight, Real weight_gradient) {
    waiting_[count_++ * step_] = weight_gradient;
    mean_ += weight * weight_gradient;
  }

  // Called by the whole warp.
  __device__ __forceinline__ void write(const Problem& problem, void* gradients) const {
    const Real mean = subwarp_.sum(mean_);
    const SampleId first = subwarp_.first();
    with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
#pragma unroll 1
      for (int i = 0; i < count_; ++i) {
        const int sample = i * subwarp_.size + subwarp_.lane;
        const Real weight =
            subwarp_.softmax.weight(read_element<T>(problem.weights, first.weight + sample));
        static_cast<T*>(gradients)[first.weight_gradient + sample] =
            narrow<T>(weight * (waiting_[i * step_] - mean));
      }
    });
  }

 private:
  const Subwarp<G, Pass::backward>& subwarp_;
  Real* waiting_;
  int step_;
  int count_ = 0;
  Real mean_ = 0;
};

struct Clearing {
  uint4* data;
  int64_t vecs;
  int64_t block_vecs;
  bool follows_the_order;  // Of the queries, which the scatter reads as soon as it starts.
};

template <class G>
__global__ __launch_bounds__(G::kMaxThreads, 1) void sample_gradients_kernel(
    const __grid_constant__ GatherParams params, const typename G::T* grad_output,
    const __grid_constant__ SampleResults results, int staging_bytes, Clearing clearing) {
  using Real = typename G::Real;
  const Problem problem = G::known(params.problem);
  const Gradients& gradients = results.gradients;
  extern __shared__ uint4 shared[];
  const RowStaging<G> staging(shared);
  if (clearing.follows_the_order && blockIdx.x + 1 == gridDim.x) pdl_wait();
  pdl_launch_dependents();
  Subwarp<G, Pass::backward> subwarp(params, problem);
  for (int step = 0; subwarp.start(step); ++step) {
    if (problem.softmax && results.softmax_stats != nullptr && subwarp.has_query &&
        subwarp.lane == 0) {
      static_cast<Softmax<Real>*>(results.softmax_stats)[subwarp.first().query_head] =
          subwarp.softmax;
    }
    if (problem.softmax && !wants_sample_gradients(gradients)) continue;

    const auto* own_gradient = grad_output + subwarp.first().query_head * problem.channels;
    GradientSlice<G> gradient;
    const bool has_one_slice = G::end_of_slices(problem) <= G::kSliceChannels;
    if (has_one_slice) gradient.read(own_gradient, 0, problem.channels);
    if (G::kSpec != Specialization::general)
      prefetch(grad_output + subwarp.next_query_head() * problem.channels +
               threadIdx.x % G::kLanes * G::kVecs * G::kWidth);
    LogitGradients<G> logits(
        subwarp, reinterpret_cast<Real*>(shared) + staging_bytes / sizeof(Real),
        G::kSpec == Specialization::general ? results.spilled_weight_gradients : nullptr);
    for (int round = 0; round < problem.samples; round += subwarp.size) {
      const LaneSample<Real> sample = subwarp.sample(round);
      staging.stage({TapRows<G::kTaps>::of(sample)});
      Dots<G> dots;
      for (int slice = 0; slice < G::end_of_slices(problem); slice += G::kSliceChannels) {
        if (!has_one_slice) gradient.read(own_gradient, slice, problem.channels);
        const Dots<G> more = tap_dots(RowReader<G>(problem, subwarp.values, slice), gradient,
                                      staging, problem.samples - round);
#pragma unroll
        for (int tap = 0; tap < G::kTaps; ++tap) {
          dots.at[tap] = slice == 0 ? more.at[tap] : dots.at[tap] + more.at[tap];
        }
      }
      if (!sample.exists) continue;

      const bool counts = sample.cell.inside != 0;
      Real weight_gradient = counts ? dots.at[0] : 0;
      if constexpr (G::kTaps == kCorners) {
        const auto scale = location_scale<typename G::Sampler, Real>(problem, sample.level);
        const auto [u, v, weight] =
            sample_gradient(dots.at, sample.cell.fx, sample.cell.fy, sample.weight, scale, counts);
        write_location_gradient(problem, gradients, sample.id, sample.level_index, sample.level, u,
                                v, counts);
        weight_gradient = weight;
      }
      if (gradients.weights == nullptr) continue;
      if (problem.softmax) {
        logits.add(sample.weight, weight_gradient);
      } else {
        write_weight_gradient(problem, gradients.weights, sample.id, weight_gradient);
      }
    }
    if (problem.softmax) logits.write(problem, gradients.weights);
  }

  const int64_t begin = blockIdx.x * clearing.block_vecs;
  const int64_t end = smaller(begin + clearing.block_vecs, clearing.vecs);
#pragma unroll 1
  for (int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) clearing.data[i] = uint4{};
  if (blockIdx.x + 1 == gridDim.x) pdl_wait();
}

}  // namespace

void launch_sample_gradients(const Launch& launch, const GatherShape& shape,
                             const void* grad_output, const SampleResults& results, Result to_clear,
                             bool uses_pdl) {
  const Problem& problem = launch.problem;
  const GatherParams params(launch, shape);
  const unsigned blocks = params.blocks();
  Clearing clearing{.follows_the_order = launch.order.queries != nullptr};
  if (is_aligned(to_clear.data, kVecBytes) && to_clear.bytes % kVecBytes == 0 &&
      clears_while_gathering(int64_t{blocks} * shape.threads, to_clear.bytes)) {
    clearing.data = static_cast<uint4*>(to_clear.data);
    clearing.vecs = to_clear.bytes / kVecBytes;
    clearing.block_vecs = round_up(ceil_div(clearing.vecs, blocks), kWarpSize);
  } else {
    clear_async(to_clear.data, to_clear.bytes, launch.stream);
  }
  dispatch_gather(problem, shape, [&]<class G>() {
    const int staging_bytes = RowStaging<G>::bytes(shape.threads);
    const int waiting_bytes = waiting_bytes_per_thread(problem, shape.subwarp) * shape.threads;
    const Grid grid(blocks, shape.threads, staging_bytes + waiting_bytes, launch.stream, uses_pdl);
    launch_kernel(sample_gradients_kernel<G>, grid, params,
                  static_cast<const typename G::T*>(grad_output), results, staging_bytes, clearing);
  });
}

}  // namespace warpgather::ms_deform_attn
