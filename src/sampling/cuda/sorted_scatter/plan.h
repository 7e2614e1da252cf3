// The scatter that needs no atomics, and so gives the same bits on every run. It computes
//
//   target[image, row, head, :] = sum of coefficient * source[image, sample's source, head, :]
//
// over the samples that have that row as a corner. First the samples of each table, which is one
// (image, head), are sorted by cell, a level at a time. Then each row is summed by one warp and
// written once. This file has the sizes and the workspace; launch.cuh puts the kernels together.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arena.h"
#include "core/check.h"
#include "sampling/cell.h"
#include "warpgather/tensor.h"

namespace warpgather::sorted_scatter {

struct Sizes {
  int32_t images;
  int32_t heads;
  int32_t channels;
  int32_t slice_channels;  // That are summed together.
  int32_t sources;         // Rows of the source in one table.
  int32_t rows;            // Rows of the target in one table.
  int32_t levels;
  int32_t level_rows;     // No level has more.
  int32_t level_samples;  // In one table.
  int32_t taps;           // 4, or 1 if only a cell's top left corner counts.
  DType dtype;            // Of the source and the target.
};

// A table's corners are counted in 31 bits, and its cells in 32.
inline constexpr int64_t kMaxTableSamples = (int64_t{1} << 28) - 1;
inline constexpr int64_t kMaxLevelsTimesRows = (int64_t{1} << 30) - 1;  // Of the largest level.

// One block sorts a chunk of a level's samples, in words that hold a cell and a place in the chunk.
inline constexpr int kChunkThreads = 512;
inline constexpr int kChunkPlaceBits = 13;
inline constexpr int kMaxChunkSamples = 1 << kChunkPlaceBits;

enum class Sort : uint8_t {
  chunks,  // One launch, and 16-bit offsets for each chunk. Only for float32 arithmetic.
  global,  // CUB's radix sort over many tables at once. A level is one chunk, with 32-bit offsets.
};

template <class Real>
struct alignas(16) Record {
  int32_t source;
  LineWeights<Real> weights;
};

// Cells are numbered line by line from (-1, -1), so a level has (height + 1) * (width + 1).
struct Plan {
  Sizes sizes;
  Sort sort;
  int32_t chunks;  // In a level.
  int32_t chunk_samples;
  int64_t chunk_offsets;  // Room for the cells of all levels, and their ends: see first_offset.
  uint32_t level_keys;    // From one level's first key to the next's; 0 if chunks are sorted.
  int32_t tables_at_once;
};

// With `prefers_global`, chunks are not used even where they could be.
Plan make_plan(const Sizes& sizes, bool prefers_global);

// The global sort goes back and forth between two of these.
struct KeysAndPlaces {
  uint32_t* keys;
  uint32_t* places;
};

struct Buffers {
  // [tables, chunks, chunk_offsets]: each cell's first record in its chunk. Levels that are out of
  // order may overlap, and have more cells. Then rows search the sorted keys instead.
  void* offsets;
  // [tables, levels, level_samples]. In the global sort, `records[i]` overwrites `pairs[i]`.
  void* records[2];
  KeysAndPlaces pairs[2];  // Chunks use only the first one's keys.
  void* sort_storage;
  size_t sort_storage_bytes;
};

Buffers take_buffers(Arena& arena, const Plan& plan);

}  // namespace warpgather::sorted_scatter
