#include "runtime.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <new>

namespace warpgather::onnxruntime {
namespace {

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

}  // namespace

void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

bool Attributes::succeeded(OrtStatus* status) const {
  if (status == nullptr) return true;
  api_.ReleaseStatus(status);
  return false;
}

std::optional<int64_t> Attributes::integer(const char* name) const {
  int64_t number = 0;
  if (!succeeded(api_.KernelInfoGetAttribute_int64(info_, name, &number))) return std::nullopt;
  return number;
}

std::optional<std::string> Attributes::text(const char* name) const {
  size_t bytes = 0;  // With the terminator.
  if (!succeeded(api_.KernelInfoGetAttribute_string(info_, name, nullptr, &bytes))) {
    return std::nullopt;
  }
  std::string text(bytes, '\0');
  check(api_, api_.KernelInfoGetAttribute_string(info_, name, text.data(), &bytes));
  text.pop_back();
  return text;
}

std::vector<int64_t> Attributes::integers(const char* name) const {
  size_t count = 0;
  if (!succeeded(api_.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count))) return {};
  std::vector<int64_t> numbers(count);
  check(api_, api_.KernelInfoGetAttributeArray_int64(info_, name, numbers.data(), &count));
  return numbers;
}

Call::Call(const OrtApi& api, OrtKernelContext* context, const char* op)
    : api_(api), context_(context), op_(op) {}

Call::~Call() {
  if (workspace_ != nullptr) allocator_->Free(allocator_, workspace_);
  if (allocator_ != nullptr) api_.ReleaseAllocator(allocator_);
}

DType Call::dtype_of(ONNXTensorElementDataType type, const char* name) const {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return DType::float16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16: return DType::bfloat16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return DType::float32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return DType::float64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return DType::int32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return DType::int64;
    default:
      throw std::invalid_argument(std::string(op_) + ": " + name +
                                  " must hold floats, int32 or int64, but has ONNX element type " +
                                  std::to_string(type));
  }
}

std::optional<TensorView> Call::optional_input(size_t index, const char* name) {
  size_t inputs = 0;
  check(api_, api_.KernelContext_GetInputCount(context_, &inputs));
  const OrtValue* tensor = nullptr;
  if (index < inputs) check(api_, api_.KernelContext_GetInput(context_, index, &tensor));
  if (tensor == nullptr) return std::nullopt;

  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.GetTensorTypeAndShape(tensor, &info));
  const Owned<OrtTensorTypeAndShapeInfo> owned(info, api_.ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  size_t rank = 0;
  check(api_, api_.GetTensorElementType(info, &type));
  check(api_, api_.GetDimensionsCount(info, &rank));
  const DType dtype = dtype_of(type, name);

  const std::span<int64_t> axes = axes_.emplace_back(2 * rank);
  const std::span<int64_t> sizes = axes.first(rank);
  const std::span<int64_t> strides = axes.last(rank);
  check(api_, api_.GetDimensions(info, sizes.data(), rank));
  // Unsigned, since the other axes of an empty tensor may have any product. The core refuses those.
  uint64_t stride = 1;
  for (size_t axis = rank; axis-- > 0;) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(tensor), &data));
  return TensorView{.data = data, .dtype = dtype, .device = {}, .sizes = sizes, .strides = strides};
}

TensorView Call::input(size_t index, const char* name) {
  const std::optional<TensorView> view = optional_input(index, name);
  if (!view) throw std::invalid_argument(std::string(op_) + ": " + name + " is missing");
  return *view;
}

void* Call::output(std::span<const int64_t> shape) {
  OrtValue* tensor = nullptr;
  void* data = nullptr;
  check(api_, api_.KernelContext_GetOutput(context_, 0, shape.data(), shape.size(), &tensor));
  check(api_, api_.GetTensorMutableData(tensor, &data));
  return data;
}

Workspace Call::workspace(size_t bytes) {
  OrtMemoryInfo* host = nullptr;
  check(api_, api_.CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &host));
  const Owned<OrtMemoryInfo> owned(host, api_.ReleaseMemoryInfo);
  check(api_, api_.KernelContext_GetAllocator(context_, host, &allocator_));
  check(api_, api_.AllocatorAlloc(allocator_, bytes, &workspace_));
  if (workspace_ == nullptr) throw std::bad_alloc();
  return {static_cast<std::byte*>(workspace_), bytes};
}

CpuContext Call::cpu_context(int threads) const {
  using Task = std::function<void(int)>;
  const auto on_session_threads = [this](int count, const Task& task) {
    const auto run = [](void* erased, size_t index) {
      (*static_cast<const Task*>(erased))(static_cast<int>(index));
    };
    check(api_, api_.KernelContext_ParallelFor(context_, run, count, 0, const_cast<Task*>(&task)));
  };
  return {.threads = threads, .parallel_for = on_session_threads};
}

}  // namespace warpgather::onnxruntime
