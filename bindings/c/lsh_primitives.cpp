#include "passes.h"
#include "warpgather/lsh.h"

namespace warpgather::c {
namespace {

lsh::Masks masks_of(Call& call, const auto& args) {
  return {.query = call.optional_view("query_mask", args.query_mask),
          .key = call.optional_view("key_mask", args.key_mask)};
}

struct Hash {
  using Args = warpgather_lsh_hash_args;
  using Inputs = lsh::HashInputs;
  static constexpr const char* kName = "fast_hash";

  static const TensorView& table(const Inputs& inputs) { return inputs.query; }

  static Inputs inputs(Call& call, const Args& args) {
    return {.query = call.view("query", args.query),
            .key = call.view("key", args.key),
            .masks = masks_of(call, args),
            .hashing = {args.num_hashes, args.code_bits, call.view("signs", args.signs)}};
  }

  static lsh::Codes outputs(const Call& call, const Args& args, const Inputs& /*inputs*/) {
    return {.query = call.result("query_codes", args.query_codes, DType::int32),
            .key = call.result("key_codes", args.key_codes, DType::int32)};
  }
};

struct Cumulation {
  using Args = warpgather_lsh_cumulation_args;
  using Inputs = lsh::CumulationInputs;
  static constexpr const char* kName = "cumulation";

  static const TensorView& table(const Inputs& inputs) { return inputs.value; }

  static Inputs inputs(Call& call, const Args& args) {
    return {.query_codes = call.view("query_codes", args.query_codes),
            .key_codes = call.view("key_codes", args.key_codes),
            .value = call.view("value", args.value),
            .query_weight = call.optional_view("query_weight", args.query_weight),
            .key_weight = call.optional_view("key_weight", args.key_weight),
            .masks = masks_of(call, args),
            .capacity = args.capacity};
  }

  static void* outputs(const Call& call, const Args& args, const Inputs& inputs) {
    return call.result("output", args.output, inputs.value.dtype);
  }
};

}  // namespace
}  // namespace warpgather::c

using namespace warpgather::c;

warpgather_status warpgather_lsh_hash(const warpgather_lsh_hash_args* args,
                                      const warpgather_context* context, size_t* needed_bytes) {
  return forward_pass<Hash>(args, context, needed_bytes);
}

warpgather_status warpgather_lsh_cumulation(const warpgather_lsh_cumulation_args* args,
                                            const warpgather_context* context,
                                            size_t* needed_bytes) {
  return forward_pass<Cumulation>(args, context, needed_bytes);
}
