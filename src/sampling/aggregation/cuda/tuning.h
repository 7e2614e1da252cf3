// Launch shapes, chosen from sizes and alignment alone. Measurements are from an H100.
#pragma once

#include <initializer_list>

#include "cuda/overrides.h"
#include "sampling/aggregation/problem.h"
#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::deformable_aggregation {

// Whether lanes can move 16 bytes of these tensors at a time, all of one group.
bool moves_vecs(const Problem& problem, std::initializer_list<const void*> tensors);

inline constexpr int kMaxForwardThreads = 512;
// Samples whose loads a lane has in flight. One costs 5 to 10%; four, with half of the warps, gain
// nothing.
inline constexpr int kForwardUnroll = 2;

// A block takes a slice of one anchor's channels. Its warps share out the pairs, and a warp's
// subwarps the samples.
struct ForwardShape {
  int lanes;  // In a subwarp; a power of two from 4.
  int warps;
};

// `vecs` is how many loads of a lane cover a pixel.
ForwardShape forward_shape(const Problem& problem, int vecs);

inline constexpr int kSampleGradientThreads = 128;

// On a multiprocessor: the most at which the inner loop spills no registers.
constexpr int sample_gradient_blocks(int element_bytes, int width) {
  return width == 1 ? 4 : element_bytes == 2 ? 6 : 5;
}

// How many of an anchor's pairs a warp takes.
int sample_gradient_pairs(const Problem& problem);

inline constexpr int kSumThreads = 128;
// Eight cost 3 to 7%, through fewer warps.
inline constexpr int kSumLoadsInFlight = 4;

// On a multiprocessor. Two vecs a lane gain 5% on float32 rows that fill them.
constexpr int sum_blocks(int width, int vecs) {
  return width == 1 ? 4 : vecs == 2 ? 7 : 8;
}

int sum_pixels_in_a_warp(const Problem& problem);

sorted_scatter::Plan scatter_plan(const Problem& problem, ScatterKind forced);

}  // namespace warpgather::deformable_aggregation
