// The schemas of max pooling, and their glue for either backend.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>

#include <torch/csrc/stable/ops.h>

#include "passes.h"
#include "registration.h"
#include "warpgather/max_pool2d.h"

namespace warpgather::binding::max_pool2d {

namespace core = warpgather::max_pool2d;

using torch::headeronly::ScalarType;

inline constexpr const char* kOp = "max_pool2d";

inline core::Window window_of(const IntList& kernel_size, const IntList& stride,
                              const IntList& padding, const IntList& dilation, bool ceil_mode) {
  return {pair_of(kOp, "kernel_size", kernel_size), pair_of(kOp, "stride", stride),
          pair_of(kOp, "padding", padding), pair_of(kOp, "dilation", dilation), ceil_mode};
}

inline core::Layout layout_of(bool channels_last) {
  return channels_last ? core::Layout::channels_last : core::Layout::channels_first;
}

inline ScalarType position_type(const core::Window& window) {
  return core::position_bytes(window) == 1 ? ScalarType::Byte : ScalarType::Int;
}

// For four sizes.
inline core::Shape dense_strides(Shape shape, core::Layout layout) {
  const bool has_planes = layout == core::Layout::channels_first;
  core::Shape strides{};
  uint64_t stride = 1;  // It wraps around for sizes that the core refuses.
  for (const int axis : has_planes ? std::array{3, 2, 1, 0} : std::array{1, 3, 2, 0}) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

inline bool is_dense(const Tensor& tensor, core::Layout layout) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  if (sizes.size() != 4) return false;
  const core::Shape wanted = dense_strides({sizes.data(), sizes.size()}, layout);
  for (size_t axis = 0; axis < wanted.size(); ++axis) {
    if (sizes[axis] != 1 && strides[axis] != wanted[axis]) return false;
  }
  return true;
}

// One that is not wanted has no elements.
inline Tensor allocate_in(core::Layout layout, Shape shape, ScalarType type, Device device,
                          bool wanted = true) {
  constexpr std::array<int64_t, 1> kNoSize{0};
  constexpr std::array<int64_t, 1> kUnitStride{1};
  return wanted ? allocate_strided(kOp, shape, dense_strides(shape, layout), type, device)
                : allocate_strided(kOp, kNoSize, kUnitStride, type, device);
}

// `like` has the tensor's shape and device, and has been checked.
inline Tensor dense_copy(const Tensor& tensor, const TensorView& like, core::Layout layout) {
  Tensor copy = allocate_in(layout, like.sizes, tensor.scalar_type(), like.device);
  torch::stable::copy_(copy, tensor);
  return copy;
}

inline void check_positions(const Tensor& positions, const Tensor& grad_output,
                            const core::Window& window) {
  if (positions.scalar_type() != position_type(window) ||
      !std::ranges::equal(positions.sizes(), grad_output.sizes()) ||
      positions.device() != grad_output.device()) {
    throw std::invalid_argument(std::string(kOp) +
                                ": positions must be those that the forward pass kept: of type " +
                                torch::headeronly::toString(position_type(window)) +
                                ", with the shape and device of grad_output");
  }
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& input, const IntList& kernel_size,
                                           const IntList& stride, const IntList& padding,
                                           const IntList& dilation, bool ceil_mode,
                                           bool channels_last, bool wants_indices,
                                           bool keeps_positions, int64_t threads,
                                           int64_t tile_bytes) {
  core::Inputs inputs{.input = view_of(kOp, "input", input),
                      .window = window_of(kernel_size, stride, padding, dilation, ceil_mode),
                      .layout = layout_of(channels_last),
                      .launch = {threads, tile_bytes}};
  const Device device = inputs.input.device;
  std::optional<Tensor> copy;
  if (!is_dense(input, inputs.layout)) {
    output_shape(inputs);  // Checks the inputs before anything is copied.
    inputs.input =
        view_of(kOp, "input", copy.emplace(dense_copy(input, inputs.input, inputs.layout)));
  }

  const bool has_positions = keeps_positions || wants_indices;
  std::optional<std::tuple<Tensor, Tensor, Tensor>> results;
  run_forward<Backend>(kOp, inputs, device, [&](Shape shape) {
    const auto result = [&](ScalarType type, bool wanted) {
      return allocate_in(inputs.layout, shape, type, device, wanted);
    };
    const auto& [output, indices, positions] =
        results.emplace(result(input.scalar_type(), true), result(ScalarType::Long, wants_indices),
                        result(position_type(inputs.window), has_positions));
    return core::Outputs{
        .output = output.mutable_data_ptr(),
        .positions = has_positions ? positions.mutable_data_ptr() : nullptr,
        .indices = wants_indices ? static_cast<int64_t*>(indices.mutable_data_ptr()) : nullptr};
  });
  return take_results(results);
}

template <class Backend>
Tensor backward(const Tensor& grad_output, const Tensor& positions, int64_t height, int64_t width,
                const IntList& kernel_size, const IntList& stride, const IntList& padding,
                const IntList& dilation, bool ceil_mode, bool channels_last) {
  core::BackwardInputs inputs{
      .grad_output = view_of(kOp, "grad_output", grad_output),
      .input_size = {height, width},
      .window = window_of(kernel_size, stride, padding, dilation, ceil_mode),
      .layout = layout_of(channels_last)};
  const Device device = inputs.grad_output.device;
  const auto in_layout = [&](const Tensor& tensor) {
    if (is_dense(tensor, inputs.layout)) return tensor;
    input_shape(inputs);  // Checks the inputs before anything is copied.
    check_positions(positions, grad_output, inputs.window);
    return dense_copy(tensor, inputs.grad_output, inputs.layout);
  };
  const Tensor dense_grad_output = in_layout(grad_output);
  const Tensor dense_positions = in_layout(positions);
  inputs.grad_output = view_of(kOp, "grad_output", dense_grad_output);
  inputs.positions = dense_positions.const_data_ptr();

  std::optional<Tensor> grad_input;
  const auto allocate_gradient = [&](Shape shape) {
    check_positions(positions, grad_output, inputs.window);
    return grad_input.emplace(allocate_in(inputs.layout, shape, grad_output.scalar_type(), device))
        .mutable_data_ptr();
  };
  Backend backend(device);
  core::backward(inputs, allocator(kOp, backend, allocate_gradient), backend.context);
  return take_results(grad_input);
}

template <class Library>
void define(Library& library) {
  const std::string window =
      "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, "
      "bool channels_last";
  define_forward(library, kOp,
                 "(Tensor input, " + window +
                     ", bool wants_indices, bool keeps_positions, int threads=0, int tile_bytes=0)"
                     " -> (Tensor, Tensor, Tensor)");
  const std::string kept = "Tensor positions, SymInt height, SymInt width, " + window;
  library.def(("_max_pool2d_gradient(Tensor grad_output, " + kept + ") -> Tensor").c_str());
}

template <class Backend, class Library>
void implement(Library& library) {
  implement_forward<&forward<Backend>>(library, kOp);
  library.impl("_max_pool2d_gradient", with_runtime_errors<&backward<Backend>>);
}

}  // namespace warpgather::binding::max_pool2d
