#include "cuda/cast.h"

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/vec.cuh"

namespace warpgather {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;

template <class T>
__global__ void cast_kernel(const float* sums, T* target, int64_t count, bool has_vecs) {
  // Last element first: the sums that were written last are still in the L2 cache.
  const int64_t first = (int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x) * kWidth;
  if (has_vecs && first + kWidth <= count) {
    const auto sum = Vec<float, kWidth>::read(sums + first);
    Vec<T, kWidth>::write(target + first, {sum[0], sum[1], sum[2], sum[3]});
  } else {
    for (int64_t i = first; i < smaller(first + kWidth, count); ++i) target[i] = narrow<T>(sums[i]);
  }
}

__global__ void clear_kernel(uint4* data, int64_t vecs) {
  pdl_launch_dependents();
  const int64_t first = int64_t{blockIdx.x} * kThreads * kWidth + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (first + i * kThreads < vecs) data[first + i * kThreads] = {};
  }
  if (blockIdx.x + 1 == gridDim.x) pdl_wait();
}

}  // namespace

void launch_clear(void* sums, int64_t bytes, cudaStream_t stream, bool uses_pdl) {
  const int64_t vecs = bytes / kVecBytes;
  const auto blocks = static_cast<unsigned>(ceil_div(vecs, kThreads * kWidth));
  launch_kernel(clear_kernel, Grid(blocks, kThreads, 0, stream, uses_pdl),
                static_cast<uint4*>(sums), vecs);
}

void launch_cast(const float* sums, void* target, DType dtype, int64_t count, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(ceil_div(count, kThreads * kWidth));
  dispatch_float(dtype, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      launch_kernel(cast_kernel<T>, Grid(blocks, kThreads, 0, stream), sums,
                    static_cast<T*>(target), count, is_aligned(target, sizeof(T) * kWidth));
    }
  });
}

}  // namespace warpgather
