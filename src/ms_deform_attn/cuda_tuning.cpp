#include "ms_deform_attn/cuda_tuning.h"

#include <algorithm>
#include <bit>

#include "common/cuda/runtime.h"
#include "common/dtype.h"

namespace warpgather::ms_deform_attn {

GatherShape gather_shape(const Problem& problem, const void* rows) {
  const int64_t row_bytes = problem.channels * size_of(problem.value_dtype);
  const bool packets = problem.value_dtype != DType::float64 && is_aligned(problem.value, 16) && is_aligned(rows, 16) &&
      (row_bytes | problem.batch_stride | problem.head_stride | problem.pixel_stride) % 16 == 0;
  const int lanes = packets ? std::clamp<int>(std::bit_ceil<uint64_t>(row_bytes / 16), 2, kMaxGroupLanes) : kMaxGroupLanes;
  return {packets, lanes, 8, 256, 1, problem.queries == problem.pixels ? 8 : 0, false};
}

ScatterShape scatter_shape(const Problem& problem) {
  return {max_scatter_tile(size_of(real_dtype_for(problem.value_dtype))), problem.queries == problem.pixels ? 16 : 0, 1};
}

}  // namespace warpgather::ms_deform_attn
