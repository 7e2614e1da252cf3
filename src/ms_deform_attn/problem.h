// Checked inputs, as the plain numbers and pointers that kernels take.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/check.h"
#include "common/geometry.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::ms_deform_attn {

inline constexpr Checker kCheck("ms_deform_attn");

struct Problem {
  int32_t batch;
  int32_t pixels;
  int32_t heads;
  int32_t channels;
  int32_t queries;
  int32_t levels;
  int32_t points;
  int32_t samples;  // For one query and head: levels * points.

  const std::byte* value;
  int64_t batch_stride;  // The value's strides, in bytes. Its channels are adjacent.
  int64_t head_stride;
  int32_t pixel_stride;

  DType value_dtype;
  DType locations_dtype;
  DType weights_dtype;
  bool has_plain_samples;  // The usual case: neither has 16 bits, and (x, y) pairs are aligned.
  const void* locations;
  const void* weights;
  Geometry geometry;

  // A row is one (batch, query, head): `channels` outputs, `samples` locations and weights.
  [[nodiscard]] WARPGATHER_INLINE int64_t row(int64_t image, int64_t query, int64_t head) const {
    return (image * queries + query) * heads + head;
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t rows() const { return int64_t{batch} * queries * heads; }
  // Nothing is summed, so every result is zeros and no kernel runs.
  [[nodiscard]] bool is_empty() const { return rows() == 0 || samples == 0 || channels == 0; }
  [[nodiscard]] WARPGATHER_INLINE int64_t value_elements() const {
    return int64_t{batch} * pixels * heads * channels;
  }
  [[nodiscard]] WARPGATHER_INLINE const std::byte* head_values(int64_t image, int64_t head) const {
    return value + image * batch_stride + head * head_stride;
  }
};

Problem checked_problem(const Inputs& inputs);

template <class Context>
Problem checked_problem(const Inputs& inputs, const Context& context) {
  const Problem problem = checked_problem(inputs);
  kCheck.runs_on({"value", inputs.value}, context);
  return problem;
}

void check_grad_output(const Inputs& inputs, const Problem& problem, const TensorView& grad_output);

// The memory that a call fills; no bytes for a gradient that is not wanted.
struct Result {
  void* data;
  int64_t bytes;
};

Result checked_output(const Problem& problem, void* output);
std::array<Result, 3> gradient_results(const Problem& problem, const Gradients& gradients);

inline bool wants_sample_gradients(const Gradients& gradients) {
  return gradients.locations != nullptr || gradients.weights != nullptr;
}

}  // namespace warpgather::ms_deform_attn
