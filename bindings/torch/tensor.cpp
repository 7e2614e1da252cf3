#include "tensor.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include <torch/csrc/stable/ops.h>

#include "host.h"

namespace warpgather::binding {
namespace {

using torch::headeronly::ScalarType;

constexpr int kMaxAxes = 8;

// PyTorch's codes for the dtypes, in the order of DType.
const std::array<int32_t, 6>& dtype_codes() {
  static const std::array codes{aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                aoti_torch_dtype_int32(),   aoti_torch_dtype_int64()};
  return codes;
}

[[noreturn]] void reject(const char* op, const char* name, const std::string& complaint) {
  throw std::invalid_argument(std::string(op) + ": " + name + " " + complaint);
}

DType dtype_of(const char* op, const char* name, const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  const auto& codes = dtype_codes();
  const auto* found = std::find(codes.begin(), codes.end(), code);
  if (found == codes.end()) {
    reject(op, name,
           std::string("must be float16, bfloat16, float32 or float64 if it is data, and int32 or "
                       "int64 if it is geometry, but got ") +
               torch::headeronly::toString(static_cast<ScalarType>(code)));
  }
  return static_cast<DType>(found - codes.begin());
}

Device device_of(const char* op, const char* name, const Tensor& tensor) {
  if (tensor.is_cuda()) return {.ordinal = tensor.get_device_index()};
  if (!tensor.is_cpu()) reject(op, name, "must be on cpu or cuda, but is on another device");
  return {};
}

// Empty axes count as 1.
template <size_t kMostAxes>
void fill_dense_strides(std::span<const int64_t> sizes, std::array<int64_t, kMostAxes>& strides) {
  int64_t stride = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    strides.at(axis) = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
}

}  // namespace

TensorView view_of(const char* op, const char* name, const Tensor& tensor) {
  const DType dtype = dtype_of(op, name, tensor);
  const Device device = device_of(op, name, tensor);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  return {.data = tensor.const_data_ptr(),
          .dtype = dtype,
          .device = device,
          .sizes = {sizes.data(), sizes.size()},
          .strides = {strides.data(), strides.size()}};
}

std::optional<TensorView> view_of(const char* op, const char* name,
                                  const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(view_of(op, name, *tensor)) : std::nullopt;
}

Tensor dense(const char* op, const Tensor& tensor) {
  // The core refuses more than these by name, where a copy would only run out of memory.
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  if (tensor.is_contiguous() || tensor.numel() > kMaxElements || tensor.dim() > kMaxAxes) {
    return tensor;
  }
  // Not torch::stable::contiguous, whose error would not say that memory ran out.
  const std::span<const int64_t> sizes(tensor.sizes().data(), tensor.dim());
  std::array<int64_t, kMaxAxes> strides{};
  fill_dense_strides(sizes, strides);
  Tensor copy =
      allocate_strided(op, sizes, strides, tensor.scalar_type(), device_of(op, "a tensor", tensor));
  torch::stable::copy_(copy, tensor);
  return copy;
}

std::optional<Tensor> dense(const char* op, const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(dense(op, *tensor)) : std::nullopt;
}

// The stable ABI keeps the cause to itself. Tools that shrink the batch look for PyTorch's words,
// and the Python package does too, to raise PyTorch's type.
void fail_to_allocate(const char* op, size_t bytes, Device device) {
  throw std::runtime_error(
      std::string(op) + (device.is_host() ? ": CPU" : ": CUDA") +
      " out of memory. Could not allocate " + std::to_string(bytes) + " bytes" +
      (device.is_host() ? " (DefaultCPUAllocator: can't allocate memory)" : ""));
}

Tensor allocate(const char* op, std::span<const int64_t> sizes, DType dtype, Device device) {
  std::array<int64_t, kMaxAxes> strides{};
  fill_dense_strides(sizes, strides);
  const auto type = static_cast<ScalarType>(dtype_codes().at(static_cast<size_t>(dtype)));
  return allocate_strided(op, sizes, strides, type, device);
}

Tensor allocate_strided(const char* op, std::span<const int64_t> sizes,
                        std::span<const int64_t> strides, ScalarType type, Device device) {
  const auto code = static_cast<int32_t>(type);
  size_t bytes = aoti_torch_dtype_element_size(code);
  for (const int64_t size : sizes) bytes *= size;

  // Straight to the allocator: torch::stable::empty looks its operator up by name at every call.
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(
          static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(), code,
          device.is_host() ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(),
          device.ordinal, &handle) != AOTI_TORCH_SUCCESS) {
    fail_to_allocate(op, bytes, device);
  }
  Tensor tensor(handle);
  if (device.is_host()) warpgather_host_ask_for_huge_pages(tensor.mutable_data_ptr(), bytes);
  return tensor;
}

std::array<int64_t, 2> pair_of(const char* op, const char* name, const IntList& list) {
  if (list.size() != 2) {
    throw std::invalid_argument(std::string(op) + ": " + name + " must have 2 numbers, but has " +
                                std::to_string(list.size()));
  }
  return {list[0], list[1]};
}

IndexArgument::IndexArgument(const char* op, const char* name, const std::optional<Tensor>& tensor,
                             const std::optional<IntList>& list,
                             std::initializer_list<int64_t> list_shape)
    : op_(op), name_(name) {
  if (tensor && list) reject(op, name, "must come as a tensor or as a list, but came as both");
  view_ = view_of(op, name, tensor);
  if (!list) return;
  const auto count = static_cast<int64_t>(list->size());
  int64_t multiple = 1;
  for (const int64_t size : list_shape) multiple *= size == kRest ? 1 : size;
  const int64_t rest = count / std::max<int64_t>(multiple, 1);
  if (rest * multiple != count) {
    reject(op, name,
           "must have a multiple of " + std::to_string(multiple) + " numbers, but has " +
               std::to_string(count));
  }
  const size_t rank = list_shape.size();
  std::ranges::replace_copy(list_shape, sizes_.begin(), kRest, rest);
  fill_dense_strides({sizes_.data(), rank}, strides_);
  view_ = TensorView{.data = list->data(),
                     .dtype = DType::int64,
                     .device = {},
                     .sizes = {sizes_.data(), rank},
                     .strides = {strides_.data(), rank}};
}

const TensorView& IndexArgument::required_view() const {
  if (!view_) reject(op_, name_, "must be a tensor or a list, but got None");
  return *view_;
}

}  // namespace warpgather::binding
