// The engine on the CPU: lays out the workspace, and hands jobs, each of one image and a few heads,
// to the kernels.
#include <algorithm>
#include <cstring>

#include "core/arena.h"
#include "core/dtype.h"
#include "cpu/isa.h"
#include "cpu/schedule.h"
#include "sampling/attention/cpu/kernels.h"
#include "sampling/attention/cpu/tuning.h"
#include "sampling/attention/engine.h"
#include "sampling/attention/frame.h"

namespace warpgather::ms_deform_attn::engine {
namespace {

const CpuKernels& active_kernels() {
  return dispatch_isa([]<Isa kIsa>() -> const CpuKernels& { return cpu_kernels<kIsa>(); });
}

int64_t sample_block_bytes(const Problem& problem) {
  Arena arena;
  dispatch_float(problem.value_dtype, [&]<class T>() {
    [[maybe_unused]] const SampleBlock<RealFor<T>> block(arena, problem);
  });
  return static_cast<int64_t>(arena.bytes_needed());
}

// What each head gets a table of, which has a padded row for each pixel.
struct Tables {
  bool values;
  bool sums;
};

// One pass over all heads.
class Pass {
 public:
  Pass(const Problem& problem, const CpuContext& context, Tables tables, int64_t term_bytes,
       Workspace workspace)
      : problem_(problem),
        context_(context),
        has_tables_(tables.values || tables.sums),
        is_fused_(tables.values && tables.sums),
        sum_bytes_(padded_channels(problem.channels) *
                   size_of(real_dtype_for(problem.value_dtype))),
        row_bytes_(tables.sums && !tables.values
                       ? sum_bytes_
                       : padded_channels(problem.channels) * size_of(problem.value_dtype)),
        workers_(cpu_workers(problem, context.threads, has_tables_)),
        heads_log2_(cpu_task_heads_log2(problem, workers_)),
        arena_(workspace.data()),
        levels_(arena_.take<Level>(problem.levels)),
        scratch_(arena_, workers_, sample_block_bytes(problem)),
        reference_terms_(term_bytes == 0 ? nullptr : arena_.take<std::byte>(term_bytes)),
        outside_rows_(arena_, workers_, row_bytes_),
        tables_(arena_, has_tables_ ? std::min<int64_t>(workers_, jobs()) : 0,
                problem.pixels * row_bytes_ << heads_log2_) {
    if (!is_fused_) return;
    // The sums are laid out as the outside rows and the tables are, so one address leads to both.
    const auto first = reinterpret_cast<uintptr_t>(outside_rows_[0]);
    const auto end = reinterpret_cast<uintptr_t>(arena_.take<std::byte>(0));
    const int64_t ratio = sum_bytes_ / row_bytes_;
    arena_.take<std::byte>(static_cast<int64_t>(end - first) * ratio);
    sums_offset_ = end - first * ratio;
  }

  [[nodiscard]] size_t workspace_bytes() const { return arena_.bytes_needed(); }
  [[nodiscard]] void* reference_terms() const { return reference_terms_; }
  [[nodiscard]] bool is_fused() const { return is_fused_; }
  [[nodiscard]] int64_t table_rows() const { return has_tables_ ? problem_.pixels : 0; }
  [[nodiscard]] int64_t image(const Share& share) const {
    return (share.job << heads_log2_) / problem_.heads;
  }
  [[nodiscard]] int64_t first_head(const Share& share) const {
    return (share.job << heads_log2_) % problem_.heads;
  }

  // Those that belong to a row of a table.
  [[nodiscard]] std::byte* sums_of(std::byte* row) const {
    return reinterpret_cast<std::byte*>(
        reinterpret_cast<uintptr_t>(row) * (sum_bytes_ / row_bytes_) + sums_offset_);
  }

  // Calls `body(pixel, rows)` for runs of a share of the tables' rows. The runs are short, so that
  // a row's later slabs find its cache lines.
  template <class Body>
  void for_each_run(const Share& share, const Body& body) const {
    for (int64_t pixel = share.first; pixel < share.last; pixel += kCpuCopiedPixels) {
      body(pixel, TableRows{.first = tables_[share.slot] + pixel * row_bytes_,
                            .pixels = std::min(kCpuCopiedPixels, share.last - pixel),
                            .heads = int64_t{1} << heads_log2_});
    }
  }

  // After a job, `write_sums` has done this.
  void clear_sums(const Share& share) const {
    for (int64_t head = 0; share.is_slot_new && head < int64_t{1} << heads_log2_; ++head) {
      std::memset(
          sums_of(tables_[share.slot] + (head * problem_.pixels + share.first) * row_bytes_), 0,
          (share.last - share.first) * sum_bytes_);
    }
  }

