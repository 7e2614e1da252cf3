// Checked inputs, as the plain numbers and pointers that kernels take.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/check.h"
#include "core/geometry.h"
#include "sampling/samplers/any.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::ms_deform_attn {

// The value as it came. Strides are in bytes.
struct StridedValue {
  const std::byte* data;
  int64_t batch_stride;
  int64_t pixel_stride;
  int64_t head_stride;
  int64_t channel_stride;
};

// Of locations or weights, in elements. Queries count through the whole batch, and the numbers of
// one query and head are adjacent.
struct SampleStrides {
  int64_t query;
  int64_t head;

  bool operator==(const SampleStrides&) const = default;
};

// [batch * queries, levels, numbers], in the type that is computed in.
struct References {
  bool exist = false;  // Otherwise the locations are no offsets.
  const void* data = nullptr;
  int32_t levels = 0;   // 1 if all levels share a point.
  int32_t numbers = 0;  // 2 for points, 4 for boxes.
  float narrow_box_step = 0;
  double wide_box_step = 0;
  // If each query's offsets are followed by its weights, in one tensor, how many weights it has.
  uint32_t packed_weights = 0;

  [[nodiscard]] WARPGATHER_INLINE bool are_boxes() const { return numbers == 4; }

  // The part of a box's side that an offset of 1 covers.
  template <class Real>
  [[nodiscard]] WARPGATHER_INLINE Real box_step() const {
    if constexpr (sizeof(Real) == sizeof(float)) {
      return narrow_box_step;
    } else {
      return wide_box_step;
    }
  }
};

struct Problem {
  Checker check;
  Device device;
  int32_t batch;
  int32_t pixels;
  int32_t heads;
  int32_t channels;
  int32_t queries;
  int32_t levels;
  int32_t points;        // On the level that has the most.
  int32_t samples;       // For one query and head, on all levels.
  bool has_even_levels;  // All have as many points.

  StridedValue value;
  bool reads_in_place;  // Channels are adjacent, and the pixel stride has 31 bits.

  AnySampler sampler;
  bool softmax;
  DType value_dtype;
  DType locations_dtype;
  DType weights_dtype;
  int32_t location_bytes;  // Of one (x, y).
  int32_t weight_bytes;
  bool has_integer_locations;
  bool has_dense_samples;  // Or packed ones. Their gradients always are one of the two.
  bool has_aligned_pairs;  // Each (x, y) can be read at once.
  bool has_short_indices;  // Set by kernels that know that samples can be counted in 31 bits.
  const void* locations;
  const void* weights;
  SampleStrides location_strides;
  SampleStrides weight_strides;
  References references;
  Geometry geometry;

  // A query head is one (batch, query, head). It has `channels` outputs, and `samples` locations
  // and weights. A row is one head's channels of one pixel.
  [[nodiscard]] WARPGATHER_INLINE int64_t query_head(int64_t image, int64_t query,
                                                     int64_t head) const {
    return (image * queries + query) * heads + head;
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t query_heads() const {
    return int64_t{batch} * queries * heads;
  }
  // How many rows of the value a sample reads.
  [[nodiscard]] WARPGATHER_INLINE int taps() const { return sampler.taps(); }
  // Nothing is summed, so every result is zeros and no kernel runs.
  [[nodiscard]] bool is_empty() const {
    return query_heads() == 0 || samples == 0 || channels == 0;
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t value_elements() const {
    return int64_t{batch} * pixels * heads * channels;
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t reference_elements() const {
    return int64_t{batch} * queries * references.levels * references.numbers;
  }
  [[nodiscard]] WARPGATHER_INLINE const std::byte* head_values(int64_t image, int64_t head) const {
    return value.data + image * value.batch_stride + head * value.head_stride;
  }
  [[nodiscard]] std::array<int64_t, 3> output_shape() const {
    return {batch, queries, int64_t{heads} * channels};
  }
};

// Loops over a query head's samples and channels step past their end in 32 bits.
inline constexpr int64_t kMaxSamples = (int64_t{1} << 28) - 1;
// A pixel's address is one 32 x 32 -> 64-bit multiply-add, so its stride in bytes has 31 bits.
inline constexpr int64_t kMaxPixelStride = (int64_t{1} << 28) - 1;

struct SampleTensor {
  const TensorView& view;  // For its data and dtype.
  SampleStrides strides;
};

struct Samples {
  AnySampler sampler;
  int64_t queries;
  int64_t count;  // For one query and head.
  bool softmax;
  SampleTensor locations;
  SampleTensor weights;
};

// Of arguments that have been checked.
Problem problem_of(const Checker& check, const TensorView& value, const Geometry& geometry,
                   const Samples& samples, const References& references = {});

// `sampler` counts in place of the inputs' mode.
Problem checked_problem(const Checker& check, const Inputs& inputs, const AnySampler& sampler);
Problem checked_problem(const Inputs& inputs);

void check_grad_output(const Problem& problem, const TensorView& grad_output);
void check_gradients(const Problem& problem, const Gradients& gradients);

Result checked_output(const Problem& problem, void* output);
std::array<Result, 4> gradient_results(const Problem& problem, const Gradients& gradients);

WARPGATHER_INLINE bool wants_sample_gradients(const Gradients& gradients) {
  return gradients.locations != nullptr || gradients.weights != nullptr ||
         gradients.reference_points != nullptr;
}

// Room for what each sample adds to the gradient of its reference point, if that is wanted.
int64_t reference_term_bytes(const Problem& problem, const Gradients& gradients);

}  // namespace warpgather::ms_deform_attn
