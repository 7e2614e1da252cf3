// Sizes or runs a pass. The core's functions are found by the namespace of an operator's `Inputs`.
#pragma once

#include <stdexcept>

#include "call.h"

namespace warpgather::c {

// `size` and `run` take the core's context for `device` last.
template <class Size, class Run>
void size_or_run(const Call& call, Device device, const warpgather_context* pointer,
                 size_t* needed_bytes, const Size& size, const Run& run) {
  const warpgather_context given = call.sized("context", pointer);
  const auto pass = [&](const auto& context) {
    if (needed_bytes != nullptr) {
      *needed_bytes = size(context);
    } else {
      run(Workspace(static_cast<std::byte*>(given.workspace), given.workspace_bytes), context);
    }
  };
  if (device.is_host()) return pass(call.cpu_context(given));
#ifdef WARPGATHER_HAS_CUDA
  pass(CudaContext{.stream = static_cast<CUstream_st*>(given.stream),
                   .repeatable = given.repeatable != 0,
                   .overrides = cuda_overrides});
#else
  throw std::runtime_error("warpgather: a tensor is on CUDA, but this build is for the CPU only");
#endif
}

// An `Operator` has a `kName`, and makes the core's `inputs`, `outputs` and `gradients` of its
// struct. `table` is the input that says where it runs.
template <class Operator, class Args>
warpgather_status forward_pass(const Args* pointer, const warpgather_context* context,
                               size_t* needed_bytes) {
  return guarded(Operator::kName, [&](Call& call) {
    const Args args = call.sized("args", pointer);
    const auto inputs = Operator::inputs(call, args);
    const auto outputs = Operator::outputs(call, args, inputs);
    size_or_run(
        call, Operator::table(inputs).device, context, needed_bytes,
        [&](const auto& core) { return forward_workspace_bytes(inputs, core); },
        [&](Workspace memory, const auto& core) { forward(inputs, outputs, memory, core); });
  });
}

template <class Operator, class Args>
warpgather_status backward_pass(const Args* pointer, const warpgather_context* context,
                                size_t* needed_bytes) {
  return guarded(Operator::kName, [&](Call& call) {
    const Args args = call.sized("args", pointer);
    const auto inputs = Operator::inputs(call, args);
    const auto gradients = Operator::gradients(call, args, inputs);
    size_or_run(
        call, Operator::table(inputs).device, context, needed_bytes,
        [&](const auto& core) { return backward_workspace_bytes(inputs, gradients, core); },
        [&](Workspace memory, const auto& core) {
          backward(inputs, call.view("grad_output", args.grad_output), gradients, memory, core);
        });
  });
}

}  // namespace warpgather::c
