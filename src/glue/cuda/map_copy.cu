// All scales in one launch.
//
// Work:     a block takes a tile of 64 channels and 64 pixels of one camera.
// Shared:   the tile.
// Schedule: read it along the source's adjacent elements, and write it along the target's.
// Limit:    memory bandwidth.
#include <algorithm>

#include "core/divisor.h"
#include "cuda/launch.cuh"
#include "glue/map_copy.h"

namespace warpgather::glue {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;
constexpr int kLaunchCopies = 8;
constexpr Checker kCheck("feature_maps_format");

struct TiledCopy {
  MapCopy copy;
  bool reads_vecs;
  bool writes_vecs;
  unsigned end_block;
  // A block's index is made of these, the fastest-varying first.
  Divisor channel_tiles;
  Divisor pixel_tiles;
  Divisor cameras;
};

struct CopyParams {
  TiledCopy at[kLaunchCopies];
};

struct TilePlace {
  int image;
  int camera;
  int64_t channel;
  int64_t pixel;
  int channels;
  int pixels;
};

template <class Bits>
constexpr int kPitch = kSide + (sizeof(Bits) == 2 ? 2 : 1);  // Spreads a column over the banks.

// Between the view and `tile`, which is [pixel][channel], `kWidth` adjacent elements at a time.
template <class Bits, int kWidth, bool kReads>
__device__ __forceinline__ void move_tile(const MapView& view, const TilePlace& place, Bits* tile) {
  struct alignas(kWidth * sizeof(Bits)) Elements {
    Bits at[kWidth];
  };
  constexpr int kLanes = kSide / kWidth;
  constexpr int kLineStep = kThreads / kLanes;
  constexpr int kSteps = kSide / kLineStep;
  const bool has_rows = view.channel == 1;
  const int first = threadIdx.x % kLanes * kWidth;
  const int first_line = threadIdx.x / kLanes;
  if (first >= (has_rows ? place.channels : place.pixels)) return;
  const int lines = (has_rows ? place.pixels : place.channels) - first_line;
  const int64_t stride = has_rows ? view.pixel : view.channel;
  Bits* outside = static_cast<Bits*>(view.data) + place.image * view.image +
                  place.camera * view.camera + place.channel * view.channel +
                  place.pixel * view.pixel + first * (has_rows ? 1 : view.pixel) +
                  first_line * stride;
  __builtin_assume(__isGlobal(outside));
  const int tile_line = has_rows ? kPitch<Bits> : 1;
  const int tile_element = has_rows ? 1 : kPitch<Bits>;
  tile += first_line * tile_line + first * tile_element;
  const auto in_memory = [&](int step) -> Elements& {
    return *reinterpret_cast<Elements*>(outside + step * kLineStep * stride);
  };

  Elements held[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (kReads && step * kLineStep < lines) held[step] = in_memory(step);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (!kReads && step * kLineStep >= lines) break;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Bits& staged = tile[step * kLineStep * tile_line + i * tile_element];
      kReads ? staged = held[step].at[i] : held[step].at[i] = staged;
    }
    if (!kReads) in_memory(step) = held[step];
  }
}

template <class Bits>
__global__ __launch_bounds__(kThreads) void map_copy_kernel(
    const __grid_constant__ CopyParams params) {
  constexpr int kWidth = kVecBytes / sizeof(Bits);
  __shared__ Bits tile[kSide * kPitch<Bits>];
  const TiledCopy* own = params.at;
  int image = blockIdx.x;
  for (; blockIdx.x >= own->end_block; ++own) image = blockIdx.x - own->end_block;
  const MapCopy& copy = own->copy;
  const int64_t channel = int64_t{own->channel_tiles.take_remainder(image)} * kSide;
  const int64_t pixel = int64_t{own->pixel_tiles.take_remainder(image)} * kSide;
  const int camera = own->cameras.take_remainder(image);
  const TilePlace place{
      .image = image,
      .camera = camera,
      .channel = channel,
      .pixel = pixel,
      .channels = static_cast<int>(smaller<int64_t>(copy.channels - channel, kSide)),
      .pixels = static_cast<int>(smaller<int64_t>(copy.pixels - pixel, kSide))};
  own->reads_vecs ? move_tile<Bits, kWidth, true>(copy.source, place, tile)
                  : move_tile<Bits, 1, true>(copy.source, place, tile);
  __syncthreads();
  own->writes_vecs ? move_tile<Bits, kWidth, false>(copy.target, place, tile)
                   : move_tile<Bits, 1, false>(copy.target, place, tile);
}

bool has_vecs(const MapCopy& copy, const MapView& view, int element_bytes) {
  const bool has_rows = view.channel == 1;
  const int64_t counts = view.image | view.camera |
                         (has_rows ? copy.channels | view.pixel : copy.pixels | view.channel);
  return (has_rows || view.pixel == 1) && counts % (kVecBytes / element_bytes) == 0 &&
         is_aligned(view.data, kVecBytes);
}

}  // namespace

void copy_maps(std::span<const MapCopy> copies, int element_bytes, const CudaContext& context) {
  while (!copies.empty()) {
    const size_t count = std::min<size_t>(copies.size(), kLaunchCopies);
    CopyParams params{};
    unsigned blocks = 0;
    for (size_t i = 0; i < count; ++i) {
      const MapCopy& copy = copies[i];
      const int64_t channel_tiles = ceil_div(copy.channels, kSide);
      const int64_t pixel_tiles = ceil_div(copy.pixels, kSide);
      blocks =
          checked_grid(kCheck, blocks + copy.images * copy.cameras * channel_tiles * pixel_tiles);
      params.at[i] = {.copy = copy,
                      .reads_vecs = has_vecs(copy, copy.source, element_bytes),
                      .writes_vecs = has_vecs(copy, copy.target, element_bytes),
                      .end_block = blocks,
                      .channel_tiles = Divisor(channel_tiles),
                      .pixel_tiles = Divisor(pixel_tiles),
                      .cameras = Divisor(copy.cameras)};
    }
    dispatch_bits(element_bytes, [&]<class Bits>() {
      launch_kernel(map_copy_kernel<Bits>, Grid(blocks, kThreads, 0, context.stream), params);
    });
    copies = copies.subspan(count);
  }
}

}  // namespace warpgather::glue
