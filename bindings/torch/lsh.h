// The schemas of LSH attention and its primitives, and their glue for either backend.
#pragma once

#include <string>
#include <tuple>

#include "passes.h"
#include "registration.h"
#include "warpgather/lsh_attention.h"

namespace warpgather::binding::lsh {

namespace core = warpgather::lsh;

using OptionalTensor = std::optional<Tensor>;

inline constexpr const char* kAttention = "lsh_attention";

inline core::Masks masks_of(const char* op, const OptionalTensor& query_mask,
                            const OptionalTensor& key_mask) {
  return {.query = view_of(op, "query_mask", query_mask), .key = view_of(op, "key_mask", key_mask)};
}

template <class Backend>
std::tuple<Tensor, Tensor> hash(const Tensor& query, const Tensor& key,
                                const OptionalTensor& query_mask, const OptionalTensor& key_mask,
                                const Tensor& signs, int64_t num_hashes, int64_t code_bits) {
  constexpr const char* kOp = "fast_hash";
  const Tensor dense_signs = dense(kOp, signs);
  const core::HashInputs inputs{
      .query = view_of(kOp, "query", query),
      .key = view_of(kOp, "key", key),
      .masks = masks_of(kOp, query_mask, key_mask),
      .hashing = {num_hashes, code_bits, view_of(kOp, "signs", dense_signs)}};
  std::optional<std::tuple<Tensor, Tensor>> results;
  run_forward<Backend>(kOp, inputs, inputs.query.device, [&](Shape shape) {
    const std::array key_shape{shape[0], inputs.key.sizes[1], shape[2]};
    const auto& [query_codes, key_codes] =
        results.emplace(allocate(kOp, shape, DType::int32, inputs.query.device),
                        allocate(kOp, key_shape, DType::int32, inputs.query.device));
    return core::Codes{static_cast<int32_t*>(query_codes.mutable_data_ptr()),
                       static_cast<int32_t*>(key_codes.mutable_data_ptr())};
  });
  return take_results(results);
}

template <class Backend>
Tensor cumulation(const Tensor& query_codes, const Tensor& key_codes, const Tensor& value,
                  const OptionalTensor& query_weight, const OptionalTensor& key_weight,
                  const OptionalTensor& query_mask, const OptionalTensor& key_mask,
                  int64_t capacity) {
  const char* op = query_weight ? "weighted_cumulation" : "cumulation";
  const core::CumulationInputs inputs{.query_codes = view_of(op, "query_codes", query_codes),
                                      .key_codes = view_of(op, "key_codes", key_codes),
                                      .value = view_of(op, "value", value),
                                      .query_weight = view_of(op, "query_weight", query_weight),
                                      .key_weight = view_of(op, "key_weight", key_weight),
                                      .masks = masks_of(op, query_mask, key_mask),
                                      .capacity = capacity};
  return run_forward<Backend>(op, inputs, inputs.value);
}

// The signs must be dense.
inline lsh_attention::Inputs attention_inputs(const Tensor& query, const Tensor& key,
                                              const Tensor& value, const OptionalTensor& query_mask,
                                              const OptionalTensor& key_mask, const Tensor& signs,
                                              int64_t num_hashes, int64_t code_bits,
                                              bool normalize) {
  return {.query = view_of(kAttention, "query", query),
          .key = view_of(kAttention, "key", key),
          .value = view_of(kAttention, "value", value),
          .masks = masks_of(kAttention, query_mask, key_mask),
          .hashing = {num_hashes, code_bits, view_of(kAttention, "signs", signs)},
          .normalize = normalize,
          .sums = {}};
}

template <class Backend>
std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const OptionalTensor& query_mask, const OptionalTensor& key_mask,
                                   const Tensor& signs, int64_t num_hashes, int64_t code_bits,
                                   bool normalize, bool keeps_sums) {
  const Tensor dense_signs = dense(kAttention, signs);
  const auto inputs = attention_inputs(query, key, value, query_mask, key_mask, dense_signs,
                                       num_hashes, code_bits, normalize);
  std::optional<std::tuple<Tensor, Tensor>> results;
  run_forward<Backend>(kAttention, inputs, inputs.value.device, [&](Shape shape) {
    TensorView like = inputs.value;
    like.sizes = shape;
    lsh_attention::Outputs outputs;
    Tensor output = allocate_like(kAttention, like, true, outputs.output);
    if (like.dtype != DType::float64) like.dtype = DType::float32;
    results.emplace(std::move(output), allocate_like(kAttention, like, keeps_sums, outputs.sums));
    return outputs;
  });
  return take_results(results);
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& sums,
                                            const Tensor& query, const Tensor& key,
                                            const Tensor& value, const OptionalTensor& query_mask,
                                            const OptionalTensor& key_mask, const Tensor& signs,
                                            int64_t num_hashes, int64_t code_bits, bool normalize,
                                            bool wants_query, bool wants_key, bool wants_value,
                                            bool repeatable) {
  const Tensor dense_signs = dense(kAttention, signs);
  auto inputs = attention_inputs(query, key, value, query_mask, key_mask, dense_signs, num_hashes,
                                 code_bits, normalize);
  inputs.sums = view_of(kAttention, "sums", sums);
  const auto allocate_gradients = [&](lsh_attention::Gradients& gradients) {
    return std::tuple{allocate_like(kAttention, inputs.query, wants_query, gradients.query),
                      allocate_like(kAttention, inputs.key, wants_key, gradients.key),
                      allocate_like(kAttention, inputs.value, wants_value, gradients.value)};
  };
  return run_backward<Backend, lsh_attention::Gradients>(
      kAttention, inputs, inputs.query.device, grad_output, repeatable, allocate_gradients);
}

template <class Library>
void define(Library& library) {
  const std::string masks = "Tensor? query_mask, Tensor? key_mask";
  const std::string hashing = masks + ", Tensor signs, int num_hashes, int code_bits";
  const std::string inputs =
      "Tensor query, Tensor key, Tensor value, " + hashing + ", bool normalize";
  define_forward(library, kAttention, "(" + inputs + ", bool keeps_sums) -> (Tensor, Tensor)");
  for (const std::string& schema :
       {"lsh_hash(Tensor query, Tensor key, " + hashing + ") -> (Tensor, Tensor)",
        "lsh_cumulation(Tensor query_codes, Tensor key_codes, Tensor value, Tensor? query_weight, "
        "Tensor? key_weight, " +
            masks + ", int capacity) -> Tensor",
        "_lsh_attention_gradients(Tensor grad_output, Tensor sums, " + inputs +
            ", bool wants_query, bool wants_key, bool wants_value, bool repeatable)"
            " -> (Tensor, Tensor, Tensor)"}) {
    library.def(schema.c_str());
  }
}

template <class Backend, class Library>
void implement(Library& library) {
  library.impl("lsh_hash", with_runtime_errors<&hash<Backend>>);
  library.impl("lsh_cumulation", with_runtime_errors<&cumulation<Backend>>);
  implement_forward<&forward<Backend>>(library, kAttention);
  library.impl("_lsh_attention_gradients", with_runtime_errors<&backward<Backend>>);
}

}  // namespace warpgather::binding::lsh
