// Takes a sorted tile through the products, which add to the value's gradient and leave the dot
// products in the records.
#pragma once

#include "cuda/async_copy.cuh"
#include "sampling/attention/cuda/patches/sort.cuh"

namespace warpgather::ms_deform_attn {

inline constexpr int kPatchWarps = kPatchThreads / kWarpSize;

// `number` counts through all levels.
__device__ __forceinline__ Patch patch_at(const Level* level, uint32_t number, bool follows) {
#pragma unroll 1
  for (; number >= patches_on(*level); ++level) number -= patches_on(*level);
  return Patch::of(*level, number, follows);
}

// A warp's work on one patch after another.
template <class Tile>
class PatchSums {
  using P = typename Tile::Products;

 public:
  __device__ __forceinline__ explicit PatchSums(const Tile& tile)
      : products_(tile.tables()),
        gradients_(kept_in_shared(tile.gradients() + P::t())),
        sources_(kept_in_shared(tile.sources() + P::g())),
        words_(kept_in_shared(&tile.records()[2 * P::t()].words[P::g() % kCorners])) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cells_[half] = kept(CellTag::around(P::g() / 2, P::g() % 2 + 2 * half));
    }
    pixel_ = kept(products_.has_value_channels() ? Patch::bit_of(P::g() / 2, P::g() % 2) : 0);
    line_shift_ = kept(products_.has_sum_channels() ? P::t() * kPatchPixels : 32);
  }

  // Takes the records from `first` to before `end`.
  __device__ __forceinline__ void add(const Patch& patch, int first, int end) {
    const int32_t row = patch.row + P::g() / 2 * patch.width + P::g() % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      products_.load_pixel(half, row + 2 * half, (patch.bits >> 2 * half & pixel_) != 0);
    }
    flush((patch.bits & Patch::kStepsRight) != 0);  // While those loads are in flight.
    row_ = kept(patch.row + P::t() * patch.width);
    columns_ = __funnelshift_rc(patch.bits, 0, line_shift_);
    products_.use_pixels();

    uint32_t* words = words_ + first * kCorners;
    const uint16_t* source = sources_ + first;
    int left = end - first;
#pragma unroll 1
    for (; left > P::kSamples;
         left -= P::kSamples, words += P::kSamples * kCorners, source += P::kSamples) {
      add_samples(words, {words[0], words[kCorners]}, *source);
    }
    const int own_left = left - 2 * P::t();
    add_samples(words, {own_left > 0 ? words[0] : 0, own_left > 1 ? words[kCorners] : 0},
                static_cast<int>(P::g()) < left ? *source : 0);
  }

  __device__ __forceinline__ void flush(bool steps_right = false) {
    products_.flush([&](int column) { return row_ + column; },
                    [&](int column) { return (columns_ & 1 << column) != 0; }, steps_right);
  }

 private:
  template <class Item>
  __device__ __forceinline__ static Item* kept_in_shared(Item* pointer) {
    return static_cast<Item*>(__cvta_shared_to_generic(kept(shared_address(pointer))));
  }

  // `words` are what is at `own`, or 0 for a sample that is past the last.
  __device__ __forceinline__ void add_samples(uint32_t* own, const uint32_t (&words)[2],
                                              uint32_t source) {
    const typename P::Quarter gradient = gradients_[4 * source];
    __syncwarp();  // The dots overwrite the words.
    const auto has_corner = [&](int half, int i) { return (words[i] & cells_[half]) != 0; };
    const auto coefficients = [&](int half) {
      return uint2{has_corner(half, 0) ? words[0] : 0, has_corner(half, 1) ? words[1] : 0};
    };
    const MmaSums dots = products_.add(gradient, {coefficients(0), coefficients(1)});
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float dot = has_corner(1, i) ? dots.at[1][i] : dots.at[0][i];
      if (has_corner(0, i) | has_corner(1, i)) own[i * kCorners] = __float_as_uint(dot);
    }
  }

  P products_;
  const typename P::Quarter* gradients_;
  const uint16_t* sources_;
  uint32_t* words_;
  uint32_t cells_[2];    // Around each of the lane's pixels.
  uint32_t pixel_;       // The first one's bit, unless the lane has no channels of the value.
  uint32_t line_shift_;  // To the bits of its line of the sums, or past all.
  // Of that line, in the patch that the sums are for.
  int32_t row_ = 0;
  uint32_t columns_ = 0;
};

