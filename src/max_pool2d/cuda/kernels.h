// The interface between the CUDA engine and its kernels.
//
// Common windows have sliding-window kernels. A thread slides down a few columns, and keeps in
// registers what one row of windows shares with the next. It counts in steps. Forward, a step is a
// window. Backward, it is a stride's length of the padded input, from the start of the window of
// its number.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cuda/runtime.h"
#include "max_pool2d/engine.h"

namespace warpgather::max_pool2d {

enum class Pass : uint8_t { forward, backward };

inline constexpr int kLineBytes = 128;

// How many steps wide a sliding window is. Neighbouring windows at stride 1 share most of their
// taps. Wider sliding windows on planes of float32 lose more to bank conflicts than they save.
WARPGATHER_INLINE constexpr int sliding_width(Pass pass, int stride, int element_bytes,
                                              bool has_planes) {
  if (stride > 1) return 1;
  return pass == Pass::backward && has_planes && element_bytes == 2 ? 4 : 2;
}

// How many channels a sliding window takes. At stride 1 it holds more rows, so fewer fit in
// registers.
WARPGATHER_INLINE constexpr int sliding_channels(Pass pass, int stride, int element_bytes) {
  if (stride > 1) return kVecBytes / element_bytes;
  return pass == Pass::forward ? kVecBytes / 2 / element_bytes : 4;
}

// How many sliding windows of a plane one thread takes: a register has room for two 16-bit maxima.
WARPGATHER_INLINE constexpr int sliding_windows_per_thread(Pass pass, int element_bytes) {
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

// Calls `body.template operator()<T, kSize, kStride>()` if the problem has sliding windows, and
// says so.
template <class Body>
bool dispatch_sliding(const Problem& problem, const Body& body) {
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

inline bool has_sliding_kernel(const Problem& problem) {
  return dispatch_sliding(problem, [&]<class T, int kSize, int kStride>() {});
}

// Channels first: a block's tile is some whole planes, or some rows of one, and so contiguous.
struct TilePlan {
  int64_t blocks;
  int threads;
  int planes;
  int plane_tiles;  // Of a plane.
  int tile_steps;
  int strip_steps;      // A sliding window's share of a tile.
  int sliding_windows;  // Across a plane.
  // In shared memory, where the input or its gradient comes first.
  int output_offset;
  int positions_offset;
  int shared_bytes;
};

// Channels last: threads count through a run of vectors, sliding windows, runs, strips and images.
struct PixelPlan {
  int all_threads;
  int threads;
  int run_vecs;
  int sliding_windows;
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

// Forward: some lanes of a warp share a window.
struct SubwarpPlan {
  int lanes;
  int threads;
};

// The general kernels take any problem. A thread has one channel, or a vector of them.
inline constexpr int kGeneralVecBytes = 16;  // Forward.
inline constexpr int kStripChannels = 4;     // Backward: a word of positions.
inline constexpr int kStripThreads = 128;

// How many windows, one below the other, share their rows in a thread.
WARPGATHER_INLINE constexpr int overlapping_windows(bool has_vecs) {
  return has_vecs ? 4 : 8;
}

struct GeneralMaximaPlan {
  bool has_vecs;
  bool shares_rows;
  int threads;
};

struct StripPlan {
  bool has_vecs;
  int rows;
};

void launch_tiles(const Problem&, const ForwardData&, const TilePlan&, cudaStream_t);
void launch_tiles(const Problem&, const BackwardData&, const TilePlan&, cudaStream_t);

void launch_pixels(const Problem&, const ForwardData&, const PixelPlan&, cudaStream_t);
void launch_pixels(const Problem&, const BackwardData&, const PixelPlan&, cudaStream_t);

void launch_rings(const Problem&, const BackwardData&, const RingPlan&, cudaStream_t);

void launch_subwarps(const Problem&, const ForwardData&, const SubwarpPlan&, cudaStream_t);

void launch_scatter(const Problem&, const BackwardData&, cudaStream_t);

void launch_general(const Problem&, const ForwardData&, const GeneralMaximaPlan&, cudaStream_t);
void launch_general(const Problem&, const BackwardData&, const StripPlan&, cudaStream_t);

void launch_indices(const Problem&, const void* positions, int64_t* indices, cudaStream_t);

}  // namespace warpgather::max_pool2d
