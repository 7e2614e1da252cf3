// The weights of deformable aggregation, from logits: a softmax over all samples of an anchor, for
// each group, times a factor for each pair of point and camera.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather::glue {

// [images, anchors, points, cameras, scales, groups]. Strides are in elements.
struct SampleView {
  void* data;
  int64_t image;
  int64_t anchor;
  int64_t point;
  int64_t camera;
  int64_t scale;
  int64_t group;

  template <class T>
  [[nodiscard]] WARPGATHER_INLINE T* of_anchor(int64_t image_index, int64_t anchor_index) const {
    return static_cast<T*>(data) + image_index * image + anchor_index * anchor;
  }
};

// No size is 0, and an anchor has fewer than 2^28 samples.
struct AnchorSoftmax {
  SampleView logits;
  SampleView factors;      // Null if there are none. In the type that is computed in.
  SampleView grad_logits;  // Null for the forward pass.
  // Dense, in the type that is computed in: the result, or for the backward pass its gradient.
  void* weights;
  int64_t images;
  int64_t anchors;
  int64_t points;
  int64_t cameras;
  int64_t scales;
  int64_t groups;
  DType dtype;  // Of the logits.

  [[nodiscard]] WARPGATHER_INLINE int64_t samples() const { return points * cameras * scales; }
  [[nodiscard]] WARPGATHER_INLINE bool is_backward() const { return grad_logits.data != nullptr; }
};

void run(const AnchorSoftmax& softmax, const CpuContext& context);
void run(const AnchorSoftmax& softmax, const CudaContext& context);

}  // namespace warpgather::glue
