#include "sampling/cuda/sorted_scatter/plan.h"

#include <algorithm>

#include "core/dtype.h"
#include "cuda/runtime.h"
#include "sampling/cuda/sorted_scatter/radix_sort.h"

namespace warpgather::sorted_scatter {
namespace {

// Larger inputs take several partitions. The keys then need three radix passes, not four.
constexpr int64_t kSamplesAtOnce = int64_t{1} << 25;
constexpr int64_t kGlobalKeysAtOnce = int64_t{1} << 24;

// A level one pixel high has the most cells.
int64_t offsets_for(int64_t rows, int64_t levels) {
  return 2 * rows + 3 * levels;
}

bool chunks_are_possible(const Sizes& sizes) {
  return sizes.dtype != DType::float64 &&
         offsets_for(sizes.level_rows, 1) <= 1 << (32 - kChunkPlaceBits);
}

// Every row looks into every chunk, which costs time and memory that grow with rows times samples.
// So chunks are used while their offsets are no larger than a float32 slice of the table, and the
// 8 bytes a sample that the global sort needs beyond its records.
bool chunks_pay(const Sizes& sizes) {
  if (!chunks_are_possible(sizes)) return false;
  const int64_t chunks = ceil_div(sizes.level_samples, kMaxChunkSamples);
  const int64_t samples = int64_t{sizes.levels} * sizes.level_samples;
  const int64_t slice = int64_t{sizes.rows} * sizes.slice_channels;
  return chunks == 1 ||
         2 * offsets_for(sizes.rows, sizes.levels) * chunks <= 4 * slice + 8 * samples;
}

}  // namespace

Plan make_plan(const Sizes& sizes, bool prefers_global) {
  const bool is_global = prefers_global || !chunks_pay(sizes);
  const int64_t chunks = is_global ? 1 : ceil_div(sizes.level_samples, kMaxChunkSamples);
  const int64_t level_keys = is_global ? offsets_for(sizes.level_rows, 1) : 0;
  int64_t tables = kSamplesAtOnce / sizes.levels / sizes.level_samples;
  if (is_global) tables = std::min(tables, kGlobalKeysAtOnce / sizes.levels / level_keys);
  return {.sizes = sizes,
          .sort = is_global ? Sort::global : Sort::chunks,
          .chunks = static_cast<int32_t>(chunks),
          .chunk_samples = static_cast<int32_t>(ceil_div(sizes.level_samples, chunks)),
          .chunk_offsets = offsets_for(sizes.rows, sizes.levels),
          .level_keys = static_cast<uint32_t>(level_keys),
          .tables_at_once = static_cast<int32_t>(
              std::clamp<int64_t>(tables, 1, int64_t{sizes.images} * sizes.heads))};
}

Buffers take_buffers(Arena& arena, const Plan& plan) {
  const int64_t levels = int64_t{plan.tables_at_once} * plan.sizes.levels;
  const int64_t samples = levels * plan.sizes.level_samples;
  const int64_t offsets = int64_t{plan.tables_at_once} * plan.chunks * plan.chunk_offsets;
  Buffers buffers{};
  if (plan.sort == Sort::chunks) {
    buffers.offsets = arena.take<uint16_t>(offsets);
    buffers.records[0] = arena.take<Record<float>>(samples);
    buffers.pairs[0].keys = arena.take<uint32_t>(samples);
    return buffers;
  }

  // The records take the middle buffer and whichever pair the sort did not end in.
  const auto take_pairs = [&] {
    return KeysAndPlaces{arena.take<uint32_t>(samples), arena.take<uint32_t>(samples)};
  };
  const int64_t record_bytes =
      plan.sizes.dtype == DType::float64 ? sizeof(Record<double>) : sizeof(Record<float>);
  buffers.pairs[0] = take_pairs();
  buffers.records[0] = buffers.pairs[0].keys;
  buffers.records[1] = arena.take<std::byte>(samples * (record_bytes - 8));
  buffers.pairs[1] = take_pairs();
  buffers.offsets = arena.take<int32_t>(offsets);
  buffers.sort_storage_bytes = radix_sort_storage_bytes(samples);
  buffers.sort_storage = arena.take<std::byte>(buffers.sort_storage_bytes);
  return buffers;
}

}  // namespace warpgather::sorted_scatter
