// The engine on the CPU. Each worker takes one run of the rows that are written, and so every sum
// is made by one worker, in the order of the windows.
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "cpu/schedule.h"
#include "max_pool2d/cpu/kernels.h"
#include "max_pool2d/cpu/tuning.h"

namespace warpgather::max_pool2d {
namespace {

bool keeps_all(const Side& side) {
  return side.kernel == 1 && side.stride == 1;
}

constexpr Side kOneElement{1, 1, 1, 1, 0, 1};

// These give a problem that has the same memory and positions, in a shape whose vectors are fuller.
Problem with_column_as_row(Problem problem) {
  if (problem.input_row() == 1 && keeps_all(problem.x) &&
      problem.y.inputs <= kLongestTurnedColumn) {
    problem.x = std::exchange(problem.y, kOneElement);
    problem.column_bits = std::bit_width(static_cast<uint32_t>(problem.x.kernel) - 1);
  }
  return problem;
}

Problem for_maxima(Problem problem) {
  if (problem.channels == 1 && keeps_all(problem.x) && problem.x.inputs < kShortRow) {
    problem.channels = std::exchange(problem.x, kOneElement).inputs;
  }
  return with_column_as_row(problem);
}

Problem for_gradients(Problem problem) {
  // Small planes are stacked, if their windows then go on from one to the next.
  Side& y = problem.y;
  const bool stacks = problem.channels == 1 && y.padding == 0 && y.extent() <= y.stride &&
                      y.inputs == y.outputs * y.stride;
  while (stacks && problem.images % 2 == 0 && int64_t{y.inputs} * problem.x.inputs < kSmallPlane) {
    problem.images /= 2;
    y.inputs *= 2;
    y.outputs *= 2;
  }
  return with_column_as_row(problem);
}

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

// For windows of one element at stride 1. Positions may be null.
void copy(const Problem& problem, const void* source, void* target, void* positions,
          const CpuContext& context) {
  share_rows(problem, problem.y.inputs, context, [&](int /*worker*/, RowRange rows) {
    const int64_t first = rows.first * problem.input_row();
    const int64_t count = (rows.last - rows.first) * problem.input_row();
    const int64_t size = size_of(problem.dtype);
    std::memcpy(static_cast<std::byte*>(target) + first * size,
                static_cast<const std::byte*>(source) + first * size, count * size);
    if (positions != nullptr) std::memset(static_cast<std::byte*>(positions) + first, 0, count);
  });
}

template <class Kernel>
Kernel active_kernel() {
  return dispatch_isa([]<Isa kIsa>() { return cpu_kernels<Kernel, kIsa>(); });
}

template <class Kernel, class Data>
void run_kernel(const Problem& problem, const Data& data, int32_t height, Workspace workspace,
                const CpuContext& context) {
  const auto kernel = active_kernel<Kernel>();
  Arena arena(workspace.data());
  const Buffers buffers = scratch_buffers(problem, context, arena);
  share_rows(problem, height, context, [&](int worker, RowRange rows) {
    Arena own(buffers[worker]);
    kernel.run(problem, data, rows, Scratch(problem, own));
  });
}

}  // namespace

size_t workspace_bytes(const Problem& problem, const CpuContext& context) {
  Arena forward;
  Arena backward;
  scratch_buffers(for_maxima(problem), context, forward);
  scratch_buffers(for_gradients(problem), context, backward);
  return std::max(forward.bytes_needed(), backward.bytes_needed());
}

void find_maxima(const Problem& problem, const ForwardData& data, const Launch& /*launch*/,
                 Workspace workspace, const CpuContext& context) {
  if (keeps_all(problem.y) && keeps_all(problem.x)) {
    return copy(problem, data.input, data.output, data.positions, context);
  }
  const Problem same = for_maxima(problem);
  run_kernel<CpuMaximaKernel>(same, data, same.y.outputs, workspace, context);
}

void write_indices(const Problem& problem, const void* positions, int64_t* indices,
                   const CpuContext& context) {
  const auto kernel = active_kernel<CpuMaximaKernel>();
  share_rows(problem, problem.y.outputs, context, [&](int /*worker*/, RowRange rows) {
    kernel.write_indices(problem, positions, indices, rows);
  });
}

void sum_gradients(const Problem& problem, const BackwardData& data, Workspace workspace,
                   const CpuContext& context) {
  if (keeps_all(problem.y) && keeps_all(problem.x)) {
    return copy(problem, data.grad_output, data.grad_input, nullptr, context);
  }
  const Problem same = for_gradients(problem);
  run_kernel<CpuGradientKernel>(same, data, same.y.inputs, workspace, context);
}

}  // namespace warpgather::max_pool2d
