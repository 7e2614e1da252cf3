// Turns positions within windows into PyTorch's indices.
#include "cuda/launch.cuh"
#include "max_pool2d/cuda/cover.cuh"

namespace warpgather::max_pool2d {
namespace {

constexpr int kThreads = 256;
constexpr int kIndicesInAThread = 8;  // Their loads are a byte each, so many must be in flight.

__global__ void __launch_bounds__(kThreads)
    indices_of_positions(const Problem problem, const void* __restrict__ positions,
                         int64_t* __restrict__ indices, const Rows rows) {
  const int64_t before = (rows.first_image * problem.y.outputs + rows.first_y) * rows.row_vecs();
  const int count = rows.count * rows.row_vecs();
  const int first = blockIdx.x * kThreads * kIndicesInAThread + threadIdx.x;
  uint32_t found[kIndicesInAThread];
#pragma unroll
  for (int i = 0; i < kIndicesInAThread; ++i) {
    found[i] = problem.position(positions, before + min(first + i * kThreads, count - 1));
  }
#pragma unroll
  for (int i = 0; i < kIndicesInAThread; ++i) {
    const int element = first + i * kThreads;
    if (element >= count) return;
    const Place place = rows.place(element);
    indices[before + element] = problem.index_of(found[i], rows[place.row].y, place.x);
  }
}

}  // namespace

void launch_indices(const Problem& problem, const void* positions, int64_t* indices,
                    cudaStream_t stream) {
  cover(problem.images, problem.y.outputs, problem.x.outputs, problem.channels,
        [&](const Rows& rows) {
          const int blocks = ceil_div(rows.count * rows.row_vecs(), kThreads * kIndicesInAThread);
          launch_kernel(indices_of_positions, Grid(blocks, kThreads, 0, stream), problem, positions,
                        indices, rows);
        });
}

}  // namespace warpgather::max_pool2d