  // All queries and levels of the share's heads.
  [[nodiscard]] CpuTask whole_job(const Share& share) const {
    return {.image = image(share),
            .first_head = first_head(share),
            .heads_log2 = heads_log2_,
            .first_query = 0,
            .last_query = problem_.queries,
            .first_level = 0,
            .last_level = problem_.levels,
            .levels = levels_,
            .table = {.rows = has_tables_ ? tables_[share.slot]
                                          : problem_.head_values(image(share), first_head(share)),
                      .stride = static_cast<uint32_t>(has_tables_ ? row_bytes_
                                                                  : problem_.value.pixel_stride),
                      .head_stride =
                          has_tables_ ? problem_.pixels * row_bytes_ : problem_.value.head_stride,
                      .outside = outside_rows_[share.worker],
                      .is_padded = has_tables_,
                      .is_cold = !has_tables_ && !reuses_rows(problem_),
                      .exceeds_l1 = !has_tables_ || problem_.pixels * row_bytes_ > kCpuL1Bytes,
                      .sums_offset = sums_offset_},
            .scratch = scratch_[share.worker]};
  }

  void run(std::initializer_list<Phase> phases) const {
    read_levels(problem_.geometry, levels_);
    for (int worker = 0; worker < workers_; ++worker) {
      std::memset(outside_rows_[worker], 0, row_bytes_);
      if (is_fused_) std::memset(sums_of(outside_rows_[worker]), 0, sum_bytes_);
    }
    run_jobs(context_, workers_, jobs(), phases);
  }

 private:
  [[nodiscard]] int64_t jobs() const {
    return int64_t{problem_.batch} * problem_.heads >> heads_log2_;
  }

