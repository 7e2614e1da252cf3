#include "warpgather/lsh_attention.h"

#include "call.h"
#include "common/dtype.h"

namespace {

using namespace warpgather;
using namespace warpgather::lsh_attention;

constexpr const char* kName = "lsh_attention";

Inputs inputs_of(c::Call& call, const warpgather_lsh_attention_inputs* pointer,
                 const warpgather_tensor* sums = nullptr) {
  const auto& given = call.required("inputs", pointer);
  return {.query = call.view("query", &given.query),
          .key = call.view("key", &given.key),
          .value = call.view("value", &given.value),
          .masks = {.query = call.optional_view("query_mask", &given.query_mask),
                    .key = call.optional_view("key_mask", &given.key_mask)},
          .hashing = {.num_hashes = given.num_hashes,
                      .code_bits = given.code_bits,
                      .signs = call.view("signs", &given.signs)},
          .normalize = given.normalize,
          .sums = call.optional_view("sums", sums)};
}

}  // namespace

warpgather_status warpgather_lsh_attention_forward(const warpgather_lsh_attention_inputs* inputs,
                                                   void* output, void* sums,
                                                   const warpgather_context* context,
                                                   size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Inputs views = inputs_of(call, inputs);
    const Outputs outputs{.output = call.result("output", output, views.value.dtype),
                          .sums = call.result("sums", sums, real_dtype_for(views.value.dtype))};
    call.forward_pass(views.query.device, views, outputs);
  });
}

warpgather_status warpgather_lsh_attention_backward(
    const warpgather_lsh_attention_inputs* inputs, const warpgather_tensor* sums,
    const warpgather_tensor* grad_output, void* grad_query, void* grad_key, void* grad_value,
    const warpgather_context* context, size_t* needed_bytes) {
  return c::guarded(kName, [&](c::Call& call) {
    call.use(context, needed_bytes);
    const Inputs views = inputs_of(call, inputs, sums);
    const Gradients gradients{.query = call.result("grad_query", grad_query, views.query.dtype),
                              .key = call.result("grad_key", grad_key, views.key.dtype),
                              .value = call.result("grad_value", grad_value, views.value.dtype)};
    call.backward_pass(views.query.device, views, grad_output, gradients);
  });
}
