#include "cpu/schedule.h"
#include "glue/cpu/anchor_softmax_kernel.h"

namespace warpgather::glue {

void run(const AnchorSoftmax& softmax, const CpuContext& context) {
  const auto kernel = dispatch_isa([]<Isa kIsa>() { return cpu_kernels<kIsa>().softmax; });
  const int64_t anchors = softmax.images * softmax.anchors;
  const double work = 16 * static_cast<double>(anchors * softmax.samples() * softmax.groups);
  const auto run_anchors = [&](const Share& share) { kernel(softmax, share.first, share.last); };
  run_jobs(context, workers_for(work, context.threads), 1, {{anchors, run_anchors}});
}

}  // namespace warpgather::glue
