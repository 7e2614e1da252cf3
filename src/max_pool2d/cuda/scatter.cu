// The backward pass of large windows that do not overlap and are not dilated. After a zero fill, a
// thread copies one window's gradient to its argmax.
#include "cuda/launch.cuh"
#include "cuda/vec.cuh"
#include "max_pool2d/cuda/cover.cuh"

namespace warpgather::max_pool2d {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads)
    scatter_gradients(const Problem problem, const BackwardData data, const Rows rows) {
  const Place place = rows.place(blockIdx.x * kThreads + threadIdx.x);
  if (place.row >= rows.count) return;
  const auto [image, y] = rows[place.row];
  const int64_t output = (image * problem.y.outputs + y) * problem.output_row() +
                         place.x * problem.channels + place.vec;
  const int64_t pixel = problem.index_of(problem.position(data.positions, output), y, place.x);
  // A sum, as in the other kernels, in which a negative zero becomes positive.
  static_cast<T*>(data.grad_input)[image * problem.y.inputs * problem.input_row() +
                                   pixel * problem.channels + place.vec] =
      narrow<T>(read_element<T>(data.grad_output, output) + 0);
}

}  // namespace

void launch_scatter(const Problem& problem, const BackwardData& data, cudaStream_t stream) {
  clear_async(data.grad_input, problem.input_count() * size_of(problem.dtype), stream);
  dispatch_float(problem.dtype, [&]<class T>() {
    cover(problem.images, problem.y.outputs, problem.x.outputs, problem.channels,
          [&](const Rows& rows) {
            const int blocks = ceil_div(rows.count * rows.row_vecs(), kThreads);
            launch_kernel(scatter_gradients<T>, Grid(blocks, kThreads, 0, stream), problem, data,
                          rows);
          });
  });
}

}  // namespace warpgather::max_pool2d