struct RunAndPlace {
  int run;
  int place;
};

// Where a warp's share of the runs begins. A patch costs as much as some records.
__device__ __forceinline__ RunAndPlace start_of_share(const PatchRun* runs, SortedTile sorted,
                                                      int warp) {
  constexpr int kRunCost = 32;  // From 20 to 48 are within 2%.
  const int cost = (sorted.records + kRunCost * sorted.runs) * warp / kPatchWarps;
  int run = 0;
#pragma unroll 1
  for (int step = 1 << (31 - __clz(sorted.runs)); step > 0; step /= 2) {
    const int next = run + step;
    if (next < sorted.runs && runs[next].first + kRunCost * next <= cost) run = next;
  }
  return {run, min(cost - kRunCost * run, runs[run + 1].first)};
}

template <class Tile>
__device__ __forceinline__ void add_runs(const Tile& tile, SortedTile sorted) {
  constexpr int kEndShift = 17;  // A run's end travels in its patch's free bits.
  const int lane = threadIdx.x % kWarpSize;
  const PatchRun* runs = tile.runs();
  const RunAndPlace ends = start_of_share(runs, sorted, threadIdx.x / kWarpSize + lane % 2);
  int place = __shfl_sync(kWholeWarp, ends.place, 0);
  const int end_place = __shfl_sync(kWholeWarp, ends.place, 1);
  int run = __shfl_sync(kWholeWarp, ends.run, 0);
  if (place == runs[run + 1].first) ++run;

  PatchSums<Tile> sums(tile);
  // Each lane finds where one of the next patches is.
  for (; __any_sync(kWholeWarp, place < end_place); run += kWarpSize) {
    const int own_run = min(run + lane, sorted.runs - 1);
    const uint32_t number = runs[own_run].patch;
    const int own_end = min(runs[own_run + 1].first, end_place);
    Patch own =
        patch_at(tile.levels, number, lane > 0 && runs[max(own_run - 1, 0)].patch + 1 == number);
    own.bits |= own_end << kEndShift;
    const int count = __popc(__ballot_sync(kWholeWarp, own_end < end_place)) + 1;
#pragma unroll 1
    for (int nth = 0; nth < min(count, kWarpSize); ++nth) {
      const Patch patch{__shfl_sync(kWholeWarp, own.row, nth),
                        __shfl_sync(kWholeWarp, own.width, nth),
                        __shfl_sync(kWholeWarp, own.bits, nth)};
      const int end = patch.bits >> kEndShift;
      sums.add(patch, place, end);
      place = end;
    }
  }
  sums.flush();
}

// The corners of a lone sample, in the order of its record's words.
struct LoneCorners {
  static constexpr int kAcrossShift = kCorners;
  static constexpr int kDownShift = kAcrossShift + 2;

  int32_t row;
  // From the lowest: which are on the map; one more than the step to the odd column; the step to
  // the odd line.
  int32_t bits;

  __device__ __forceinline__ static LoneCorners of(const Patch& patch, uint32_t word) {
    const uint32_t tag = __ffs(word) - 1;
    const int x = tag % CellTag::kLine;
    const int y = tag / CellTag::kLine;
    const int column = x > 0 ? 2 : 0;
    const int line = y > 0 ? 2 : 0;
    const int across = x == 1 ? -1 : 1;
    const int down = y == 1 ? -1 : 1;
    int32_t bits = down * patch.width * (1 << kDownShift) + ((across + 1) << kAcrossShift);
#pragma unroll
    for (int index = 0; index < kCorners; ++index) {
      const uint32_t pixel = Patch::bit_of(line + index / 2 * down, column + index % 2 * across);
      bits |= (patch.bits & pixel) != 0 ? 1 << index : 0;
    }
    return {patch.row + line * patch.width + column, bits};
  }

  __device__ __forceinline__ LoneCorners of_lane(int lane) const {
    return {__shfl_sync(kWholeWarp, row, lane), __shfl_sync(kWholeWarp, bits, lane)};
  }
  __device__ __forceinline__ bool has(int index) const { return (bits >> index & 1) != 0; }
  __device__ __forceinline__ int32_t row_of(int index) const {
    return row + index % 2 * ((bits >> kAcrossShift & 3) - 1) + index / 2 * (bits >> kDownShift);
  }
};

