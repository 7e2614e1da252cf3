// Kernels for any window and dtype: a thread for each element or packet that is written.
#include <algorithm>
#include <cmath>

#include "common/cuda/divisor.cuh"
#include "max_pool2d/cuda_maxima.cuh"

namespace warpgather::max_pool2d {
namespace {

struct Place {
  int64_t image;
  int y;
  int x;
  int channel;
  int64_t index;
};

// Some rows of a tensor: few enough that their packets count in 32 bits.
struct Rows {
  int64_t first_image;
  int first_y;
  int count;  // Of packets.
  int packet_channels;
  Divisor packets;
  Divisor width;
  Divisor height;

  __device__ __forceinline__ Place place(int packet) const {
    const int64_t before = (first_image * height.value() + first_y) * width.value();
    Place place{.index = (before * packets.value() + packet) * packet_channels};
    place.channel = packets.take_remainder(packet) * packet_channels;
    place.x = width.take_remainder(packet);
    packet += first_y;
    place.y = height.take_remainder(packet);
    place.image = first_image + packet;
    return place;
  }
};

// Calls `launch(rows)` until a tensor of that height and width is covered.
template <class LaunchRows>
void cover(const Problem& problem, int height, int width, int packet_channels,
           const LaunchRows& launch) {
  constexpr int64_t kMostPackets = int64_t{1} << 30;
  const int packets = problem.channels / packet_channels;
  const int64_t all_rows = problem.images * height;
  const int64_t rows_at_once = kMostPackets / (width * packets);
  for (int64_t row = 0; row < all_rows; row += rows_at_once) {
    launch(Rows{.first_image = row / height,
                .first_y = static_cast<int>(row % height),
                .count = static_cast<int>(std::min(rows_at_once, all_rows - row) * width * packets),
                .packet_channels = packet_channels,
                .packets = Divisor(packets),
                .width = Divisor(width),
                .height = Divisor(height)});
    check_launch();
  }
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kMostThreads, 2)
    general_maxima(const Problem problem, const ForwardData data, const Rows rows) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= rows.count) return;
  const Place place = rows.place(thread);
  const Side& y = problem.y;
  const Side& x = problem.x;
  const Range row_taps = y.taps(place.y);
  const Range column_taps = x.taps(place.x);
  const bool is_empty = row_taps.size() <= 0 || column_taps.size() <= 0;

  RealFor<T> maxima[kChannels];
  uint32_t positions[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    maxima[c] = -INFINITY;
    positions[c] = is_empty ? 0 : row_taps.first << problem.column_bits | column_taps.first;
  }
  for (int i = row_taps.first; i < row_taps.last; ++i) {
    const int64_t row = place.image * y.inputs + y.start(place.y) + i * y.dilation;
    const T* pixels = static_cast<const T*>(data.input) + row * problem.input_row() + place.channel;
#pragma unroll 4
    for (int j = column_taps.first; j < column_taps.last; ++j) {
      const auto values = Packet<T, kChannels>::read(pixels + (x.start(place.x) + j * x.dilation) *
                                                                  problem.channels);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (beats(values[c], maxima[c])) {
          maxima[c] = values[c];
          positions[c] = i << problem.column_bits | j;
        }
      }
    }
  }

  Packet<T, kChannels>::write(static_cast<T*>(data.output) + place.index, maxima);
  if (data.positions == nullptr) return;
  uint8_t* bytes = static_cast<uint8_t*>(data.positions) + place.index;
  if constexpr (kChannels > 1) {
    uint8_t narrowed[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) narrowed[c] = positions[c];
    typename Packet<uint8_t, kChannels>::Words words;
    memcpy(&words, narrowed, kChannels);
    *reinterpret_cast<decltype(words)*>(bytes) = words;
  } else if (problem.has_wide_positions) {
    static_cast<uint32_t*>(data.positions)[place.index] = positions[0];
  } else {
    *bytes = positions[0];
  }
}

