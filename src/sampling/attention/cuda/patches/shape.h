// Which problems the patch kernel takes, and how it lays out its shared memory.
#pragma once

#include <optional>

#include "sampling/attention/problem.h"

namespace warpgather::ms_deform_attn {

// Two such blocks leave a thread 72 registers, and overlap each other's phases.
inline constexpr int kPatchThreads = 448;
inline constexpr int kPatchRounds = 7;  // Samples for each thread.
inline constexpr int kPatchBlocksPerSm = 2;
inline constexpr int kMaxPatchCounters = 16 << 10;

struct PatchShape {
  int tile_queries;
  int counters;       // If the levels have more patches, the kernel takes its slow path.
  int inner_heads;    // That take turns among consecutive blocks.
  bool reads_halves;  // Of the quarters of a row, which are not aligned.
};

// What a row is padded to.
inline int patch_channels(const Problem& problem) {
  return problem.channels <= 16 ? 16 : 32;
}

// Offsets in bytes: see PatchTile.
struct PatchLayout {
  PatchLayout(const Problem& problem, const PatchShape& shape);

  int gradients;
  int softmaxes;
  int means;
  int queries;
  int runs;
  int sources;
  int places;
  int bytes;
};

// Whether the code that this GPU runs was compiled for architecture 9.0 or later.
bool has_patch_kernels();

// Nothing if the kernel cannot take the problem.
std::optional<PatchShape> patch_shape(const Problem& problem, const void* grad_output);

}  // namespace warpgather::ms_deform_attn
