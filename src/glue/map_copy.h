// Copies between feature maps and the table of deformable aggregation, in either direction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "warpgather/context.h"

namespace warpgather::glue {

// [images, cameras, channels, pixels]. Strides are in elements.
struct MapView {
  void* data;
  int64_t image;
  int64_t camera;
  int64_t channel;
  int64_t pixel;
};

// One scale of some cameras. No size is 0.
struct MapCopy {
  MapView source;
  MapView target;
  int64_t images;
  int64_t cameras;
  int64_t channels;
  int64_t pixels;
};

// Elements have 2, 4 or 8 bytes, and are moved as bits.
void copy_maps(std::span<const MapCopy> copies, int element_bytes, const CpuContext& context);
void copy_maps(std::span<const MapCopy> copies, int element_bytes, const CudaContext& context);

// Calls `body.template operator()<Bits>()` with an unsigned type of that size.
template <class Body>
void dispatch_bits(int element_bytes, const Body& body) {
  if (element_bytes == 2) return body.template operator()<uint16_t>();
  if (element_bytes == 4) return body.template operator()<uint32_t>();
  body.template operator()<uint64_t>();
}

}  // namespace warpgather::glue
