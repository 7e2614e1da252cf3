// One call of the C interface: its structs as the core's views and contexts, and its exceptions as
// a status.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <optional>

#include "core/check.h"
#include "warpgather/c_api.h"

namespace warpgather::c {

// The size that a struct had in the first release.
template <class T>
inline constexpr size_t kFirstSize = sizeof(T);
template <>
inline constexpr size_t kFirstSize<warpgather_ms_deform_attn_args> =
    offsetof(warpgather_ms_deform_attn_args, reference_points);
template <>
inline constexpr size_t kFirstSize<warpgather_deformable_aggregation_args> =
    offsetof(warpgather_deformable_aggregation_args, adds_to_grad_features);
template <>
inline constexpr size_t kFirstSize<warpgather_max_pool2d_args> =
    offsetof(warpgather_max_pool2d_args, block_threads);

// Null, unless the Python package's tests have set it through bindings/torch/host.h.
extern const CudaOverrides* cuda_overrides;

// Views point into it, so it outlives them.
class Call {
 public:
  explicit Call(const char* op) : check(op) {}

  template <class T>
  T& required(const char* name, T* pointer) const {
    if (pointer == nullptr) check.fail(name, " must be given, but is null");
    return *pointer;
  }

  // For the structs that may grow. The fields that the caller's header lacks are zero.
  template <class T>
  T sized(const char* name, const T* pointer) const {
    // Not through the struct's type, which may be larger than the caller's object.
    size_t given = 0;
    std::memcpy(&given, &required(name, reinterpret_cast<const char*>(pointer)), sizeof given);
    if (given != kFirstSize<T>) check_size(name, pointer, given, sizeof(T));
    T whole{};
    std::memcpy(&whole, pointer, std::min(given, sizeof(T)));
    return whole;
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

// For the pairs whose default is not two zeros.
inline std::array<int64_t, 2> pair_or(const int64_t (&given)[2], std::array<int64_t, 2> otherwise) {
  return given[0] == 0 && given[1] == 0 ? otherwise : std::to_array(given);
}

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
