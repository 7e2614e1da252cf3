// Brings a tile into shared memory: its rows of the output's gradient, and its samples' records,
// counting-sorted by patch. Each patch of each level has a counter of its own.
#pragma once

#include <cub/block/block_scan.cuh>

#include "sampling/attention/cuda/patches/tile.cuh"

namespace warpgather::ms_deform_attn {

struct SortedTile {
  int records;      // In runs.
  int all_records;  // With the lone samples, whose patches have too few to be worth a run.
  int runs;         // Negative if the products cannot take the tile, and there are no records.
};

// A level's patches follow those of the level before.
__device__ __forceinline__ uint32_t patches_on(const Level& level) {
  return patches_along(level.height) * patches_along(level.width);
}

template <class Tile>
class PatchSort {
  using Quarter = typename Tile::Quarter;
  using Scan = cub::BlockScan<uint32_t, kPatchThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static constexpr uint32_t kMostLone = 2;
  static constexpr int kRunShift = 16;  // Runs and records are counted in one word.

  // A sample between its count and its record.
  struct Counted {
    uint32_t patch_and_tag;
    uint32_t place;
    Pair<float> fractions;
    float weight;
  };

  // A thread's quarters of the output's gradient.
  static constexpr int kRowsInFlight = 3;
  static constexpr int kRowsAtOnce = kRowsInFlight * kPatchThreads / 4;
  struct GradientRows {
    typename Quarter::Stored at[kRowsInFlight];
  };

  __device__ __forceinline__ static int& lone_count() {
    __shared__ int count;
    return count;
  }

 public:
  __device__ __forceinline__ explicit PatchSort(const Tile& tile) : tile_(tile), own_(tile.own()) {
#pragma unroll 1
    for (int index = 0; index < tile.problem.levels; ++index) {
      if (index == own_.level_index) first_patch_ = patches_;
      patches_ += patches_on(tile.levels[index]);
    }
  }

  // Run by the whole block.
  __device__ __forceinline__ SortedTile run() {
    const bool have_room = patches_ + kWarpSize <= tile_.params.shape.counters;
    if (!have_room) patches_ = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < count_vecs(); i += kPatchThreads) counts()[i] = {};
    if (threadIdx.x == 0) lone_count() = 0;
    // The first rows are in flight while the samples are read.
    GradientRows rows = read_gradients(0);
    Counted counted[kPatchRounds];
    bool is_finite = true;
    read(counted, [&] { is_finite = stage_gradients(0, rows); });
#pragma unroll 1
    for (int first = kRowsAtOnce; first < tile_.slots; first += kRowsAtOnce) {
      is_finite &= stage_gradients(first, read_gradients(first));
    }
    __syncthreads();
#pragma unroll
    for (Counted& one : counted) {
      one.place = atomicAdd(tile_.counts() + one.patch_and_tag / CellTag::kCount, 1);
    }
    const bool suits_products = __syncthreads_and(is_finite) & have_room;
    if (tile_.problem.softmax) find_softmaxes();
    // The vote tells the compiler that warps stay converged.
    if (!__all_sync(kWholeWarp, suits_products)) {
      __syncthreads();
      return {.runs = -1};
    }