// The 16 pixels of the products are then the corners of four samples, a line for each.
template <class Tile>
__device__ __forceinline__ void add_lone_samples(const Tile& tile, int begin, int end) {
  using P = typename Tile::Products;
  const int share =
      (end - begin + kPatchPixels * kPatchWarps - 1) / (kPatchPixels * kPatchWarps) * kPatchPixels;
  begin += warp_in_block() * share;
  end = min(begin + share, end);
  P products(tile.tables());
  for (int first = begin; __any_sync(kWholeWarp, first < end); first += kWarpSize) {
    const int own_place = first + threadIdx.x % kWarpSize;
    LoneCorners own{};
    if (own_place < end) {
      own = LoneCorners::of(patch_at(tile.levels, tile.lone_patch(own_place), false),
                            tile.records()[own_place].words[0]);
    }
    __syncwarp();
#pragma unroll 1
    for (int nth = 0; nth < kWarpSize && first + nth < end; nth += kPatchPixels) {
      const int line = P::g() / 2;
      const LoneCorners corners = own.of_lane(nth + line);
      const bool has_sample = P::t() == line / 2 && first + nth + line < end;
      uint32_t* words = &tile.records()[first + nth + line].words[P::g() % 2];
      uint2 coefficients[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = P::g() % 2 + 2 * half;
        products.load_pixel(half, corners.row_of(index),
                            corners.has(index) & products.has_value_channels());
        const uint32_t word = has_sample ? words[2 * half] : 0;
        coefficients[half] = line % 2 == 0 ? uint2{word, 0} : uint2{0, word};
      }
      const uint32_t source = tile.sources()[min(first + nth + P::g() % kPatchPixels, end - 1)];
      const LoneCorners summed = own.of_lane(nth + P::t());
      products.use_pixels();
      const MmaSums dots = products.add(tile.gradients()[4 * source + P::t()], coefficients);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (has_sample)
          words[2 * half] = __float_as_uint(line % 2 == 0 ? dots.at[half][0] : dots.at[half][1]);
      }
      products.flush([&](int index) { return summed.row_of(index); },
                     [&](int index) { return summed.has(index) & products.has_sum_channels(); },
                     false);
    }
  }
}

// For any gradient, and by one thread. Returns the corners' dot products.
template <class T>
__device__ __forceinline__ PatchRecord add_sample_exactly(const PatchTables& tables,
                                                          const Sample<float>& sample, int width,
                                                          const T* gradient) {
  using Two = Vec<T, 2>;
  const auto& [cell, weight] = sample;
  const auto factors = corner_coefficients(line_weights(cell.fx, cell.fy, weight));
  float dots[kCorners] = {};
#pragma unroll 1
  for (int channel = 0; channel < tables.channels; channel += 2) {
    const Two own = Two::read(gradient + channel);
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      const int32_t row = corner_row_or_none(cell, width, corner);
      if (row < 0) continue;
      const auto value =
          load_row<Two>(tables.values + channel * sizeof(T), row, tables.value_stride);
      float terms[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        dots[corner] += own[i] * value[i];
        terms[i] = own[i] * factors.at[corner];
      }
      atomic_add_if(true, offset_by(tables.sums + channel, row, tables.sum_stride), terms);
    }
  }
  PatchRecord record;
  memcpy(record.words, dots, sizeof(dots));
  return record;
}

// For a tile that the products cannot take. Each sample's record is at its own position.
template <class Tile>
__device__ __forceinline__ void add_exactly(const Tile& tile) {
  const auto own = tile.own();
#pragma unroll 1
  for (int round = 0; tile.slot_in(own, round) < tile.slots; ++round) {
    const int slot = tile.slot_in(own, round);
    const int position = tile.position_in(round);
    Sample<float> sample = typename Tile::template Batch<1>(tile, own, round)[0];
    sample.weight = tile.weight_of(slot, sample.weight);
    tile.records()[position] =
        add_sample_exactly(tile.tables(), sample, own.level.width, tile.gradient_row(slot));
    tile.places()[position] = position * kPlaceStep;
  }
}

}  // namespace warpgather::ms_deform_attn
