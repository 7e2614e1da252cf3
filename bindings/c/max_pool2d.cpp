#include "warpgather/max_pool2d.h"

#include <algorithm>

#include "call.h"

namespace {

using namespace warpgather;
using namespace warpgather::max_pool2d;

constexpr const char* kName = "max_pool2d";

Pair pair_or(const int64_t (&given)[2], Pair otherwise) {
  return given[0] == 0 && given[1] == 0 ? otherwise : Pair{given[0], given[1]};
}

Window window_of(const warpgather_max_pool2d_options& options) {
  const Pair kernel_size = std::to_array(options.kernel_size);
  return {.kernel_size = kernel_size,
          .stride = pair_or(options.stride, kernel_size),
          .padding = std::to_array(options.padding),
          .dilation = pair_or(options.dilation, {1, 1}),
          .ceil_mode = options.ceil_mode};
}

Layout layout_of(const warpgather_max_pool2d_options& options) {
  return options.channels_last ? Layout::channels_last : Layout::channels_first;
}

Inputs inputs_of(c::Call& call, const warpgather_tensor* input,
                 const warpgather_max_pool2d_options* pointer) {
  const auto& options = call.required("options", pointer);
  return {.input = call.view("input", input, options.channels_last),
          .window = window_of(options),
          .layout = layout_of(options)};
}

template <class T>
T* checked_positions(const c::Call& call, T* positions, const Window& window) {
  return position_bytes(window) == 1 ? positions : call.result("positions", positions, DType::int32);
}

}  // namespace

warpgather_status warpgather_max_pool2d_output_sizes(const warpgather_tensor* input,
                                                     const warpgather_max_pool2d_options* options,
                                                     int64_t sizes[4], int64_t* position_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    const Inputs inputs = inputs_of(call, input, options);
    std::ranges::copy(output_shape(inputs), &call.required("sizes", sizes));
    if (position_bytes != nullptr) *position_bytes = max_pool2d::position_bytes(inputs.window);
  });
}

warpgather_status warpgather_max_pool2d_forward(const warpgather_tensor* input,
                                                const warpgather_max_pool2d_options* options,
                                                void* output, void* positions, int64_t* indices,
                                                const warpgather_context* context,
                                                size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Inputs inputs = inputs_of(call, input, options);
    const Outputs outputs{.output = call.result("output", output, inputs.input.dtype),
                          .positions = checked_positions(call, positions, inputs.window),
                          .indices = call.result("indices", indices, DType::int64)};
    call.forward_pass(inputs.input.device, inputs, outputs);
  });
}

warpgather_status warpgather_max_pool2d_backward(const warpgather_tensor* grad_output,
                                                 const void* positions, int64_t input_height,
                                                 int64_t input_width,
                                                 const warpgather_max_pool2d_options* options,
                                                 void* grad_input,
                                                 const warpgather_context* context,
                                                 size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Window window = window_of(call.required("options", options));
    const BackwardInputs inputs{
        .grad_output = call.view("grad_output", grad_output, options->channels_last),
        .positions = checked_positions(call, positions, window),
        .input_size = {input_height, input_width},
        .window = window,
        .layout = layout_of(*options)};
    void* gradient = call.result("grad_input", grad_input, inputs.grad_output.dtype);
    call.pass(
        inputs.grad_output.device,
        [&](const auto& core) { return backward_workspace_bytes(inputs, core); },
        [&](Workspace memory, const auto& core) { backward(inputs, gradient, memory, core); });
  });
}