// The tap of a window that reads an input within its extent, or -1.
__device__ __forceinline__ int tap_at(const Side& side, int window, int input) {
  const int distance = input - side.start(window);
  if (side.dilation == 1) return distance;
  return distance % side.dilation == 0 ? distance / side.dilation : -1;
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kMostThreads, 2)
    general_gradients(const Problem problem, const BackwardData data, const Rows rows) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= rows.count) return;
  const Place place = rows.place(thread);
  const Range window_rows = problem.y.windows_over({place.y, place.y + 1});
  const Range window_columns = problem.x.windows_over({place.x, place.x + 1});

  RealFor<T> sums[kChannels] = {};
  for (int row = window_rows.first; row < window_rows.last; ++row) {
    const int i = tap_at(problem.y, row, place.y);
    if (i < 0) continue;
    const int64_t first =
        (place.image * problem.y.outputs + row) * problem.output_row() + place.channel;
    for (int column = window_columns.first; column < window_columns.last; ++column) {
      const int j = tap_at(problem.x, column, place.x);
      if (j < 0) continue;
      const uint32_t mine = i << problem.column_bits | j;
      const int64_t index = first + column * problem.channels;
      const auto gradients =
          Packet<T, kChannels>::read(static_cast<const T*>(data.grad_output) + index);
      if constexpr (kChannels > 1) {
        const auto positions =
            Packet<uint8_t, kChannels>::read(static_cast<const uint8_t*>(data.positions) + index);
        uint8_t bytes[kChannels];
        memcpy(bytes, &positions.words, kChannels);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          if (bytes[c] == mine) sums[c] += gradients[c];
        }
      } else if (problem.position(data.positions, index) == mine) {
        sums[0] += gradients[0];
      }
    }
  }
  Packet<T, kChannels>::write(static_cast<T*>(data.grad_input) + place.index, sums);
}

constexpr int kIndexThreads = 256;
constexpr int kIndicesInAThread = 8;  // Their loads are a byte each, so many must be in flight.

__global__ void __launch_bounds__(kIndexThreads)
    indices_of_positions(const Problem problem, const void* __restrict__ positions,
                         int64_t* __restrict__ indices, const Rows rows) {
  const int first = blockIdx.x * kIndexThreads * kIndicesInAThread + threadIdx.x;
  uint32_t found[kIndicesInAThread];
#pragma unroll
  for (int i = 0; i < kIndicesInAThread; ++i) {
    const int element = min(first + i * kIndexThreads, rows.count - 1);
    found[i] = problem.position(positions, rows.place(element).index);
  }
#pragma unroll
  for (int i = 0; i < kIndicesInAThread; ++i) {
    if (first + i * kIndexThreads >= rows.count) return;
    const Place place = rows.place(first + i * kIndexThreads);
    indices[place.index] = problem.index_of(found[i], place.y, place.x);
  }
}

template <class T>
constexpr int kPacketChannels = kPacketBytes / sizeof(T);

}  // namespace

void launch_general(const Problem& problem, const ForwardData& data, bool has_packets, int threads,
                    cudaStream_t stream) {
  dispatch_float(problem.dtype, [&]<class T>() {
    const auto kernel = has_packets ? general_maxima<T, kPacketChannels<T>> : general_maxima<T, 1>;
    cover(problem, problem.y.outputs, problem.x.outputs, has_packets ? kPacketChannels<T> : 1,
          [&](const Rows& rows) {
            kernel<<<ceil_div(rows.count, threads), threads, 0, stream>>>(problem, data, rows);
          });
  });
}

void launch_general(const Problem& problem, const BackwardData& data, bool has_packets, int threads,
                    cudaStream_t stream) {
  dispatch_float(problem.dtype, [&]<class T>() {
    const auto kernel =
        has_packets ? general_gradients<T, kPacketChannels<T>> : general_gradients<T, 1>;
    cover(problem, problem.y.inputs, problem.x.inputs, has_packets ? kPacketChannels<T> : 1,
          [&](const Rows& rows) {
            kernel<<<ceil_div(rows.count, threads), threads, 0, stream>>>(problem, data, rows);
          });
  });
}

void launch_indices(const Problem& problem, const void* positions, int64_t* indices,
                    cudaStream_t stream) {
  cover(problem, problem.y.outputs, problem.x.outputs, 1, [&](const Rows& rows) {
    const unsigned blocks = ceil_div(rows.count, kIndexThreads * kIndicesInAThread);
    indices_of_positions<<<blocks, kIndexThreads, 0, stream>>>(problem, positions, indices, rows);
  });
}

}  // namespace warpgather::max_pool2d
