#include "sampling/cuda/sorted_scatter/radix_sort.h"

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/runtime.h"

namespace warpgather::sorted_scatter {

size_t radix_sort_storage_bytes(int64_t count) {
  cub::DoubleBuffer<uint32_t> none;
  size_t bytes = 0;
  check_cuda(cub::DeviceRadixSort::SortPairs(nullptr, bytes, none, none, static_cast<int>(count)));
  return bytes;
}

int radix_sort(const Buffers& buffers, int64_t count, int64_t key_limit, cudaStream_t stream) {
  cub::DoubleBuffer<uint32_t> keys(buffers.pairs[0].keys, buffers.pairs[1].keys);
  cub::DoubleBuffer<uint32_t> places(buffers.pairs[0].places, buffers.pairs[1].places);
  size_t bytes = buffers.sort_storage_bytes;
  check_cuda(cub::DeviceRadixSort::SortPairs(buffers.sort_storage, bytes, keys, places,
                                             static_cast<int>(count), 0,
                                             std::bit_width<uint64_t>(key_limit - 1), stream));
  return keys.selector;
}

}  // namespace warpgather::sorted_scatter
