#include "call.h"

#include <algorithm>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>

#ifdef WARPGATHER_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include "core/dtype.h"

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

Device current_cuda_device() {
  Device device{0};
#ifdef WARPGATHER_HAS_CUDA
  cudaGetDevice(&device.ordinal);  // The core asks again, and explains a failure.
#endif
  return device;
}

}  // namespace

const CudaOverrides* cuda_overrides = nullptr;

warpgather_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    return failed(WARPGATHER_INVALID_ARGUMENT, error.what());
  } catch (const std::runtime_error& error) {
    return failed(WARPGATHER_CUDA_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return failed(WARPGATHER_OUT_OF_MEMORY, "warpgather: the host is out of memory");
  } catch (const std::exception& error) {
    return failed(WARPGATHER_INTERNAL_ERROR, error.what());
  }
}

TensorView Call::view(const char* name, const warpgather_tensor& tensor, bool channels_last) {
  using enum DType;
  constexpr std::array kDTypes{float16, bfloat16, float32, float64, int32, int64};
  if (tensor.dtype < WARPGATHER_FLOAT16 || tensor.dtype > WARPGATHER_INT64) {
    check.fail(
        name, " must have a dtype from WARPGATHER_FLOAT16 to WARPGATHER_INT64, but has ",
        tensor.dtype == WARPGATHER_ABSENT ? "WARPGATHER_ABSENT" : std::to_string(tensor.dtype));
  }
  if (tensor.rank < 0 || tensor.rank > WARPGATHER_MAX_RANK) {
    check.fail(name, " must have a rank from 0 to ", int{WARPGATHER_MAX_RANK}, ", but has ",
               tensor.rank);
  }
  if (tensor.device != WARPGATHER_DEVICE_CPU && tensor.device != WARPGATHER_DEVICE_CUDA) {
    check.fail(name, " must be on WARPGATHER_DEVICE_CPU or WARPGATHER_DEVICE_CUDA, but is on ",
               tensor.device);
  }
  const DType dtype = kDTypes.at(tensor.dtype - WARPGATHER_FLOAT16);
  check_alignment(name, tensor.data, dtype);
  Axes& axes = axes_.at(tensors_++);
  axes.sizes = std::to_array(tensor.sizes);
  const std::span<const int64_t> sizes(axes.sizes.data(), tensor.rank);
  int64_t* dense = axes.dense_strides.data();
  fill_dense_strides(sizes, channels_last, dense);
  return {.data = tensor.data,
          .dtype = dtype,
          .device = tensor.device == WARPGATHER_DEVICE_CUDA ? current_cuda_device() : Device{},
          .sizes = sizes,
          .strides = {tensor.strides == nullptr ? dense : tensor.strides, sizes.size()}};
}

std::optional<TensorView> Call::optional_view(const char* name, const warpgather_tensor& tensor) {
  if (tensor.dtype == WARPGATHER_ABSENT && tensor.data == nullptr) return std::nullopt;
  return view(name, tensor);
}

CpuContext Call::cpu_context(const warpgather_context& context) const {
  if (context.threads < 0) check.fail("threads must be at least 0, but got ", context.threads);
  CpuContext result{.threads = std::max(context.threads, 1), .parallel_for = {}};
  if (context.parallel_for == nullptr) return result;
  result.parallel_for = [&context](int count, const std::function<void(int)>& task) {
    const std::function<void(int)>* closure = &task;
    const warpgather_task run = [](void* pointer, int32_t index) {
      (**static_cast<decltype(closure)*>(pointer))(index);
    };
    context.parallel_for(context.pool, count, run, static_cast<void*>(&closure));
  };
  return result;
}

// A program that was built with a later header works, unless it sets a field of that header.
void Call::check_size(const char* name, const void* data, size_t given, size_t known) const {
  constexpr size_t kMostBytes = 4096;  // More is surely a field that was never set.
  if (given < known || given > kMostBytes) {
    check.fail(name, ".struct_size must be the struct's sizeof, ", known, ", but got ", given);
  }
  const auto* bytes = static_cast<const unsigned char*>(data);
  for (size_t offset = known; offset < given; ++offset) {
    if (bytes[offset] != 0) {
      check.fail(name, " must be zero beyond the ", known, " bytes that version ",
                 warpgather_version(), " knows, but byte ", offset, " is set");
    }
  }
}

void Call::check_alignment(const char* name, const void* data, DType dtype) const {
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(data) % size_of(dtype);
  if (misalignment != 0) {
    check.fail(name, " must be aligned to ", size_of(dtype), " bytes, but is ", misalignment,
               " bytes off");
  }
}

}  // namespace warpgather::c

const char* warpgather_last_error() {
  return warpgather::c::last_error.data();
}
