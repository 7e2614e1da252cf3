// The interface between the CPU entry points and the kernels that are compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arena.h"
#include "core/level.h"
#include "cpu/isa.h"
#include "sampling/attention/cpu/tuning.h"
#include "sampling/attention/problem.h"
#include "sampling/cell.h"

namespace warpgather::ms_deform_attn {

// The rows of a task's heads: of the value, of a packed copy, or of the sums that become its
// gradient.
struct HeadTable {
  const std::byte* rows;
  uint32_t stride;
  int64_t head_stride;
  // Stands in for the corners that are off the map, so that inner loops need no branch: a row of
  // zeros to read, or one to add to that nobody reads.
  const std::byte* outside;
  bool is_padded;   // Rows hold `padded_channels`.
  bool is_cold;     // Most rows that are read will come from memory, so they are worth prefetching.
  bool exceeds_l1;  // A head's rows do not stay in the L1 cache.
  // In the fused backward pass, a row's sums are at its address times the ratio of their elements'
  // sizes, plus this.
  uintptr_t sums_offset;
};

// Some queries and levels of a few adjacent heads.
struct CpuTask {
  int64_t image;
  int64_t first_head;
  int heads_log2;
  int64_t first_query;
  int64_t last_query;
  int64_t first_level;
  int64_t last_level;
  const Level* levels;
  HeadTable table;
  std::byte* scratch;  // Room for a SampleBlock.
};

// The samples of a few consecutive query heads, an array for each field so that their geometry
// vectorises whatever the numbers of levels and points.
//
// The loops over channels take quads: four rows and their coefficients. A quad is the corners of a
// bilinear sample, or four samples of one pixel each, for which a query's samples are padded.
template <class Real>
struct SampleBlock {
  static constexpr int64_t kPadding = 16;  // Prefetching looks past the last sample.
  static_assert(kPadding >= kCpuPrefetchSamples);

  int64_t capacity;  // With the padding.
  int32_t* heights;
  int32_t* widths;
  int32_t* starts;
  int32_t* centers[2];  // Of DCN's kernel, in x and y,
  int32_t* radii[2];    // and how far they are from the sample's point.
  // For each tap, its address if `rows` is 0, counted from the outside row.
  uintptr_t* first_rows;
  Real* locations;       // (x, y) pairs. The backward pass overwrites them with their gradients.
  int32_t* coordinates;  // In their place, if they came as integers.
  Real* offsets;         // What the locations were made from, if there are reference points.
  Real* origins;         // Likewise, as is the next: see FrameAxis.
  Real* scales;
  Real* logits;  // Of all levels.
  Real* weights;
  Real* weight_gradients;
  Real* fx;
  Real* fy;
  uint32_t* inside;
  uint32_t* rows;      // Of a single pixel, or of the last corner, which is never before the map.
  Real* coefficients;  // [quads, kCorners], as are:
  uintptr_t* addresses;
  Real* dots;

  WARPGATHER_INLINE SampleBlock(Arena& arena, const Problem& problem)
      : capacity(round_up(problem.samples > kCpuBlockSamples ? problem.samples : kCpuBlockSamples,
                          kCpuBlockSamples) +
                 kPadding),
        heights(arena.take<int32_t>(capacity)),
        widths(arena.take<int32_t>(capacity)),
        starts(arena.take<int32_t>(capacity)),
        centers{arena.take<int32_t>(capacity), arena.take<int32_t>(capacity)},
        radii{arena.take<int32_t>(capacity), arena.take<int32_t>(capacity)},
        first_rows(arena.take<uintptr_t>(kCorners * capacity)),
        locations(arena.take<Real>(2 * capacity)),
        coordinates(arena.take<int32_t>(problem.has_integer_locations ? 2 * capacity : 0)),
        offsets(arena.take<Real>(problem.references.exist ? 2 * capacity : 0)),
        origins(arena.take<Real>(problem.references.exist ? 2 * capacity : 0)),
        scales(arena.take<Real>(problem.references.exist ? 2 * capacity : 0)),
        logits(arena.take<Real>(problem.softmax ? capacity : 0)),
        weights(arena.take<Real>(capacity)),
        weight_gradients(arena.take<Real>(capacity)),
        fx(arena.take<Real>(capacity)),
        fy(arena.take<Real>(capacity)),
        inside(arena.take<uint32_t>(capacity)),
        rows(arena.take<uint32_t>(capacity)),
        coefficients(arena.take<Real>(kCorners * capacity)),
        addresses(arena.take<uintptr_t>(kCorners * capacity)),
        dots(arena.take<Real>(kCorners * capacity)) {}
};

// What is left of a row after its slabs of 32 channels takes one slab of two pieces, which have so
// many channels each. If this is 0, it takes a slab for each power of two.
WARPGATHER_INLINE int piece_channels(int64_t channels) {
  const int64_t rest = channels % 32;
  return rest > 16 ? 16 : rest > 8 && rest < 16 ? 8 : 0;
}

// In a row of a packed copy or of sums, where the two pieces do not overlap and so are aligned.
WARPGATHER_INLINE int64_t padded_channels(int64_t channels) {
  const int64_t piece = piece_channels(channels);
  return piece == 0 ? channels : channels - channels % 32 + 2 * piece;
}

// The same few pixels in the tables of adjacent heads.
struct TableRows {
  std::byte* first;
  int64_t pixels;
  int64_t heads;
};

struct CpuKernels {
  void (*forward)(const Problem&, const CpuTask&, void* output);
  // In place of the references' gradient it writes each sample's terms: see sum_reference_terms.
  void (*sample_gradients)(const Problem&, const CpuTask&, const void* grad_output,
                           const Gradients&);
  // Adds to the task's table, which holds `padded_channels` a row in an order of the kernels' own.
  void (*scatter)(const Problem&, const CpuTask&, const void* grad_output, const Gradients&);
  // Both of those at once, on a packed copy that has sums.
  void (*backward)(const Problem&, const CpuTask&, const void* grad_output, const Gradients&);
  // Rounds those sums into rows of the value's gradient, and zeroes them while they are in the
  // cache.
  void (*write_sums)(const Problem&, const TableRows& sums, std::byte* target);
  // Copies rows of the value into padded ones.
  void (*pack)(const Problem&, const std::byte* rows, const TableRows& target);
};

template <Isa kIsa>
const CpuKernels& cpu_kernels();

template <>
const CpuKernels& cpu_kernels<Isa::baseline>();
template <>
const CpuKernels& cpu_kernels<Isa::avx2>();
template <>
const CpuKernels& cpu_kernels<Isa::avx512>();

}  // namespace warpgather::ms_deform_attn
