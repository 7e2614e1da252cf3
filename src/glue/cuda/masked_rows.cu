// A warp looks at 32 rows of the mask, and zeroes those that are padding one after another.
#include "core/inline.h"
#include "cuda/launch.cuh"
#include "glue/masked_rows.h"

namespace warpgather::glue {
namespace {

constexpr int kThreads = 64;

template <class Word>
__global__ __launch_bounds__(kThreads) void masked_rows_kernel(const MaskedRows rows) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t own = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const bool is_padding = own < rows.rows && (rows.mask[own] != 0) == rows.marks_padding;
  const int64_t words = rows.row_bytes / sizeof(Word);
  for (uint32_t left = __ballot_sync(kWholeWarp, is_padding); left != 0; left &= left - 1) {
    Word* row = reinterpret_cast<Word*>(rows.data) + (own - lane + __ffs(left) - 1) * words;
#pragma unroll 1
    for (int64_t word = lane; word < words; word += kWarpSize) row[word] = {};
  }
}

}  // namespace

void run(const MaskedRows& rows, const CudaContext& context) {
  const bool has_vecs = is_aligned(rows.data, kVecBytes) && rows.row_bytes % kVecBytes == 0;
  const unsigned blocks = checked_grid(Checker("MSDeformAttn"), ceil_div(rows.rows, kThreads));
  launch_kernel(has_vecs ? masked_rows_kernel<uint4> : masked_rows_kernel<uint16_t>,
                Grid(blocks, kThreads, 0, context.stream), rows);
}

}  // namespace warpgather::glue
