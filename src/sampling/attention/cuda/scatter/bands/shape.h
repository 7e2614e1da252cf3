// Which problems the band scatter takes, and how it divides them. See band.cu.
#pragma once

#include <optional>

#include "core/arena.h"
#include "cuda/runtime.h"
#include "sampling/attention/problem.h"
#include "sampling/cuda/sorted_scatter/plan.h"

namespace warpgather::ms_deform_attn {

inline constexpr int kBandThreads = 512;
inline constexpr int kBandBlocksPerSm = 2;
inline constexpr int kMaxBandRows = 4096;
inline constexpr int kMaxBandQueries = UINT16_MAX;
inline constexpr int kBandTermsInFlight = 6;

// See bins.cu.
inline constexpr int kBins = kBandThreads;
inline constexpr int kBinThreads = 512;
inline constexpr int kMaxBinChunk = 4 * kBinThreads;
inline constexpr int kMaxBinChunks = 64;

// In time. From 1 to 10 are within 5%.
inline constexpr float kBandRowsForASample = 2.5;

struct BandShape {
  int lanes;     // In a group: 4 or 8.
  int width;     // How many of a lane's four channels move in one instruction.
  int bands;     // In a table; at least one for each level.
  int capacity;  // Terms that are sorted at once.
  int chunks;    // Of a level's samples, if they are binned first; otherwise 0. A power of two.
  // How the bands beyond each level's first are shared out.
  float bands_per_row;
  float bands_per_level;
};

// In shared memory, the counts of the rows are followed by sums that a group hands on, and those by
// the terms, with room to pad the groups' runs.
inline constexpr int kBandCountBytes = (16 << 10) + 128;
inline constexpr int kBandTermBytes = 8;

inline int band_shared_bytes(int lanes, int capacity) {
  return kBandCountBytes + kBandThreads * kVecBytes +
         (capacity + 2 * kBandTermsInFlight * kBandThreads / lanes) * kBandTermBytes;
}

// Nothing if the scatter cannot take the problem. Only the pointers' alignment counts.
std::optional<BandShape> band_shape(const Problem& problem, bool is_binned, const void* grad_output,
                                    const void* grad_value);

// Each array is [images, levels, chunks, heads, ...].
struct Bins {
  int chunks;
  int chunk_samples;
  uint16_t* starts;  // Of each bin, in its chunk. The last is empty.
  uint32_t* keys;    // See LevelBins.
  sorted_scatter::Record<float>* records;
};

Bins take_bins(Arena& arena, const Problem& problem, const BandShape& shape);

}  // namespace warpgather::ms_deform_attn
