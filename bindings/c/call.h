// One call of the C interface: its structs as the core's views and contexts, and its exceptions as
// a status.
#pragma once

#include <array>
#include <cstddef>
#include <exception>
#include <optional>
#include <stdexcept>

#include "common/check.h"
#include "warpgather/c_api.h"

namespace warpgather::c {

// Only while an exception is being handled. Keeps its message for `warpgather_last_error`.
warpgather_status status_of_exception() noexcept;

// Views point into it, so it outlives them.
class Call {
 public:
  explicit Call(const char* op) : check_(op) {}

  template <class T>
  T& required(const char* name, T* pointer) const {
    if (pointer == nullptr) check_.fail(name, " must be given, but is null");
    return *pointer;
  }

  // Comes before the views, which are on its device.
  void use(const warpgather_context* context, size_t* needed_bytes);

  TensorView view(const char* name, const warpgather_tensor* tensor, bool channels_last = false);
  std::optional<TensorView> optional_view(const char* name, const warpgather_tensor* tensor);

  // For a result of that dtype, which may be null.
  template <class T>
  T* result(const char* name, T* data, DType dtype) const {
    check_alignment(name, data, dtype);
    return data;
  }

  // Sizes or runs a pass on `device`. Both take the core's context last.
  template <class Size, class Run>
  void pass(Device device, const Size& size, const Run& run) const {
    const auto in = [&](const auto& context) {
      if (needed_bytes_ == nullptr) return run(workspace(), context);
      *needed_bytes_ = size(context);
    };
    if (device.is_host()) return in(cpu_context());
#ifdef WARPGATHER_HAS_CUDA
    in(CudaContext{.stream = static_cast<CUstream_st*>(context_.stream),
                   .repeatable = context_.repeatable});
#else
    throw std::runtime_error("warpgather: a tensor is on CUDA, but this build is for the CPU only");
#endif
  }

  // These find an operator's functions by the namespace of its `Inputs`.
  template <class Inputs, class Outputs>
  void forward_pass(Device device, const Inputs& inputs, const Outputs& outputs) const {
    pass(
        device, [&](const auto& context) { return forward_workspace_bytes(inputs, context); },
        [&](Workspace memory, const auto& context) { forward(inputs, outputs, memory, context); });
  }

  template <class Inputs, class Gradients>
  void backward_pass(Device device, const Inputs& inputs, const warpgather_tensor* grad_output,
                     const Gradients& gradients) {
    pass(
        device,
        [&](const auto& context) { return backward_workspace_bytes(inputs, gradients, context); },
        [&](Workspace memory, const auto& context) {
          backward(inputs, view("grad_output", grad_output), gradients, memory, context);
        });
  }

 private:
  using Strides = std::array<int64_t, WARPGATHER_MAX_RANK>;
  static constexpr size_t kMostTensors = 8;

  void check_alignment(const char* name, const void* data, DType dtype) const;
  [[nodiscard]] CpuContext cpu_context() const;
  [[nodiscard]] Workspace workspace() const;

  Checker check_;
  warpgather_context context_{};
  size_t* needed_bytes_ = nullptr;
  std::array<Strides, kMostTensors> dense_strides_{};
  size_t tensors_ = 0;
};

template <class Body>
warpgather_status guarded(const char* op, const Body& body) noexcept {
  try {
    Call call(op);
    body(call);
    return WARPGATHER_OK;
  } catch (...) {
    return status_of_exception();
  }
}

}  // namespace warpgather::c
