// The interface to the kernel that is compiled per instruction set.
#pragma once

#include "cpu/isa.h"
#include "glue/anchor_softmax.h"

namespace warpgather::glue {

// For the anchors from `first` up to `last`, counted through the batch.
template <Isa kIsa>
void softmax_anchors(const AnchorSoftmax& softmax, int64_t first, int64_t last);

template <>
void softmax_anchors<Isa::baseline>(const AnchorSoftmax&, int64_t first, int64_t last);
template <>
void softmax_anchors<Isa::avx2>(const AnchorSoftmax&, int64_t first, int64_t last);
template <>
void softmax_anchors<Isa::avx512>(const AnchorSoftmax&, int64_t first, int64_t last);

}  // namespace warpgather::glue
