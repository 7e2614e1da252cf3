#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "warpgather/tensor.h"

namespace warpgather::testing {

// Owns exactly its elements' bytes, so that AddressSanitizer sees the smallest overrun.
class DenseTensor {
 public:
  DenseTensor(DType dtype, std::vector<int64_t> sizes)
      : dtype_(dtype), sizes_(std::move(sizes)), strides_(sizes_.size()) {
    for (size_t axis = sizes_.size(); axis-- > 0;) {
      strides_[axis] = count_;
      count_ *= sizes_[axis];
    }
    const bool is_wide = dtype == DType::float64 || dtype == DType::int64;
    bytes_.resize(count_ * (is_wide ? 8 : has_16_bits() ? 2 : 4));
  }

  [[nodiscard]] TensorView view(Device device = {}) const {
    return {bytes_.data(), dtype_, device, sizes_, strides_};
  }
  // The same dtype and shape, with every byte set to `filler`.
  [[nodiscard]] DenseTensor filled_twin(std::byte filler) const {
    DenseTensor twin = *this;
    twin.bytes_.assign(bytes_.size(), filler);
    return twin;
  }
  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] bool has_16_bits() const {
    return dtype_ == DType::float16 || dtype_ == DType::bfloat16;
  }
  void* data() { return bytes_.data(); }
  bool operator==(const DenseTensor&) const = default;

  template <class T>
  void set(int64_t index, T element) {
    std::memcpy(&bytes_[index * sizeof(T)], &element, sizeof(T));
  }

  template <class T>
  [[nodiscard]] T get(int64_t index) const {
    T element;
    std::memcpy(&element, &bytes_[index * sizeof(T)], sizeof(T));
    return element;
  }

 private:
  DType dtype_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  int64_t count_ = 1;
  std::vector<std::byte> bytes_;
};

}  // namespace warpgather::testing