  const Problem& problem_;
  const CpuContext& context_;
  bool has_tables_;
  bool is_fused_;
  int64_t sum_bytes_;  // Of a row.
  int64_t row_bytes_;
  int workers_;
  int heads_log2_;
  Arena arena_;
  Level* levels_;
  Buffers scratch_;
  void* reference_terms_;
  Buffers outside_rows_;
  Buffers tables_;
  uintptr_t sums_offset_ = 0;
};

bool is_fused(const Problem& problem, const CpuContext& context, const Gradients& gradients) {
  return gradients.value != nullptr && wants_sample_gradients(gradients) &&
         cpu_fuses_backward(problem, cpu_workers(problem, context.threads, true));
}

Pass gather_pass(const Problem& problem, const CpuContext& context, const Gradients& gradients,
                 Workspace workspace = {}) {
  const Tables tables{.values = cpu_packs_value(problem),
                      .sums = is_fused(problem, context, gradients)};
  return {problem, context, tables, reference_term_bytes(problem, gradients), workspace};
}

Pass scatter_pass(const Problem& problem, const CpuContext& context, Workspace workspace = {}) {
  return {problem, context, {.values = false, .sums = true}, 0, workspace};
}

Phase pack_phase(const Problem& problem, const CpuKernels& kernels, const Pass& pass) {
  const auto pack = [&](const Share& share) {
    const std::byte* values = problem.head_values(pass.image(share), pass.first_head(share));
    pass.for_each_run(share, [&](int64_t pixel, TableRows rows) {
      kernels.pack(problem, values + pixel * problem.value.pixel_stride, rows);
    });
  };
  return {pass.table_rows(), pack};
}

Phase clear_phase(const Pass& pass) {
  return {pass.table_rows(), [&](const Share& share) { pass.clear_sums(share); }};
}

Phase write_phase(const Problem& problem, const CpuKernels& kernels, const Pass& pass,
                  void* grad_value) {
  const auto write = [&, grad_value](const Share& share) {
    const int64_t first =
        pass.image(share) * problem.pixels * problem.heads + pass.first_head(share);
    const int64_t bytes = problem.channels * size_of(problem.value_dtype);
    pass.for_each_run(share, [&](int64_t pixel, TableRows rows) {
      rows.first = pass.sums_of(rows.first);
      kernels.write_sums(
          problem, rows,
          static_cast<std::byte*>(grad_value) + (first + pixel * problem.heads) * bytes);
    });
  };
  return {pass.table_rows(), write};
}

// Runs a kernel that reads the value, whose queries are independent.
template <class Kernel>
void gather(const Problem& problem, const CpuKernels& kernels, const Pass& pass,
            const Kernel& kernel) {
  const auto read = [&](const Share& share) {
    CpuTask task = pass.whole_job(share);
    task.first_query = share.first;
    task.last_query = share.last;
    kernel(task);
  };
  pass.run({pack_phase(problem, kernels, pass), {problem.queries, read}});
}

bool levels_are_disjoint(const Geometry& geometry) {
  if (geometry.packed) return true;
  for (int64_t level = 1; level < geometry.levels; ++level) {
    const int64_t area = geometry.heights[level - 1] * geometry.widths[level - 1];
    if (geometry.starts[level] < geometry.starts[level - 1] + area) return false;
  }
  return true;
}

// One thread adds all that a pixel receives, in the order of the queries. So there are no atomics,
// and the bits do not depend on the number of threads.
void scatter(const Problem& problem, const CpuKernels& kernels, const Pass& pass,
             const void* grad_output, void* grad_value) {
  const bool by_level = levels_are_disjoint(problem.geometry);
  const auto add = [&](const Share& share) {
    CpuTask task = pass.whole_job(share);
    if (by_level) {
      task.first_level = share.first;
      task.last_level = share.last;
    }
    kernels.scatter(problem, task, grad_output, {});
  };
  pass.run({clear_phase(pass),
            {by_level ? problem.levels : 1, add},
            write_phase(problem, kernels, pass, grad_value)});
}

template <class Real>
void sum_reference_gradient(const Problem& problem, const CpuContext& context, const void* terms,
                            void* gradient) {
  const auto sum = [&](const Share& share) {
    for (int64_t element = share.first; element < share.last; ++element) {
      static_cast<Real*>(gradient)[element] =
          sum_reference_terms(problem, static_cast<const Real*>(terms), element);
    }
  };
  run_jobs(context, cpu_workers(problem, context.threads, false), 1,
           {{problem.reference_elements(), sum}});
}

// If the pass is fused, the value's gradient too.
void sample_gradients(const Problem& problem, const CpuKernels& kernels, const CpuContext& context,
                      const void* grad_output, const Gradients& gradients, Workspace workspace) {
  const Pass pass = gather_pass(problem, context, gradients, workspace);
  Gradients targets = gradients;
  targets.reference_points = pass.reference_terms();
  if (pass.is_fused()) {
    const auto work = [&](const Share& share) {
      kernels.backward(problem, pass.whole_job(share), grad_output, targets);
    };
    pass.run({pack_phase(problem, kernels, pass),
              clear_phase(pass),
              {1, work},
              write_phase(problem, kernels, pass, gradients.value)});
  } else {
    gather(problem, kernels, pass, [&](const CpuTask& task) {
      kernels.sample_gradients(problem, task, grad_output, targets);
    });
  }
  if (gradients.reference_points == nullptr) return;
  const auto sum = problem.value_dtype == DType::float64 ? sum_reference_gradient<double>
                                                         : sum_reference_gradient<float>;
  sum(problem, context, pass.reference_terms(), gradients.reference_points);
}

}  // namespace

size_t forward_workspace_bytes(const Problem& problem, const CpuContext& context) {
  problem.check.runs_on(problem.device, context);
  return problem.is_empty() ? 0 : gather_pass(problem, context, {}).workspace_bytes();
}

void forward(const Problem& problem, void* output, const WorkspaceAllocator& allocate,
             const CpuContext& context) {
  const Workspace workspace =
      problem.check.workspace(allocate, forward_workspace_bytes(problem, context));
  const CpuKernels& kernels = active_kernels();
  const Result result = checked_output(problem, output);
  if (problem.is_empty()) return result.clear_on_host();
  gather(problem, kernels, gather_pass(problem, context, {}, workspace),
         [&](const CpuTask& task) { kernels.forward(problem, task, output); });
}

size_t backward_workspace_bytes(const Problem& problem, const Gradients& gradients,
                                const CpuContext& context) {
  problem.check.runs_on(problem.device, context);
  check_gradients(problem, gradients);
  if (problem.is_empty()) return 0;
  const bool gathers = wants_sample_gradients(gradients);
  const bool scatters = gradients.value != nullptr && !is_fused(problem, context, gradients);
  return std::max(gathers ? gather_pass(problem, context, gradients).workspace_bytes() : 0,
                  scatters ? scatter_pass(problem, context).workspace_bytes() : 0);
}

void backward(const Problem& problem, const void* grad_output, const Gradients& gradients,
              const WorkspaceAllocator& allocate, const CpuContext& context) {
  const Workspace workspace =
      problem.check.workspace(allocate, backward_workspace_bytes(problem, gradients, context));
  const CpuKernels& kernels = active_kernels();
  if (problem.is_empty()) {
    for (const Result& result : gradient_results(problem, gradients)) result.clear_on_host();
    return;
  }
  if (wants_sample_gradients(gradients)) {
    sample_gradients(problem, kernels, context, grad_output, gradients, workspace);
  }
  if (gradients.value != nullptr && !is_fused(problem, context, gradients)) {
    scatter(problem, kernels, scatter_pass(problem, context, workspace), grad_output,
            gradients.value);
  }
}

}  // namespace warpgather::ms_deform_attn::engine
