// A patch is 3x3 cells of a map, and so 4x4 pixels. Adjacent patches share a line of pixels.
#pragma once

#include "cuda/mma.cuh"
#include "sampling/cell.h"

namespace warpgather {

inline constexpr int kPatchCells = 3;
inline constexpr int kPatchPixels = kPatchCells + 1;

// Cells begin at -1, and so do the first patch's pixels.
__device__ __forceinline__ uint32_t patch_of_cell(uint32_t coordinate) {
  return __umulhi(coordinate + 1, 0x55555556);
}

__device__ __forceinline__ uint32_t patches_along(uint32_t side) {
  return patch_of_cell(side - 1) + 1;
}

// Which of its patch's cells a sample is in: the column, plus four times the line.
struct CellTag {
  static constexpr uint32_t kCount = 32;
  static constexpr uint32_t kColumn = 1;
  static constexpr uint32_t kLine = 4;
  // A cell in the middle column or line has its odd corners first: see PatchRecord.
  static constexpr uint32_t kMirrored = kColumn | kLine;

  __device__ __forceinline__ static uint32_t of(const Cell<float>& cell) {
    return (cell.x + 1 - kPatchCells * patch_of_cell(cell.x)) * kColumn +
           (cell.y + 1 - kPatchCells * patch_of_cell(cell.y)) * kLine;
  }

  // A bit at the tag of each cell of which a pixel is a corner.
  __device__ __forceinline__ static uint32_t around(uint32_t line, uint32_t column) {
    return ((0b11U << column >> 1) & 0b111) * ((0x11U << line * kLine >> kLine) & 0x111);
  }
};

// A sample as the products take it. Its corners differ in whether their column and their line in
// the patch are odd, and the word `2 * (line % 2) + column % 2` has a corner's coefficient. The
// spare bits of each have a 1 at the CellTag. The products replace each word by its corner's dot
// product.
struct alignas(16) PatchRecord {
  uint32_t words[kCorners];

  // How far the sample is from its even column and its even line.
  __device__ __forceinline__ static Pair<float> fractions(const Cell<float>& cell, uint32_t tag) {
    return {(tag & CellTag::kColumn) != 0 ? 1 - cell.fx : cell.fx,
            (tag & CellTag::kLine) != 0 ? 1 - cell.fy : cell.fy};
  }

  // Only the lowest bits of `tag` count.
  __device__ __forceinline__ static PatchRecord of(uint32_t tag, Pair<float> fractions,
                                                   float weight) {
    const auto factors =
        corner_coefficients(line_weights(fractions.x, fractions.y, weight * kTf32Unbiasing));
    PatchRecord record;
#pragma unroll
    for (int index = 0; index < kCorners; ++index) {
      record.words[index] =
          (__float_as_uint(factors.at[index]) & ~kTf32SpareBits) | __funnelshift_l(0, 1, tag);
    }
    return record;
  }
};

// Where a patch is in the table.
struct Patch {
  static constexpr uint32_t kFirstColumn = 0x1111;
  static constexpr uint32_t kStepsRight = 1 << 16;

  int32_t row = 0;    // Of its top left pixel, as if the map went on past its edges.
  int32_t width = 0;  // Of the map.
  // One for each pixel that is on the map, line by line, and kStepsRight if the patch that was
  // taken before it is its left neighbour. The higher ones are free.
  uint32_t bits = 0;

  // `number` counts the level's patches line by line.
  __device__ __forceinline__ static Patch of(const Level& level, uint32_t number,
                                             bool follows_the_number_before) {
    const int x = number % patches_along(level.width) * kPatchCells - 1;
    const int y = number / patches_along(level.width) * kPatchCells - 1;
    const uint32_t across = 0xfU >> max(x + kPatchPixels - level.width, 0) & (x < 0 ? 0xe : 0xf);
    const uint32_t down = kFirstColumn >> kPatchPixels * max(y + kPatchPixels - level.height, 0) &
                          (y < 0 ? 0x1110 : kFirstColumn);
    return {level.start + y * level.width + x, level.width,
            across * down | (follows_the_number_before && x > 0 ? kStepsRight : 0)};
  }

  __device__ __forceinline__ static uint32_t bit_of(int line, int column) {
    return 1U << (line * kPatchPixels + column);
  }
};

}  // namespace warpgather
