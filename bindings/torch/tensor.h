// Between PyTorch's tensors and the core's views. `op` and `name` are for error messages.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/tensor.h>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::binding {

using Tensor = torch::stable::Tensor;
using IntList = std::vector<int64_t>;

// Valid while the tensor is.
TensorView view_of(const char* op, const char* name, const Tensor& tensor);
std::optional<TensorView> view_of(const char* op, const char* name,
                                  const std::optional<Tensor>& tensor);

// The tensor itself, or a dense copy.
Tensor dense(const char* op, const Tensor& tensor);
std::optional<Tensor> dense(const char* op, const std::optional<Tensor>& tensor);

[[noreturn]] void fail_to_allocate(const char* op, size_t bytes, Device device);

// Dense and uninitialised.
Tensor allocate(const char* op, std::span<const int64_t> sizes, DType dtype, Device device);
// Likewise, with the axes in any order, and in types that the core has no name for.
Tensor allocate_strided(const char* op, std::span<const int64_t> sizes,
                        std::span<const int64_t> strides, torch::headeronly::ScalarType type,
                        Device device);

std::array<int64_t, 2> pair_of(const char* op, const char* name, const IntList& list);

// The one size of a shape that follows from the others.
inline constexpr int64_t kRest = -1;

// An integer argument that comes as a tensor, or as a flat list that is given a shape.
class IndexArgument {
 public:
  IndexArgument(const char* op, const char* name, const std::optional<Tensor>& tensor,
                const std::optional<IntList>& list, std::initializer_list<int64_t> list_shape);
  IndexArgument(const IndexArgument&) = delete;
  IndexArgument& operator=(const IndexArgument&) = delete;

  [[nodiscard]] const std::optional<TensorView>& view() const { return view_; }
  [[nodiscard]] const TensorView& required_view() const;

 private:
  const char* op_;
  const char* name_;
  std::array<int64_t, 3> sizes_{};
  std::array<int64_t, 3> strides_{};
  std::optional<TensorView> view_;
};

}  // namespace warpgather::binding