    SortedTile sorted = scan();
    __syncthreads();
#pragma unroll
    for (Counted& one : counted) one.place += tile_.counts()[one.patch_and_tag / CellTag::kCount];
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kPatchRounds; ++round) write(round, counted[round], sorted.records);
    sorted.all_records = sorted.records + lone_count();
    __syncthreads();
    return sorted;
  }

 private:
  __device__ __forceinline__ uint4* counts() const {
    return reinterpret_cast<uint4*>(tile_.counts());
  }
  __device__ __forceinline__ int count_vecs() const { return (patches_ + 3) / 4; }

  // Calls `meanwhile` once the first loads are in flight.
  template <int kFirst = 0, class Meanwhile>
  __device__ __forceinline__ void read(Counted (&counted)[kPatchRounds],
                                       const Meanwhile& meanwhile) const {
    constexpr int kCount = smaller(Tile::kAtOnce, kPatchRounds - kFirst);
    // Skipped samples take counters that are never read, since a branch would cost more.
    const uint32_t skipped = (4 * count_vecs() + threadIdx.x % kWarpSize) * CellTag::kCount;
    const typename Tile::template Batch<kCount> batch(tile_, own_, kFirst);
    __syncwarp();
    if constexpr (kFirst == 0) meanwhile();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [cell, weight] = batch[i];
      const bool exists = tile_.slot_in(own_, kFirst + i) < tile_.slots;
      const uint32_t tag = CellTag::of(cell);
      const uint32_t patch = first_patch_ + patch_of_cell(cell.x) +
                             patch_of_cell(cell.y) * patches_along(own_.level.width);
      const bool counts = exists & (cell.counts != 0) & (patches_ > 0);
      counted[kFirst + i] = {
          .patch_and_tag = kept(counts ? patch * CellTag::kCount + tag : skipped),
          .fractions = PatchRecord::fractions(cell, tag),
          .weight = weight};
      if (tile_.problem.softmax && exists) tile_.numbers()[tile_.position_in(kFirst + i)] = weight;
    }
    if constexpr (kFirst + kCount < kPatchRounds) read<kFirst + kCount>(counted, meanwhile);
  }

  __device__ __forceinline__ GradientRows read_gradients(int first) const {
    const int channel = threadIdx.x % 4 * Quarter::kWidth;
    GradientRows rows;
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int slot = first + (i * kPatchThreads + threadIdx.x) / 4;
      const bool exists = slot < tile_.slots && channel < tile_.problem.channels;
      rows.at[i] =
          Quarter::read(tile_.tables(), tile_.gradient_row(exists ? slot : 0) + channel, exists);
    }
    return rows;
  }

  // Returns whether they are finite.
  __device__ __forceinline__ bool stage_gradients(int first, const GradientRows& rows) const {
    bool is_finite = true;
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const Quarter quarter = Quarter::of(rows.at[i]);
      is_finite &= quarter.is_finite();
      const int index = 4 * first + i * kPatchThreads + threadIdx.x;
      if (index < 4 * tile_.slots) tile_.gradients()[index] = quarter;
    }
    return is_finite;
  }

  __device__ __forceinline__ void find_softmaxes() const {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < tile_.slots; slot += kPatchThreads) {
      Softmax<float> softmax{.largest = -INFINITY, .scale = 0};
      tile_.for_each_number(slot,
                            [&](float logit) { softmax.largest = fmaxf(softmax.largest, logit); });
      tile_.for_each_number(slot, [&](float logit) { softmax.scale += softmax.unscaled(logit); });
      softmax.scale = reciprocal(softmax.scale);
      tile_.softmaxes()[slot] = softmax;
    }
  }

  // Turns each count into its patch's first place, and lists the runs.
  __device__ __forceinline__ SortedTile scan() const {
    __shared__ typename Scan::TempStorage storage;
    const int each = (count_vecs() + kPatchThreads - 1) / kPatchThreads;
    const int begin = threadIdx.x * each;
    const int end = min(begin + each, count_vecs());
    const auto as_run = [&](uint32_t count) {
      return count > kMostLone ? count + (1 << kRunShift) : 0;
    };
    uint32_t own = 0;
    uint32_t own_records = 0;
#pragma unroll 1
    for (int vec = begin; vec < end; ++vec) {
      const auto [x, y, z, w] = counts()[vec];
      own += as_run(x) + as_run(y) + as_run(z) + as_run(w);
      own_records += x + y + z + w;
    }
    const int own_lone = own_records - static_cast<uint16_t>(own);
    uint32_t lone_place = own_lone > 0 ? atomicAdd(&lone_count(), own_lone) : 0;
    uint32_t before = 0;
    uint32_t total = 0;
    Scan(storage).ExclusiveSum(own, before, total);
    const SortedTile sorted{.records = static_cast<uint16_t>(total),
                            .runs = static_cast<int>(total >> kRunShift)};
    lone_place += sorted.records;

    const auto first_place = [&](uint32_t count, int patch) -> uint32_t {
      if (count <= kMostLone) return (lone_place += count) - count;
      const auto first = static_cast<uint16_t>(before);
      tile_.runs()[before >> kRunShift] = {first, static_cast<uint16_t>(patch)};
      before += as_run(count);
      return first;
    };
#pragma unroll 1
    for (int vec = begin; own_records > 0 && vec < end; ++vec) {
      const auto [x, y, z, w] = counts()[vec];
      counts()[vec] = {first_place(x, 4 * vec), first_place(y, 4 * vec + 1),
                       first_place(z, 4 * vec + 2), first_place(w, 4 * vec + 3)};
    }
    if (threadIdx.x == 0) tile_.runs()[sorted.runs] = {static_cast<uint16_t>(sorted.records), 0};
    return sorted;
  }

  __device__ __forceinline__ void write(int round, const Counted& one, int first_lone) const {
    if (one.patch_and_tag >= patches_ * CellTag::kCount) return;
    const int slot = tile_.slot_in(own_, round);
    tile_.records()[one.place] =
        PatchRecord::of(one.patch_and_tag, one.fractions, tile_.weight_of(slot, one.weight));
    tile_.sources()[one.place] = slot;
    if (one.place >= first_lone) tile_.lone_patch(one.place) = one.patch_and_tag / CellTag::kCount;
    tile_.places()[tile_.position_in(round)] =
        one.place * kPlaceStep + (one.patch_and_tag & CellTag::kMirrored);
  }

  const Tile& tile_;
  const typename Tile::Own own_;
  uint32_t first_patch_ = 0;
  uint32_t patches_ = 0;
};

}  // namespace warpgather::ms_deform_attn
