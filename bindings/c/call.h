// One call of the C interface: its structs as the core's views and contexts, and its exceptions as
// a status.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "common/check.h"
#include "warpgather/c_api.h"

namespace warpgather::c {

// Views point into it, so it outlives them.
class Call {
 public:
  explicit Call(const char* op) : check(op) {}

  template <class T>
  T& required(const char* name, T* pointer) const {
    if (pointer == nullptr) check.fail(name, " must be given, but is null");
    return *pointer;
  }

  // For the structs that may grow. None has yet; one that does must be read at its older sizes too.
  template <class T>
  const T& sized(const char* name, const T* pointer) const {
    check_size(name, pointer, required(name, pointer).struct_size, sizeof(T));
    return *pointer;
  }

  TensorView view(const char* name, const warpgather_tensor& tensor, bool channels_last = false);
  std::optional<TensorView> optional_view(const char* name, const warpgather_tensor& tensor);

  // For a result of that dtype, which may be null.
  template <class T>
  T* result(const char* name, T* data, DType dtype) const {
    check_alignment(name, data, dtype);
    return data;
  }

  [[nodiscard]] CpuContext cpu_context(const warpgather_context& context) const;

  const Checker check;

 private:
  struct Axes {
    std::array<int64_t, WARPGATHER_MAX_RANK> sizes;
    std::array<int64_t, WARPGATHER_MAX_RANK> dense_strides;
  };
  static constexpr size_t kMostTensors = 8;

  void check_size(const char* name, const void* data, size_t given, size_t known) const;
  void check_alignment(const char* name, const void* data, DType dtype) const;

  std::array<Axes, kMostTensors> axes_{};
  size_t tensors_ = 0;
};

// Only while an exception is being handled. Keeps its message for `warpgather_last_error`.
warpgather_status status_of_exception() noexcept;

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
