#include "warpgather/max_pool2d.h"

#include <algorithm>

#include "passes.h"

namespace warpgather::c {
namespace {

using namespace max_pool2d;
using Args = warpgather_max_pool2d_args;

void* checked_positions(const Call& call, const Args& args, const Window& window) {
  if (position_bytes(window) == 1) return args.positions;
  return call.result("positions", args.positions, DType::int32);
}

struct MaxPool2d {
  static constexpr const char* kName = "max_pool2d";

  static const TensorView& table(const Inputs& inputs) { return inputs.input; }

  static Inputs inputs(Call& call, const Args& args) {
    const Pair kernel_size = std::to_array(args.kernel_size);
    return {.input = call.view("input", args.input, args.channels_last != 0),
            .window = {.kernel_size = kernel_size,
                       .stride = pair_or(args.stride, kernel_size),
                       .padding = std::to_array(args.padding),
                       .dilation = pair_or(args.dilation, {1, 1}),
                       .ceil_mode = args.ceil_mode != 0},
            .layout = args.channels_last != 0 ? Layout::channels_last : Layout::channels_first,
            .launch = {args.block_threads, args.tile_bytes}};
  }

  static Outputs outputs(const Call& call, const Args& args, const Inputs& inputs) {
    return {.output = call.result("output", args.output, inputs.input.dtype),
            .positions = checked_positions(call, args, inputs.window),
            .indices = call.result("indices", args.indices, DType::int64)};
  }
};

Shape output_shape_without_data(Inputs inputs) {
  static constexpr double kNeverRead = 0;
  inputs.input.data = &kNeverRead;
  return output_shape(inputs);
}

// The core takes the gradient's sizes and dtype from `grad_output`, and the caller from the input.
BackwardInputs backward_inputs(Call& call, const Args& args) {
  const Inputs inputs = MaxPool2d::inputs(call, args);
  const Shape shape = output_shape_without_data(inputs);
  const TensorView grad_output =
      call.view("grad_output", args.grad_output, args.channels_last != 0);
  const Checker check(MaxPool2d::kName, "input");
  const Argument argument{"grad_output", grad_output};
  check.shape(
      argument,
      {{"batch", shape[0]}, {"channels", shape[1]}, {"height", shape[2]}, {"width", shape[3]}});
  check.dtype(argument, {inputs.input.dtype}, " like ");
  check.same_device(argument, inputs.input.device);
  return {.grad_output = grad_output,
          .positions = checked_positions(call, args, inputs.window),
          .input_size = {inputs.input.sizes[2], inputs.input.sizes[3]},
          .window = inputs.window,
          .layout = inputs.layout};
}

}  // namespace
}  // namespace warpgather::c

using namespace warpgather;
using namespace warpgather::c;

warpgather_status warpgather_max_pool2d_output_sizes(const warpgather_max_pool2d_args* args,
                                                     int64_t sizes[4], size_t* position_bytes) {
  return guarded(MaxPool2d::kName, [&](Call& call) {
    const Inputs inputs = MaxPool2d::inputs(call, call.sized("args", args));
    std::ranges::copy(output_shape_without_data(inputs), &call.required("sizes", sizes));
    if (position_bytes != nullptr) *position_bytes = max_pool2d::position_bytes(inputs.window);
  });
}

warpgather_status warpgather_max_pool2d_forward(const warpgather_max_pool2d_args* args,
                                                const warpgather_context* context,
                                                size_t* needed_bytes) {
  return forward_pass<MaxPool2d>(args, context, needed_bytes);
}

warpgather_status warpgather_max_pool2d_backward(const warpgather_max_pool2d_args* args,
                                                 const warpgather_context* context,
                                                 size_t* needed_bytes) {
  return guarded(MaxPool2d::kName, [&](Call& call) {
    const Args given = call.sized("args", args);
    const BackwardInputs inputs = backward_inputs(call, given);
    void* gradient = call.result("grad_input", given.grad_input, inputs.grad_output.dtype);
    size_or_run(
        call, inputs.grad_output.device, context, needed_bytes,
        [&](const auto& core) { return backward_workspace_bytes(inputs, core); },
        [&](Workspace memory, const auto& core) { backward(inputs, gradient, memory, core); });
  });
}
