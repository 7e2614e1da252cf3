// ONNX Runtime's C interface in the core's terms: views, threads, a workspace and exceptions.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <onnxruntime_c_api.h>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::onnxruntime {

// The first with KernelContext_ParallelFor. Newer headers must not raise it.
inline constexpr uint32_t kApiVersion = 17;

// Throws what a call of ONNX Runtime reported, if anything.
void check(const OrtApi& api, OrtStatus* status);

// No exception may cross the C interface.
template <class Body>
OrtStatus* status_of(const OrtApi& api, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, error.what());
  }
}

// Each is empty if the node has no attribute of that name and type.
class Attributes {
 public:
  Attributes(const OrtApi& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  [[nodiscard]] std::optional<int64_t> integer(const char* name) const;
  [[nodiscard]] std::optional<std::string> text(const char* name) const;
  [[nodiscard]] std::vector<int64_t> integers(const char* name) const;

 private:
  [[nodiscard]] bool succeeded(OrtStatus* status) const;

  const OrtApi& api_;
  const OrtKernelInfo* info_;
};

// One run of one node. It owns the views' sizes and strides, and the workspace.
class Call {
 public:
  Call(const OrtApi& api, OrtKernelContext* context, const char* op);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  std::optional<TensorView> optional_input(size_t index, const char* name);
  TensorView input(size_t index, const char* name);
  void* output(std::span<const int64_t> shape);
  // From the session's arena. At most once.
  Workspace workspace(size_t bytes);
  // Runs tasks on the session's threads.
  [[nodiscard]] CpuContext cpu_context(int threads) const;

 private:
  [[nodiscard]] DType dtype_of(ONNXTensorElementDataType type, const char* name) const;

  const OrtApi& api_;
  OrtKernelContext* context_;
  const char* op_;
  std::vector<std::vector<int64_t>> axes_;
  OrtAllocator* allocator_ = nullptr;
  void* workspace_ = nullptr;
};

}  // namespace warpgather::onnxruntime
