#include "call.h"

#include <algorithm>
#include <cstdio>
#include <new>
#include <string>

#include "common/dtype.h"

namespace warpgather::c {
namespace {

// Of a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 1024> last_error{};

warpgather_status failed(warpgather_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

// They wrap around for sizes that the core then refuses.
void fill_dense_strides(std::span<const int64_t> sizes, bool channels_last, int64_t* strides) {
  constexpr std::array<size_t, 4> kChannelsLast{0, 2, 3, 1};
  uint64_t stride = 1;
  for (size_t place = sizes.size(); place-- > 0;) {
    const size_t axis = channels_last && sizes.size() == 4 ? kChannelsLast.at(place) : place;
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(sizes[axis]);
  }
}

}  // namespace

warpgather_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    return failed(WARPGATHER_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return failed(WARPGATHER_OUT_OF_MEMORY, "warpgather: the host is out of memory");
  } catch (const std::exception& error) {
    return failed(WARPGATHER_CUDA_ERROR, error.what());
  }
}

void Call::use(const warpgather_context* context, size_t* needed_bytes) {
  context_ = required("context", context);
  needed_bytes_ = needed_bytes;
  if (context_.threads < 0) check_.fail("threads must be at least 0, but got ", context_.threads);
  if (context_.cuda_device < 0) {
    check_.fail("cuda_device must be at least 0, but got ", context_.cuda_device);
  }
}

TensorView Call::view(const char* name, const warpgather_tensor* tensor, bool channels_last) {
  using enum DType;
  constexpr std::array kDTypes{float16, bfloat16, float32, float64, int32, int64};
  const int32_t code = required(name, tensor).dtype;
  if (code < WARPGATHER_FLOAT16 || code > WARPGATHER_INT64) {
    check_.fail(name, " must have a dtype from WARPGATHER_FLOAT16 to WARPGATHER_INT64, but has ",
                code == WARPGATHER_ABSENT ? "WARPGATHER_ABSENT" : std::to_string(code));
  }
  if (tensor->rank < 0 || tensor->rank > WARPGATHER_MAX_RANK) {
    check_.fail(name, " must have a rank from 0 to ", int{WARPGATHER_MAX_RANK}, ", but has ",
                tensor->rank);
  }
  const DType dtype = kDTypes.at(code - WARPGATHER_FLOAT16);
  check_alignment(name, tensor->data, dtype);
  const std::span<const int64_t> sizes(tensor->sizes, tensor->rank);
  int64_t* dense = dense_strides_.at(tensors_++).data();
  fill_dense_strides(sizes, channels_last, dense);
  return {.data = tensor->data,
          .dtype = dtype,
          .device = {tensor->on_cuda ? context_.cuda_device : Device::kHost},
          .sizes = sizes,
          .strides = {tensor->strides == nullptr ? dense : tensor->strides, sizes.size()}};
}

std::optional<TensorView> Call::optional_view(const char* name, const warpgather_tensor* tensor) {
  const bool is_absent =
      tensor == nullptr || (tensor->dtype == WARPGATHER_ABSENT && tensor->data == nullptr);
  return is_absent ? std::nullopt : std::optional(view(name, tensor));
}

void Call::check_alignment(const char* name, const void* data, DType dtype) const {
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(data) % size_of(dtype);
  if (misalignment != 0) {
    check_.fail(name, " must be aligned to ", size_of(dtype), " bytes, but is ", misalignment,
                " bytes off");
  }
}

CpuContext Call::cpu_context() const {
  CpuContext context{.threads = std::max(context_.threads, 1), .parallel_for = {}};
  if (context_.parallel_for == nullptr) return context;
  context.parallel_for = [this](int count, const std::function<void(int)>& task) {
    const std::function<void(int)>* closure = &task;
    const warpgather_task run = [](void* pointer, int32_t index) {
      (**static_cast<decltype(closure)*>(pointer))(index);
    };
    context_.parallel_for(context_.pool, count, run, static_cast<void*>(&closure));
  };
  return context;
}

Workspace Call::workspace() const {
  return {static_cast<std::byte*>(context_.workspace), context_.workspace_bytes};
}

}  // namespace warpgather::c

const char* warpgather_last_error() {
  return warpgather::c::last_error.data();
}
