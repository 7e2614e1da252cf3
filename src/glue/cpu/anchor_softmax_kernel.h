// The interface to the kernel that is compiled per instruction set.
#pragma once

#include "cpu/isa.h"
#include "glue/anchor_softmax.h"

namespace warpgather::glue {

struct CpuKernels {
  // For the anchors from `first` up to `last`, counted through the batch.
  void (*softmax)(const AnchorSoftmax&, int64_t first, int64_t last);
};

template <Isa kIsa>
const CpuKernels& cpu_kernels();

template <>
const CpuKernels& cpu_kernels<Isa::baseline>();
template <>
const CpuKernels& cpu_kernels<Isa::avx2>();
template <>
const CpuKernels& cpu_kernels<Isa::avx512>();

}  // namespace warpgather::glue
