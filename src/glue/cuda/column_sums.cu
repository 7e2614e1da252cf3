// A block sums one part of the rows, over a slab of columns. The same kernel then sums the parts.
#include "core/inline.h"
#include "cuda/launch.cuh"
#include "cuda/vec.cuh"
#include "glue/column_sums.h"

namespace warpgather::glue {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 8;

// A slab is as wide as a cache line, or nearly.
template <int kWidth>
constexpr int kSlabLanes = kWidth == 1 ? kWarpSize : 8;

template <class T, int kWidth>
__global__ __launch_bounds__(kThreads) void column_sums_kernel(const T* matrix, float* sums,
                                                               int64_t rows, int64_t columns) {
  constexpr int kLanes = kSlabLanes<kWidth>;
  constexpr int kRowsAtOnce = kThreads / kLanes;
  constexpr int kSlabColumns = kLanes * kWidth;
  __shared__ float own_sums[kRowsAtOnce][kSlabColumns + 1];
  const int lane = threadIdx.x % kLanes;
  const int group = threadIdx.x / kLanes;
  const int64_t slab = int64_t{blockIdx.x} * kSlabColumns;
  const int64_t column = slab + lane * kWidth;
  const int64_t step = int64_t{gridDim.y} * kRowsAtOnce;
  pdl_launch_dependents();
  pdl_wait();

  float sum[kWidth] = {};
  for (int64_t row = blockIdx.y * kRowsAtOnce + group; row < rows && column < columns;
       row += kLoadsInFlight * step) {
    Vec<T, kWidth> vecs[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t own = row + i * step;
      if (own < rows) vecs[i] = Vec<T, kWidth>::read_now(matrix + own * columns + column);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kWidth; ++i)
      sum[i % kWidth] += vecs[i / kWidth][i % kWidth];
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) own_sums[group][lane * kWidth + i] = sum[i];
  __syncthreads();

  if (threadIdx.x >= kSlabColumns || slab + threadIdx.x >= columns) return;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) total += own_sums[i][threadIdx.x];
  sums[blockIdx.y * columns + slab + threadIdx.x] = total;
}

template <class T>
void launch_sums(const T* matrix, float* sums, int64_t rows, int64_t columns, int parts,
                 cudaStream_t stream, bool uses_pdl) {
  const auto launch = [&]<int kWidth>() {
    const unsigned slabs =
        checked_grid(Checker("MSDeformAttn"), ceil_div(columns, kSlabLanes<kWidth> * kWidth));
    launch_kernel(column_sums_kernel<T, kWidth>,
                  Grid(dim3(slabs, parts), kThreads, 0, stream, uses_pdl), matrix, sums, rows,
                  columns);
  };
  constexpr int kWidest = kVecBytes / sizeof(T);
  if (is_aligned(matrix, kVecBytes) && columns % kWidest == 0) {
    launch.template operator()<kWidest>();
  } else {
    launch.template operator()<1>();
  }
}

}  // namespace

void run(const ColumnSums& sums, const CudaContext& context) {
  const bool has_parts = sums.parts > 1;
  dispatch_computed_in<float>(sums.dtype, [&]<class T>() {
    launch_sums(static_cast<const T*>(sums.matrix), has_parts ? sums.partial_sums : sums.sums,
                sums.rows, sums.columns, sums.parts, context.stream, false);
  });
  if (has_parts) {
    launch_sums(sums.partial_sums, sums.sums, sums.parts, sums.columns, 1, context.stream, true);
  }
}

}  // namespace warpgather::glue
