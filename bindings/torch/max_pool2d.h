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

inline core::Pair pair_of(const char* name, const IntList& list) {
  if (list.size() != 2) {
    throw std::invalid_argument(std::string(kOp) + ": " + name + " must have 2 numbers, but has " +
                                std::to_string(list.size()));
  }
  return {list[0], list[1]};
}

inline core::Window window_of(const IntList& kernel_size, const IntList& stride,
                              const IntList& padding, const IntList& dilation, bool ceil_mode) {
  return {pair_of("kernel_size", kernel_size), pair_of("stride", stride),
          pair_of("padding", padding), pair_of("dilation", dilation), ceil_mode};
}

inline core::Layout layout_of(bool channels_last) {
  return channels_last ? core::Layout::channels_last : core::Layout::channels_first;
}

inline ScalarType position_type(const core::Window& window) {
  return core::position_bytes(window) == 1 ? ScalarType::Byte : ScalarType::Int;
}

// Makes tensors that are dense in one shape and layout.
class Frame {
 public:
  Frame(const core::Shape& shape, core::Layout layout, Device device)
      : shape_(shape), device_(device) {
    const bool has_planes = layout == core::Layout::channels_first;
    int64_t stride = 1;
    for (const int axis : has_planes ? std::array{3, 2, 1, 0} : std::array{1, 3, 2, 0}) {
      strides_[axis] = stride;
      stride *= std::max<int64_t>(shape[axis], 1);
    }
  }

  // One that is not wanted has no elements.
  [[nodiscard]] Tensor allocate(ScalarType type, bool wanted = true) const {
    constexpr std::array<int64_t, 1> kNoSize{0};
    constexpr std::array<int64_t, 1> kUnitStride{1};
    return wanted ? allocate_strided(kOp, shape_, strides_, type, device_)
                  : allocate_strided(kOp, kNoSize, kUnitStride, type, device_);
  }

  // A tensor of this shape itself, or a copy.
  [[nodiscard]] Tensor dense(const Tensor& tensor) const {
    const auto strides = tensor.strides();
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      if (shape_[axis] == 1 || strides[axis] == strides_[axis]) continue;
      Tensor copy = allocate(tensor.scalar_type());
      torch::stable::copy_(copy, tensor);
      return copy;
    }
    return tensor;
  }

 private:
  core::Shape shape_;
  core::Shape strides_{};
  Device device_;
};

// The view has been checked.
inline core::Shape shape_of(const TensorView& view) {
  return {view.sizes[0], view.sizes[1], view.sizes[2], view.sizes[3]};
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
  const Frame frame(output_shape(inputs), inputs.layout, device);
  const Tensor dense_input = Frame(shape_of(inputs.input), inputs.layout, device).dense(input);
  inputs.input = view_of(kOp, "input", dense_input);

  const bool has_positions = keeps_positions || wants_indices;
  const Tensor output = frame.allocate(input.scalar_type());
  const Tensor indices = frame.allocate(ScalarType::Long, wants_indices);
  const Tensor positions = frame.allocate(position_type(inputs.window), has_positions);
  fill_outputs<Backend>(
      kOp, inputs, device,
      core::Outputs{
          .output = output.mutable_data_ptr(),
          .positions = has_positions ? positions.mutable_data_ptr() : nullptr,
          .indices = wants_indices ? static_cast<int64_t*>(indices.mutable_data_ptr()) : nullptr});
  return {output, indices, positions};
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
  const Frame input_frame(input_shape(inputs), inputs.layout, device);
  if (positions.scalar_type() != position_type(inputs.window) ||
      !std::ranges::equal(positions.sizes(), grad_output.sizes()) ||
      positions.device() != grad_output.device()) {
    throw std::invalid_argument(std::string(kOp) +
                                ": positions must be those that the forward pass kept: of type " +
                                torch::headeronly::toString(position_type(inputs.window)) +
                                ", with the shape and device of grad_output");
  }
  const Frame frame(shape_of(inputs.grad_output), inputs.layout, device);
  const Tensor dense_grad_output = frame.dense(grad_output);
  const Tensor dense_positions = frame.dense(positions);
  inputs.grad_output = view_of(kOp, "grad_output", dense_grad_output);
  inputs.positions = dense_positions.const_data_ptr();

  Tensor grad_input = input_frame.allocate(grad_output.scalar_type());
  Backend backend(device);
  core::backward(inputs, grad_input.mutable_data_ptr(),
                 backend.workspace(kOp, backward_workspace_bytes(inputs, backend.context)),
                 backend.context);
  return grad_input;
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
