// A dense copy of a value with any strides. It is made for channel-first memory: a block reads a
// tile along the pixels, and writes it along the channels.
#include "core/divisor.h"
#include "core/dtype.h"
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/kernels.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;
constexpr int kLines = kThreads / kSide;

struct PackParams {
  StridedValue value;
  int32_t pixels;
  int32_t columns;  // Heads times channels.
  Divisor channels;
  Divisor column_tiles;
  Divisor pixel_tiles;
};

template <class T>
__global__ __launch_bounds__(kThreads) void pack_kernel(const __grid_constant__ PackParams params,
                                                        T* target) {
  // The padding spreads a column over the banks.
  __shared__ T tile[kSide][kSide + (sizeof(T) == 2 ? 2 : 1)];
  int image = blockIdx.x;
  const int first_column = params.column_tiles.take_remainder(image) * kSide;
  const int64_t first_pixel = int64_t{params.pixel_tiles.take_remainder(image)} * kSide;
  const int across = threadIdx.x % kSide;
  const int first_line = threadIdx.x / kSide;

  const StridedValue& value = params.value;
  const int64_t pixel = smaller<int64_t>(first_pixel + across, params.pixels - 1);
  const std::byte* source = value.data + image * value.batch_stride + pixel * value.pixel_stride;
#pragma unroll
  for (int i = 0; i < kSide; i += kLines) {
    int head = min(first_column + first_line + i, params.columns - 1);
    const int channel = params.channels.take_remainder(head);
    tile[first_line + i][across] = *reinterpret_cast<const T*>(source + head * value.head_stride +
                                                               channel * value.channel_stride);
  }
  __syncthreads();

  if (first_column + across >= params.columns) return;
  target += (int64_t{image} * params.pixels + first_pixel + first_line) * params.columns +
            first_column + across;
#pragma unroll
  for (int i = 0; i < kSide; i += kLines) {
    if (first_pixel + first_line + i >= params.pixels) break;
    target[int64_t{i} * params.columns] = tile[across][first_line + i];
  }
}

}  // namespace

void launch_pack(const Problem& problem, void* target, cudaStream_t stream) {
  const int32_t columns = problem.heads * problem.channels;
  const PackParams params{.value = problem.value,
                          .pixels = problem.pixels,
                          .columns = columns,
                          .channels = Divisor(problem.channels),
                          .column_tiles = Divisor(ceil_div(columns, kSide)),
                          .pixel_tiles = Divisor(ceil_div(problem.pixels, kSide))};
  const unsigned blocks =
      checked_grid(problem.check, int64_t{problem.batch} * params.column_tiles.value() *
                                      params.pixel_tiles.value());
  dispatch_float(problem.value_dtype, [&]<class T>() {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
    launch_kernel(pack_kernel<Bits>, Grid(blocks, kThreads, 0, stream), params,
                  static_cast<Bits*>(target));
  });
}

}  // namespace warpgather::ms_deform_attn
