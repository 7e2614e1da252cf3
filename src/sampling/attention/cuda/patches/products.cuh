// For 16 pixels and eight samples, a warp's work is three matrix products.
//
//   dots   [16 pixels, 8 samples]   = value [16 pixels, channels] x gradients [channels, 8 samples]
//   turned [channels, 8 samples]    = identity x gradients, which changes only their fragments
//   sums   [channels, 16 pixels]   += turned x coefficients [8 samples, 16 pixels]
//
// The first two are exact in 16 bits. The third is in TensorFloat-32, whose range needs no scaling.
// Lane 4g + t has the dots and coefficients of samples 2t and 2t + 1, for the pixels in line g / 2
// and columns g % 2 and g % 2 + 2. It has an eighth of the channels of the sums of line t.
#pragma once

#include "cuda/atomic.cuh"
#include "cuda/warp.cuh"
#include "sampling/attention/cuda/patches/patch.cuh"

namespace warpgather {

// One head of one image. Strides are in bytes.
struct PatchTables {
  const std::byte* values;
  int32_t value_stride;
  float* sums;
  int32_t sum_stride;
  int32_t channels;
  bool reads_halves;  // Of the quarters of a row.
};

// A quarter of a row, as the fragments of one or two products over 16 channels.
template <class T, int kChannels>
struct RowQuarter {
  static constexpr int kWidth = kChannels / 4;
  static constexpr int kTiles = kChannels / 16;
  using Stored = Vec<T, kWidth>;

  alignas(Stored) uint2 tiles[kTiles];

  // This lane's. Zeros if it does not exist, and past the last channel.
  __device__ __forceinline__ static Stored read(const PatchTables& tables, const void* quarter,
                                                bool exists) {
    Stored stored;
    if (!tables.reads_halves) {
      if (exists) stored = Stored::read_now(quarter);
      return stored;
    }
    using Half = Vec<T, kWidth / 2>;
    Half halves[2];
    if (exists) halves[0] = Half::read_now(quarter);
    if (exists && threadIdx.x % 4 * kWidth + kWidth / 2 < tables.channels) {
      halves[1] = Half::read_now(static_cast<const Half*>(quarter) + 1);
    }
    memcpy(&stored, halves, sizeof(stored));
    return stored;
  }

  // With two tiles, this order gives a lane adjacent channels of the sums.
  __device__ __forceinline__ static RowQuarter of(const Stored& stored) {
    if constexpr (kTiles == 1) {
      return {{stored.words}};
    } else {
      return {{{stored.words.x, stored.words.z}, {stored.words.y, stored.words.w}}};
    }
  }

  __device__ __forceinline__ bool is_finite() const {
    constexpr uint32_t kLowestBits = std::is_same_v<T, BFloat16> ? 0x00800080 : 0x04000400;
    constexpr uint32_t kSignBits = 0x80008000;
    constexpr uint32_t kExponentBits = kSignBits - kLowestBits;
    uint32_t carries = 0;
#pragma unroll
    for (const auto [x, y] : tiles) {
      carries |= ((x & kExponentBits) + kLowestBits) | ((y & kExponentBits) + kLowestBits);
    }
    return (carries & kSignBits) == 0;
  }
};

// The output's gradient must be finite, since zeros are multiplied by it.
template <class T, int kChannels>
class Products {
 public:
  using Quarter = RowQuarter<T, kChannels>;
  static constexpr int kTiles = Quarter::kTiles;
  static constexpr int kLaneSums = 2 * kTiles;
  static constexpr int kSamples = 8;

  __device__ __forceinline__ static uint32_t g() { return threadIdx.x % kWarpSize / 4; }
  __device__ __forceinline__ static uint32_t t() { return threadIdx.x % 4; }

  __device__ __forceinline__ explicit Products(const PatchTables& tables) : tables_(tables) {
    constexpr uint32_t kOne = std::is_same_v<T, BFloat16> ? 0x3f80 : 0x3c00;
    const uint32_t first = g() == 2 * t() ? kOne : 0;
    const uint32_t second = g() == 2 * t() + 1 ? kOne : 0;
    identity_ = {kept(first), kept(first << 16), kept(second), kept(second << 16)};
  }

  __device__ __forceinline__ bool has_value_channels() const {
    return t() * Quarter::kWidth < tables_.channels;
  }
  __device__ __forceinline__ bool has_sum_channels() const {
    return g() * kLaneSums < tables_.channels;
  }

  // One of the lane's two pixels. It is left as it arrives until `use_pixels`.
  __device__ __forceinline__ void load_pixel(int half, int32_t row, bool exists) {
    const std::byte* first = tables_.values + t() * sizeof(Quarter);
    pixels_[half] = Quarter::read(tables_, offset_by(first, row, tables_.value_stride), exists);
  }

  __device__ __forceinline__ void use_pixels() {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint2 left = Quarter::of(pixels_[0]).tiles[tile];
      const uint2 right = Quarter::of(pixels_[1]).tiles[tile];
      value_[tile] = {moved(left.x), moved(right.x), moved(left.y), moved(right.y)};
    }
  }

  // `gradient` is of sample g. Coefficients and the dots are [the lane's pixel, its sample].
  __device__ __forceinline__ MmaSums add(const Quarter& gradient, const uint2 (&coefficients)[2]) {
    MmaSums dots{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      MmaSums turned{};
      mma<T>(turned, identity_, gradient.tiles[tile]);
      mma<T>(dots, value_[tile], gradient.tiles[tile]);
      const auto word = [&](int row, int column) {
        return __float_as_uint(moved(turned.at[row][column]));
      };
      const uint4 channels{word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_tf32(sums_[tile][half], channels, coefficients[half]);
      }
    }
    return dots;
  }

  // Adds the sums of the lane's line to their rows of the table, and starts them again. For a step
  // to the right, the last column stays as the first.
  template <class RowOf, class Exists>
  __device__ __forceinline__ void flush(const RowOf& row_of, const Exists& exists,
                                        bool steps_right) {
#pragma unroll
    for (int column = 0; column < kPatchPixels; ++column) {
      float own[kLaneSums];
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) {
        own[i] = moved(sum(column, i));
        bits |= __float_as_uint(own[i]);
        sum(column, i) = column == 0 && steps_right ? sum(kPatchCells, i) : 0;
      }
      // Many pixels at the edge of a tile's reach get nothing.
      const bool stays = column == kPatchCells && steps_right;
      atomic_add_if(exists(column) & (bits != 0) & !stays,
                    offset_by(tables_.sums + g() * kLaneSums, row_of(column), tables_.sum_stride),
                    own);
    }
  }

 private:
  // Copies that the assembler cannot see through. It would otherwise keep operands in the order in
  // which they are loaded or stored, and reorder them for each product.
  __device__ __forceinline__ uint32_t moved(uint32_t word) const {
    return word ^ tables_.value_stride >> 31;
  }
  __device__ __forceinline__ static float moved(float real) { return __fadd_rn(real, 0); }

  __device__ __forceinline__ float& sum(int column, int channel) {
    return sums_[channel / 2][column / 2].at[channel % 2][column % 2];
  }

  const PatchTables tables_;
  uint4 identity_;
  typename Quarter::Stored pixels_[2];
  uint4 value_[kTiles];
  MmaSums sums_[kTiles][2] = {};
};

}  // namespace warpgather
