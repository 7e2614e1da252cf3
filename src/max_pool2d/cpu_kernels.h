// The border between the CPU engine and the kernels that are compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/arena.h"
#include "common/cpu/isa.h"
#include "common/dtype.h"
#include "max_pool2d/engine.h"

namespace warpgather::max_pool2d {

// Of the tensor that a pass writes, counted through all images.
struct RowRange {
  int64_t first;
  int64_t last;
};

// A worker's memory. Its ring holds a row of results for each row of the input under one window.
// All elements are as wide as the type that is computed in, and rows have room for a last vector.
struct Scratch {
  static constexpr int kMostLanes = 16;

  WARPGATHER_INLINE Scratch(const Problem& problem, Arena& arena) {
    while (ring_rows < smaller(problem.y.extent(), problem.y.inputs)) ring_rows *= 2;
    const int64_t longest =
        problem.input_row() > problem.output_row() ? problem.input_row() : problem.output_row();
    pitch = round_up(longest + kMostLanes - 1, kMostLanes);
    const int64_t row_bytes = pitch * size_of(real_dtype_for(problem.dtype));
    ring = arena.take<std::byte>(ring_rows * row_bytes);
    position_ring = arena.take<std::byte>(ring_rows * row_bytes);
    ring_contents = arena.take<int64_t>(ring_rows);
    for (void*& row : rows) row = arena.take<std::byte>(row_bytes);
  }

  int64_t ring_rows = 1;  // A power of two.
  int64_t pitch;
  void* ring;
  void* position_ring;
  int64_t* ring_contents;
  void* rows[4];
};

struct CpuMaximaKernel {
  void (*run)(const Problem&, const ForwardData&, RowRange, const Scratch&);
};

struct CpuGradientKernel {
  void (*run)(const Problem&, const BackwardData&, RowRange, const Scratch&);
};

// Defined by the file that has that kernel.
template <class Kernel, Isa kIsa>
const Kernel& cpu_kernels();

}  // namespace warpgather::max_pool2d
