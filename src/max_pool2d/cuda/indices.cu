// Turns positions within windows into PyTorch's indices.
#include "cuda/launch.cuh"
#include "max_pool2d/cuda/cover.cuh"

namespace warpgather::max_pool2d {
namespace {

constexpr int kThreads = 256;

// `positions` is not read-only, since the kernel that writes it may still be running.
template <int kIndicesInAThread>
__global__ void __launch_bounds__(kThreads)
    indices_of_positions(const Problem problem, const void* positions, int64_t* indices,
                         const Rows rows) {
  const int64_t before = (rows.first_image * problem.y.outputs + rows.first_y) * rows.row_vecs();
  const int count = rows.count * rows.row_vecs();
  const int first = blockIdx.x * kThreads * kIndicesInAThread + threadIdx.x;
  pdl_wait();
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
          const int count = rows.count * rows.row_vecs();
          // Loads are a byte each, so many must be in flight once the GPU is full.
          const bool are_many = count > 4096 * multiprocessors();
          const int blocks = ceil_div(count, kThreads * (are_many ? 8 : 2));
          launch_kernel(are_many ? indices_of_positions<8> : indices_of_positions<2>,
                        Grid(blocks, kThreads, 0, stream, true), problem, positions, indices, rows);
        });
}

}  // namespace warpgather::max_pool2d
