// The public functions. Compiled once for each kind of context.
#include "core/allocator.h"
#include "lsh/engine.h"

namespace warpgather {
namespace {

using Context = WARPGATHER_CONTEXT;

// For the primitives, which are repeatable unasked.
template <class AnyContext>
AnyContext repeatable(AnyContext context) {
  if constexpr (requires { context.repeatable; }) context.repeatable = true;
  return context;
}

size_t checked_sum_bytes(const lsh::Problem& problem, const Context& context) {
  problem.check.runs_on(problem.device, context);
  return problem.is_empty() ? 0 : lsh::sum_workspace_bytes(problem, context);
}

void checked_sum(const lsh::Problem& problem, const WorkspaceAllocator& allocate,
                 const Context& context) {
  problem.check.runs_on(problem.device, context);
  lsh::for_each_result(problem, [&](void* data, int64_t bytes) {
    static_cast<void>(problem.check.output(data, bytes));
  });
  lsh::sum(problem, allocate, context);
}

size_t checked_hash_bytes(const lsh::Problem& problem, const Context& context) {
  problem.check.runs_on(problem.device, context);
  return lsh::hash_workspace_bytes(problem, context);
}

}  // namespace

size_t lsh::forward_workspace_bytes(const HashInputs& inputs, const Context& context) {
  return checked_hash_bytes(hash_problem(inputs), context);
}

void lsh::forward(const HashInputs& inputs, const Allocator<Codes>& allocator,
                  const Context& context) {
  const Problem problem = hash_problem(inputs);
  const Workspace workspace =
      problem.check.workspace(allocator.workspace, checked_hash_bytes(problem, context));
  const Codes codes = allocator.results(code_shape(problem, kQueries));
  const int64_t token_bytes = size_of(DType::int32) * problem.hashes * problem.entries;
  for (const int side : {kQueries, kKeys}) {
    static_cast<void>(problem.check.output(side == kQueries ? codes.query : codes.key,
                                           token_bytes * problem.parties[side].tokens));
  }
  hash(problem, codes, workspace, context);
}

void lsh::forward(const HashInputs& inputs, const Codes& codes, Workspace workspace,
                  const Context& context) {
  forward(inputs, allocator_of(codes, workspace), context);
}

size_t lsh::forward_workspace_bytes(const CumulationInputs& inputs, const Context& context) {
  return checked_sum_bytes(cumulation_problem(inputs, no_results<void*>), repeatable(context));
}

void lsh::forward(const CumulationInputs& inputs, const Allocator<void*>& allocator,
                  const Context& context) {
  checked_sum(cumulation_problem(inputs, allocator.results), allocator.workspace,
              repeatable(context));
}

void lsh::forward(const CumulationInputs& inputs, void* output, Workspace workspace,
                  const Context& context) {
  forward(inputs, allocator_of(output, workspace), context);
}

size_t lsh_attention::forward_workspace_bytes(const Inputs& inputs, const Context& context) {
  return checked_sum_bytes(lsh::forward_problem(inputs, lsh::no_results<Outputs>), context);
}

void lsh_attention::forward(const Inputs& inputs, const Allocator<Outputs>& allocator,
                            const Context& context) {
  checked_sum(lsh::forward_problem(inputs, allocator.results), allocator.workspace, context);
}

void lsh_attention::forward(const Inputs& inputs, const Outputs& outputs, Workspace workspace,
                            const Context& context) {
  forward(inputs, allocator_of(outputs, workspace), context);
}

size_t lsh_attention::backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                               const Context& context) {
  const auto wanted = [&](std::span<const int64_t> /*shape*/) { return gradients; };
  return checked_sum_bytes(lsh::backward_problem(inputs, nullptr, wanted), context);
}

void lsh_attention::backward(const Inputs& inputs, const TensorView& grad_output,
                             const Allocator<Gradients>& allocator, const Context& context) {
  checked_sum(lsh::backward_problem(inputs, &grad_output, allocator.results), allocator.workspace,
              context);
}

void lsh_attention::backward(const Inputs& inputs, const TensorView& grad_output,
                             const Gradients& gradients, Workspace workspace,
                             const Context& context) {
  backward(inputs, grad_output, allocator_of(gradients, workspace), context);
}

}  // namespace warpgather
