// The choices that affect only speed.
#pragma once

#include <optional>

#include "max_pool2d/cuda/kernels.h"

namespace warpgather::max_pool2d {

// For problems that have sliding windows. There is no plan if one step's rows outgrow shared
// memory.
std::optional<TilePlan> plan_tiles(const Problem& problem, Pass pass, bool has_positions,
                                   const Launch& launch);

// There is none if the channels do not fill vectors, or the threads outgrow 32 bits.
std::optional<PixelPlan> plan_pixels(const Problem& problem, Pass pass, bool has_positions,
                                     const Launch& launch);

// There is none unless rings suit the window, and would be faster.
std::optional<RingPlan> plan_rings(const Problem& problem);

// There is none unless the windows are long lines, far apart, or too few to fill the GPU.
std::optional<SubwarpPlan> plan_subwarps(const Problem& problem, const Launch& launch);

// Whether a backward pass is so nearly all zeros that it fills them in first.
bool scatters_gradients(const Problem& problem);

// The same problem. Images that are one window high become one tall image, which has long strips.
Problem with_stacked_images(Problem problem);

// These take any problem.
GeneralMaximaPlan plan_general_maxima(const Problem& problem, bool is_all_aligned,
                                      const Launch& launch);
StripPlan plan_strips(const Problem& problem, bool is_all_aligned);

}  // namespace warpgather::max_pool2d
