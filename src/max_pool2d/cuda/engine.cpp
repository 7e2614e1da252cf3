// The engine on CUDA: it chooses a kernel from the window, the layout and the alignment.
#include "max_pool2d/cuda/tuning.h"

namespace warpgather::max_pool2d {
namespace {

// Says whether it could.
template <class Data>
bool launch_sliding(const Problem& problem, Pass pass, const Data& data, bool is_all_aligned,
                    const Launch& launch, cudaStream_t stream) {
  if (!has_sliding_kernel(problem)) return false;
  const bool has_positions = data.positions != nullptr;
  if (problem.channels == 1) {
    const auto plan = plan_tiles(problem, pass, has_positions, launch);
    if (plan) launch_tiles(problem, data, *plan, stream);
    return plan.has_value();
  }
  if (!is_all_aligned) return false;
  const auto plan = plan_pixels(problem, pass, has_positions, launch);
  if (plan) launch_pixels(problem, data, *plan, stream);
  return plan.has_value();
}

bool are_aligned(const void* first, const void* second, const void* third) {
  return is_aligned(first, kVecBytes) && is_aligned(second, kVecBytes) &&
         is_aligned(third, kVecBytes);
}

}  // namespace

size_t workspace_bytes(const Problem& /*problem*/, const CudaContext& /*context*/) {
  return 0;
}

void find_maxima(const Problem& problem, const ForwardData& data, const Launch& launch,
                 Workspace /*workspace*/, const CudaContext& context) {
  check_current_device(kForwardCheck, problem.device);
  const bool is_all_aligned = are_aligned(data.input, data.output, data.positions);
  if (launch_sliding(problem, Pass::forward, data, is_all_aligned, launch, context.stream)) return;
  if (const auto plan = plan_subwarps(problem, launch)) {
    return launch_subwarps(problem, data, *plan, context.stream);
  }
  launch_general(problem, data, plan_general_maxima(problem, is_all_aligned, launch),
                 context.stream);
}

void write_indices(const Problem& problem, const void* positions, int64_t* indices,
                   const CudaContext& context) {
  launch_indices(problem, positions, indices, context.stream);
}

void sum_gradients(const Problem& problem, const BackwardData& data, Workspace /*workspace*/,
                   const CudaContext& context) {
  check_current_device(kBackwardCheck, problem.device);
  const bool is_all_aligned = are_aligned(data.grad_output, data.positions, data.grad_input);
  if (const auto plan = plan_rings(problem); plan && is_all_aligned) {
    return launch_rings(problem, data, *plan, context.stream);
  }
  if (launch_sliding(problem, Pass::backward, data, is_all_aligned, {}, context.stream)) return;
  if (scatters_gradients(problem)) return launch_scatter(problem, data, context.stream);
  const Problem stacked = with_stacked_images(problem);
  launch_general(stacked, data, plan_strips(stacked, is_all_aligned), context.stream);
}

}  // namespace warpgather::max_pool2d
