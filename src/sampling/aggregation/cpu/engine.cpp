// The engine on the CPU: it lays out the workspace, and shares anchors or pixels among the threads.
// One thread makes each sum, in a fixed order.
#include <algorithm>
#include <cstring>

#include "core/arena.h"
#include "core/dtype.h"
#include "cpu/schedule.h"
#include "sampling/aggregation/cpu/kernels.h"
#include "sampling/aggregation/engine.h"
#include "sampling/cell.h"

namespace warpgather::deformable_aggregation {
namespace {

const CpuKernels& active_kernels() {
  return dispatch_isa([]<Isa kIsa>() -> const CpuKernels& { return cpu_kernels<kIsa>(); });
}

int worker_count(const Problem& problem, const CpuContext& context, bool scatters) {
  // As if one pair in four were in view.
  const double rows = static_cast<double>(problem.all_anchors()) * problem.samples() +
                      (scatters ? static_cast<double>(problem.batch) * problem.pixels : 0);
  return workers_for(rows * (problem.channels + 16.0), context.threads);
}

class Scratch {
 public:
  Scratch(const Problem& problem, const CpuContext& context, bool scatters,
          Workspace workspace = {})
      : workers(worker_count(problem, context, scatters)),
        problem_(problem),
        row_bytes_(problem.channels * size_of(real_dtype_for(problem.features_dtype))),
        sorts_(scatters ? std::min(workers, problem.batch) : 0),
        arena_(workspace.data()),
        levels_(arena_.take<Level>(problem.levels())),
        zeros_(arena_.take<std::byte>(row_bytes_)),
        sums_(arena_, workers, row_bytes_),
        starts_(arena_, sorts_, (problem.pixels + int64_t{2}) * sizeof(int32_t)),
        terms_(arena_, sorts_,
               int64_t{problem.anchors} * problem.samples() * kCorners *
                   (problem.features_dtype == DType::float64 ? sizeof(Term<double>)
                                                             : sizeof(Term<float>))) {}

  [[nodiscard]] size_t bytes() const { return arena_.bytes_needed(); }

  void fill() const {
    read_levels(problem_.geometry, levels_);
    std::memset(zeros_, 0, row_bytes_);
  }

  [[nodiscard]] CpuTask task(const Share& share) const {
    return {.first = share.first,
            .last = share.last,
            .levels = levels_,
            .scratch = sums_[share.worker],
            .zeros = zeros_};
  }

  [[nodiscard]] SortedTerms sorted(const Share& share) const {
    return {.starts = reinterpret_cast<int32_t*>(starts_[share.slot]), .terms = terms_[share.slot]};
  }

  const int workers;

 private:
  const Problem& problem_;
  int64_t row_bytes_;
  int sorts_;
  Arena arena_;
  Level* levels_;
  std::byte* zeros_;
  Buffers sums_;
  Buffers starts_;
  Buffers terms_;
};

}  // namespace

size_t workspace_bytes(const Problem& problem, const Gradients& gradients,
                       const CpuContext& context) {
  return Scratch(problem, context, gradients.features != nullptr).bytes();
}

void clear(const Problem& /*problem*/, const Result& result, const CpuContext& /*context*/) {
  result.clear_on_host();
}

void aggregate(const Problem& problem, void* output, const WorkspaceAllocator& allocate,
               const CpuContext& context) {
  const CpuKernels& kernels = active_kernels();
  const Scratch scratch(problem, context, false,
                        kCheck.workspace(allocate, workspace_bytes(problem, {}, context)));
  scratch.fill();
  const auto gather = [&](const Share& share) {
    kernels.forward(problem, scratch.task(share), output);
  };
  run_jobs(context, scratch.workers, 1, {{problem.all_anchors(), gather}});
}

void find_gradients(const Problem& problem, const void* grad_output, const Gradients& gradients,
                    const WorkspaceAllocator& allocate, const CpuContext& context) {
  const bool scatters = gradients.features != nullptr;
  const CpuKernels& kernels = active_kernels();
  const Scratch scratch(problem, context, scatters,
                        kCheck.workspace(allocate, workspace_bytes(problem, gradients, context)));
  scratch.fill();
  const auto gather = [&](const Share& share) {
    kernels.sample_gradients(problem, scratch.task(share), grad_output, gradients);
  };
  const auto sort = [&](const Share& share) {
    kernels.sort_terms(problem, scratch.task(share).levels, share.job, scratch.sorted(share));
  };
  const auto sum = [&](const Share& share) {
    kernels.sum_terms(problem, scratch.task(share), share.job, scratch.sorted(share), grad_output,
                      gradients);
  };
  if (wants_sample_gradients(gradients)) {
    run_jobs(context, scratch.workers, 1, {{problem.all_anchors(), gather}});
  }
  if (scatters) {
    run_jobs(context, scratch.workers, problem.batch, {{1, sort}, {problem.pixels, sum}});
  }
}

}  // namespace warpgather::deformable_aggregation
