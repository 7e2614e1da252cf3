// The padding mask of an attention layer, for its value and for that one's gradient.
#pragma once

#include <cstddef>
#include <cstdint>

#include "warpgather/context.h"

namespace warpgather::glue {

// Both arrays are dense, and not empty. A row is whole elements of at least 2 bytes.
struct MaskedRows {
  std::byte* data;
  const uint8_t* mask;
  int64_t rows;
  int64_t row_bytes;
  bool marks_padding;  // Otherwise it marks the rows that stay.
};

// Zeroes the rows that are padding, and touches no other.
void run(const MaskedRows& rows, const CpuContext& context);
void run(const MaskedRows& rows, const CudaContext& context);

}  // namespace warpgather::glue
