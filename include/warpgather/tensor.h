#pragma once

#include <cstdint>
#include <span>

namespace warpgather {

enum class DType : uint8_t { float16, bfloat16, float32, float64, int32, int64 };

/// Where memory lives: on the host, or on the CUDA device with that ordinal.
struct Device {
  static constexpr int kHost = -1;
  int ordinal = kHost;

  [[nodiscard]] bool is_host() const { return ordinal == kHost; }
  bool operator==(const Device&) const = default;
};

/// A borrowed input. The data, sizes and strides all stay the caller's.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;  ///< In elements, one for each size.
};

}  // namespace warpgather
