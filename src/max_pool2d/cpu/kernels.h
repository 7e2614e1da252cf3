// The interface between the CPU engine and the kernels that are compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arena.h"
#include "core/dtype.h"
#include "cpu/isa.h"
#include "max_pool2d/engine.h"

namespace warpgather::max_pool2d {

// Of the tensor that a pass writes, counted through all images.
struct RowRange {
  int64_t first;
  int64_t last;
};

inline constexpr int kMostLanes = 16;

// For the gradients of `kPlanes` small planes. Its pointers are null for other problems.
struct PlaneScratch {
  static constexpr int kPlanes = 4;
  static constexpr int64_t kMostPixels = 4096;

  WARPGATHER_INLINE PlaneScratch(const Problem& problem, Arena& arena) {
    const int64_t inputs = int64_t{problem.y.inputs} * problem.x.inputs;
    if (problem.channels > 1 || problem.images < kPlanes || inputs > kMostPixels) return;
    pitch = round_up(int64_t{problem.y.outputs} * problem.x.outputs, kMostLanes);
    sum_count = round_up(kPlanes * inputs, kMostLanes);
    const int64_t element = size_of(real_dtype_for(problem.dtype));
    sums = arena.take<std::byte>(sum_count * element);
    tops = arena.take<std::byte>(pitch * element);
    lefts = arena.take<std::byte>(pitch * element);
    targets = arena.take<std::byte>(kPlanes * pitch * element);
    gradients = arena.take<std::byte>(kPlanes * pitch * element);
  }

  int64_t pitch = 0;  // Of the arrays that have an element for each window.
  int64_t sum_count = 0;
  void* sums = nullptr;
  void* tops = nullptr;
  void* lefts = nullptr;
  void* targets = nullptr;
  void* gradients = nullptr;
};

// A worker's memory. Its ring holds a row of results for each row of the input under one window.
// All elements are as wide as the type that is computed in, and rows have room for a last vector.
struct Scratch {
  WARPGATHER_INLINE Scratch(const Problem& problem, Arena& arena) : planes(problem, arena) {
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

  PlaneScratch planes;
  int64_t ring_rows = 1;  // A power of two.
  int64_t pitch;
  void* ring;
  void* position_ring;
  int64_t* ring_contents;
  void* rows[4];
};

struct CpuMaximaKernel {
  void (*run)(const Problem&, const ForwardData&, RowRange, const Scratch&);
  void (*write_indices)(const Problem&, const void* positions, int64_t* indices, RowRange);
};

struct CpuGradientKernel {
  void (*run)(const Problem&, const BackwardData&, RowRange, const Scratch&);
};

// Defined by the file that has that kernel.
template <class Kernel, Isa kIsa>
const Kernel& cpu_kernels();

}  // namespace warpgather::max_pool2d
