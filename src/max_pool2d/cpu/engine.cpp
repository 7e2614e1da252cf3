// The engine on the CPU. Each worker takes one run of the rows that are written, and so every sum
// is made by one worker, in the order of the windows.
#include "cpu/schedule.h"
#include "max_pool2d/cpu/kernels.h"

namespace warpgather::max_pool2d {
namespace {

int worker_count(const Problem& problem, const CpuContext& context) {
  const double taps = problem.y.kernel + problem.x.kernel;
  return workers_for(problem.input_count() + taps * problem.output_count(), context.threads);
}

Buffers scratch_buffers(const Problem& problem, const CpuContext& context, Arena& arena) {
  Arena one;
  static_cast<void>(Scratch(problem, one));
  return {arena, worker_count(problem, context), static_cast<int64_t>(one.bytes_needed())};
}

template <class Body>
void share_rows(const Problem& problem, int32_t height, const CpuContext& context,
                const Body& body) {
  const auto run = [&](const Share& share) { body(share.worker, {share.first, share.last}); };
  run_jobs(context, worker_count(problem, context), 1, {{problem.images * height, run}});
}

template <class Kernel, class Data>
void run_kernel(const Problem& problem, const Data& data, int32_t height, Workspace workspace,
                const CpuContext& context) {
  const Kernel kernel = dispatch_isa([]<Isa kIsa>() { return cpu_kernels<Kernel, kIsa>(); });
  Arena arena(workspace.data());
  const Buffers buffers = scratch_buffers(problem, context, arena);
  share_rows(problem, height, context, [&](int worker, RowRange rows) {
    Arena own(buffers[worker]);
    kernel.run(problem, data, rows, Scratch(problem, own));
  });
}

}  // namespace

size_t workspace_bytes(const Problem& problem, const CpuContext& context) {
  Arena arena;
  scratch_buffers(problem, context, arena);
  return arena.bytes_needed();
}

void find_maxima(const Problem& problem, const ForwardData& data, const Launch& /*launch*/,
                 Workspace workspace, const CpuContext& context) {
  run_kernel<CpuMaximaKernel>(problem, data, problem.y.outputs, workspace, context);
}

void write_indices(const Problem& problem, const void* positions, int64_t* indices,
                   const CpuContext& context) {
  // The copy cannot alias the indices, so its fields stay in registers.
  share_rows(problem, problem.y.outputs, context, [&](int /*worker*/, RowRange rows) {
    const Problem copy = problem;
    int64_t index = rows.first * copy.output_row();
    for (int64_t row = rows.first; row < rows.last; ++row) {
      const auto y = static_cast<int32_t>(row % copy.y.outputs);
      for (int32_t x = 0; x < copy.x.outputs; ++x) {
        for (const int64_t end = index + copy.channels; index < end; ++index) {
          indices[index] = copy.index_of(copy.position(positions, index), y, x);
        }
      }
    }
  });
}

void sum_gradients(const Problem& problem, const BackwardData& data, Workspace workspace,
                   const CpuContext& context) {
  run_kernel<CpuGradientKernel>(problem, data, problem.y.inputs, workspace, context);
}

}  // namespace warpgather::max_pool2d
