// The border between the CUDA engine and its kernels.
//
// Common windows have walkers: threads that go down a few columns, and keep in registers what
// one row of windows shares with the next. Walkers count in steps. Forward, a step is a window.
// Backward, it is a stride's length of the padded input, from the start of the window of its
// number.
#pragma once

#include <cstdint>

#include "common/cuda/runtime.h"
#include "common/dtype.h"
#include "max_pool2d/engine.h"

namespace warpgather::max_pool2d {

enum class Pass : uint8_t { forward, backward };

inline constexpr int kLineBytes = 128;

// How many steps wide a walker is. Neighbouring windows at stride 1 share most of their taps. Wider
// walkers on planes of float32 lose more to bank conflicts than they save.
WARPGATHER_INLINE constexpr int walker_width(Pass pass, int stride, int element_bytes,
                                             bool has_planes) {
  if (stride > 1) return 1;
  return pass == Pass::backward && has_planes && element_bytes == 2 ? 4 : 2;
}

// How many channels a walker takes. At stride 1 it holds more rows, so fewer fit in registers.
WARPGATHER_INLINE constexpr int walker_channels(Pass pass, int stride, int element_bytes) {
  if (stride > 1) return kPacketBytes / element_bytes;
  return pass == Pass::forward ? kPacketBytes / 2 / element_bytes : 4;
}

// How many walkers of a plane one thread takes: a register has room for two 16-bit maxima.
WARPGATHER_INLINE constexpr int walkers_in_a_thread(Pass pass, int element_bytes) {
  return pass == Pass::forward && element_bytes == 2 ? 2 : 1;
}

// Of positions: see `Problem`.
WARPGATHER_INLINE constexpr int row_pitch(int kernel) {
  return kernel <= 2 ? 2 : kernel <= 4 ? 4 : 8;
}

WARPGATHER_INLINE Range steps_of(Pass pass, const Side& side, int stride) {
  if (pass == Pass::forward) return {0, side.outputs};
  return {side.padding / stride, (side.inputs + side.padding - 1) / stride + 1};
}

// Calls `body.template operator()<T, kSize, kStride>()` if the problem has walkers, and says so.
template <class Body>
bool dispatch_walker(const Problem& problem, const Body& body) {
  const auto is = [&]<int kSize, int kStride>() {
    for (const Side& side : {problem.y, problem.x}) {
      if (side.kernel != kSize || side.stride != kStride || side.dilation != 1) return false;
    }
    dispatch_computed_in<float>(problem.dtype,
                                [&]<class T>() { body.template operator()<T, kSize, kStride>(); });
    return true;
  };
  return problem.dtype != DType::float64 &&
         (is.template operator()<2, 2>() || is.template operator()<3, 2>() ||
          is.template operator()<3, 1>() || is.template operator()<5, 1>());
}

inline bool has_walkers(const Problem& problem) {
  return dispatch_walker(problem, [&]<class T, int kSize, int kStride>() {});
}

// Channels first: a block's tile is some whole planes, or a band of one, and so contiguous.
struct TilePlan {
  int64_t blocks;
  int threads;
  int planes;
  int bands;  // Of a plane.
  int band_steps;
  int strip_steps;  // A walker's share of a band.
  int walkers;      // Across a plane.
  // In shared memory, where the input or its gradient comes first.
  int output_offset;
  int positions_offset;
  int shared_bytes;
};

// Channels last: threads count through a run of packets, walkers, runs, strips and images.
struct PixelPlan {
  int all_threads;
  int threads;
  int run_packets;
  int walkers;
  int runs;
  int strips;
  int strip_steps;
  int rows_ahead;  // Of prefetches, at stride 1.
};

// Pixels that leave a ring together.
inline constexpr int kRingStep = 4;

// How many channels a thread with a ring takes: a word of them.
WARPGATHER_INLINE constexpr int ring_channels(int element_bytes) {
  return element_bytes == 2 ? 2 : 1;
}

// Channels last, backward: blocks count through slices of channels, strips of pixels, and images.
struct RingPlan {
  int slices;
  int strips;
  int strip_pixels;
  int shared_bytes;
};

// Channels first, forward: some lanes of a warp share a window.
struct TeamPlan {
  int lanes;
  int threads;
};

// The general kernels take any problem. A thread has one channel, or a packet of them.
inline constexpr int kGeneralPacketBytes = 16;  // Forward.
inline constexpr int kStripChannels = 4;        // Backward: a word of positions.
inline constexpr int kStripThreads = 128;

// How many windows, one below the other, share their rows in a thread.
WARPGATHER_INLINE constexpr int overlapping_windows(bool has_packets) {
  return has_packets ? 4 : 8;
}

struct GeneralMaximaPlan {
  bool has_packets;
  bool shares_rows;
  int threads;
};

struct StripPlan {
  bool has_packets;
  int rows;
};

void launch_tiles(const Problem&, const ForwardData&, const TilePlan&, cudaStream_t);
void launch_tiles(const Problem&, const BackwardData&, const TilePlan&, cudaStream_t);

void launch_pixels(const Problem&, const ForwardData&, const PixelPlan&, cudaStream_t);
void launch_pixels(const Problem&, const BackwardData&, const PixelPlan&, cudaStream_t);

void launch_rings(const Problem&, const BackwardData&, const RingPlan&, cudaStream_t);

void launch_teams(const Problem&, const ForwardData&, const TeamPlan&, cudaStream_t);

void launch_general(const Problem&, const ForwardData&, const GeneralMaximaPlan&, cudaStream_t);
void launch_general(const Problem&, const BackwardData&, const StripPlan&, cudaStream_t);

void launch_indices(const Problem&, const void* positions, int64_t* indices, cudaStream_t);

}  // namespace warpgather::max_pool2d
