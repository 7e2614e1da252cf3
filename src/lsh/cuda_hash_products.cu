// The hash on tensor cores, with the bits that the butterflies of the definition give.
//
// A part's three rounds are one matrix of integers, each at most width^1.5 and so exact in float16.
// A product with it rounds differently from the butterflies, but both are so near the true result
// that their signs can differ only close to zero. The one code in a thousand that has such a bit is
// made again by butterflies.
#include <cfloat>

#include "common/cuda/exchange.cuh"
#include "lsh/cuda_hash.cuh"
#include "lsh/cuda_mma.cuh"
#include "lsh/cuda_quads.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kOctet = 8;  // Hashes: the columns of a product, which gives one bit of each.

// Relative to the length of a part's result, and in units of 2^-24: the butterflies are off by at
// most 21, the halves by 4, and each of up to 8 products that truncate 17 terms to 24 bits by 34.
template <int kWidth>
constexpr float kMostError = kWidth <= 64 ? 0x1p-16F : 0x1p-15F;

// Of 16 tokens. They share each read of the matrix.
template <int kWidth>
constexpr int kWarpTiles = kWidth <= 64 ? 2 : 1;

// A vector across a warp: lane l has channels l, l + 32 and so on.
template <int kWidth>
struct SpreadVector {
  static constexpr int kEach = kWidth / kWarpSize;
  float at[kEach];

  __device__ __forceinline__ static int channel(int i) {
    return i * kWarpSize + threadIdx.x % kWarpSize;
  }

  __device__ __forceinline__ static SpreadVector signs(const Hasher& hasher, int32_t entry,
                                                       int round, int32_t part) {
    const int32_t* given =
        hasher.signs + entry * hasher.entry_signs() + (round * hasher.parts + part) * kWidth;
    SpreadVector found;
#pragma unroll
    for (int i = 0; i < kEach; ++i) found.at[i] = __ldg(given + channel(i)) > 0 ? 1.0F : -1.0F;
    return found;
  }

  __device__ __forceinline__ void multiply(const SpreadVector& other) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) at[i] *= other.at[i];
  }

  __device__ __forceinline__ void transform() {
    butterflies<kEach / 2>(at);
    butterflies_across_lanes(at, kWarpSize);
  }
};

// Row `bit` of a hash's part of the matrix, negated so that sign bits mark the positive results.
// They lie as [entries, octets, bits, width / 32, lanes, 8], as products take them.
template <int kWidth>
__global__ void __launch_bounds__(kOctet* kWarpSize)
    projection_kernel(Hasher hasher, int32_t hashes, uint32_t octets, __half* projections) {
  const int bit = blockIdx.x % hasher.code_bits;
  const int32_t entry = blockIdx.x / hasher.code_bits / octets;
  const int column = warp_in_block();
  const int32_t hash = min(
      static_cast<int32_t>(blockIdx.x / hasher.code_bits % octets) * kOctet + column, hashes - 1);
  const int32_t part = hash / hasher.codes_per_part;
  const int row = hash % hasher.codes_per_part * hasher.code_bits + bit;
  using Vector = SpreadVector<kWidth>;
  Vector signs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    signs[round] = Vector::signs(hasher, entry, round, part);
  Vector z;
#pragma unroll
  for (int i = 0; i < Vector::kEach; ++i)
    z.at[i] = __popc(row & Vector::channel(i)) % 2 == 0 ? -1.0F : 1.0F;
#pragma unroll
  for (int round = kRounds - 1; round >= 0; --round) {
    z.multiply(signs[round]);
    if (round > 0) z.transform();
  }
  const int lane = threadIdx.x % kWarpSize;
  const int place = (4 * column + lane / 4 % 4) * 8 + lane / 16 * kQuad + lane % kQuad;
#pragma unroll
  for (int i = 0; i < Vector::kEach; ++i) {
    projections[int64_t{blockIdx.x} * kOctet * kWidth + i * kOctet * kWarpSize + place] =
        __float2half_rn(z.at[i]);
  }
}

// By the definition. Called by a whole warp.
template <int kWidth>
__device__ __noinline__ uint32_t exact_code(const Hasher& hasher, const Rows& rows, int32_t entry,
                                            int32_t token, int32_t hash) {
  using Vector = SpreadVector<kWidth>;
  const int64_t row = rows.offset(entry, token);
  Vector signs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    signs[round] = Vector::signs(hasher, entry, round, hash / hasher.codes_per_part);
  Vector z{};
  with_stored_type<float>(rows.dtype, [&]<class T>() {
#pragma unroll
    for (int i = 0; i < Vector::kEach; ++i) {
      const int channel = Vector::channel(i);
      if (channel < rows.channels)
        z.at[i] = read_element<T>(rows.data, row + channel * rows.channel_stride);
    }
  });
#pragma unroll
  for (const Vector& round : signs) {
    z.multiply(round);
    z.transform();
  }
  const int first = hash % hasher.codes_per_part * hasher.code_bits;
  uint32_t words[2]{};
#pragma unroll
  for (int i = 0; i < Vector::kEach; ++i) {
    const uint32_t positive = __ballot_sync(kWholeWarp, z.at[i] > 0);
    if (i == first / kWarpSize) words[0] = positive;
    if (i == first / kWarpSize + 1) words[1] = positive;
  }
  return __funnelshift_r(words[0], words[1], first) & ((1U << hasher.code_bits) - 1);
}

// Four lanes hold a token, with every fourth quad each.
template <int kWidth>
struct Token {
  static constexpr int kSteps = kWidth / 16;
  static constexpr float kIsKnown = -1;

  SplitWord words[kSteps][2];
  // A result that is no larger than this has an uncertain sign. kIsKnown if every code is `code`.
  float margin;
  uint32_t code;

  __device__ __forceinline__ void set(const Quad<float> (&quads)[kSteps], bool present,
                                      uint32_t absent) {
    float squares = 0;
    uint32_t any_bits = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const float x = quads[i / kQuad].at[i % kQuad];
      squares += x * x;
      any_bits |= __float_as_uint(x);
    }
    squares += __shfl_xor_sync(kWholeWarp, squares, 1);
    squares += __shfl_xor_sync(kWholeWarp, squares, 2);
    const bool is_zero =
        (__ballot_sync(kWholeWarp, any_bits << 1 != 0) >> (threadIdx.x % kWarpSize & ~3) & 15) == 0;
    // To a length from 2^13 to 2^14.
    const float factor = power_of_two(13 - (((__float_as_int(squares) >> 23) - 127) >> 1));
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float* pair = quads[i / 2].at + i % 2 * 2;
      words[i / 2][i % 2] = split(pair[0] * factor, pair[1] * factor);
    }
    const bool is_measured = squares > 0x1p-100F && squares < 0x1p100F;
    margin = is_measured ? __fsqrt_rn(squares * kWidth) * factor * (kWidth * kMostError<kWidth>)
                         : INFINITY;
    if (!present || is_zero || isnan(squares)) margin = kIsKnown;
    code = present ? 0 : absent;
  }
};

// 16-bit tokens need no low halves.
template <int kWidth, bool kHasLows>
__global__ void __launch_bounds__(kThreads, 4)
    product_kernel(const __grid_constant__ HashJob job, const uint4* __restrict__ projections) {
  constexpr int kSteps = kWidth / 16;
  constexpr int kTiles = kWarpTiles<kWidth>;
  const HashShare share = job.share();
  const HashSide& side = share.side;
  const int lane = threadIdx.x % kWarpSize;
  const int32_t first_token = share.first_token + warp_in_block() * 16 * kTiles;
  if (first_token >= side.tokens) return;
  const auto token_of = [&](int row, int any_lane) { return first_token + 8 * row + any_lane / 4; };

  Token<kWidth> tokens[2 * kTiles];
  {
    Quad<float> quads[2 * kTiles][kSteps];
    const int64_t first_row = side.vectors.rows.offset(share.entry, 0);
    with_stored_type<float>(side.vectors.rows.dtype, [&]<class T>() {
      with_reader<T>(side.vectors, [&](const auto& read) {
        Quad<T> stored[2 * kTiles][kSteps];
#pragma unroll
        for (int i = 0; i < 2 * kTiles * kSteps; ++i) {
          const int32_t token = min(token_of(i / kSteps, lane), side.tokens - 1);
          stored[i / kSteps][i % kSteps] =
              read(first_row + token * side.vectors.rows.token_stride, i % kSteps * 4 + lane % 4);
        }
#pragma unroll
        for (int i = 0; i < 2 * kTiles * kSteps; ++i)
          quads[i / kSteps][i % kSteps] = widened<float>(stored[i / kSteps][i % kSteps]);
      });
    });
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      const int32_t token = token_of(row, lane);
      tokens[row].set(quads[row], token < side.tokens && is_present(side.mask, share.entry, token),
                      side.target.absent);
    }
  }

  const int bits = job.hasher.code_bits;
  const int32_t octets = (job.hashes + kOctet - 1) / kOctet;
  constexpr int kBitPackets = kSteps / 2 * kWarpSize;
  projections += int64_t{share.entry} * octets * bits * kBitPackets + lane;
  int32_t* const own_codes = side.codes(share.entry, token_of(0, lane));
#pragma unroll 1
  for (int32_t first_hash = 0; first_hash < job.hashes;
       first_hash += kOctet, projections += bits * kBitPackets) {
    // Of row i / 2, for this lane's hash i % 2.
    uint32_t codes[4 * kTiles]{};
    float least[4 * kTiles];
#pragma unroll
    for (float& magnitude : least) magnitude = FLT_MAX;
#pragma unroll 3
    for (int bit = bits - 1; bit >= 0; --bit) {
      uint4 columns[kSteps / 2];
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i)
        columns[i] = __ldg(projections + bit * kBitPackets + i * kWarpSize);
      Product results[kTiles]{};
#pragma unroll
      for (int i = kHasLows ? 0 : kSteps * kTiles; i < 2 * kSteps * kTiles; ++i) {
        const int tile = i % kTiles;
        const int step = i / kTiles % kSteps;
        const auto word = [&](int row, int pair) {
          const SplitWord& found = tokens[2 * tile + row].words[step][pair];
          return i < kSteps * kTiles ? found.low : found.high;
        };
        const uint4& two = columns[step / 2];
        add_product(results[tile], {word(0, 0), word(1, 0), word(0, 1), word(1, 1)},
                    step % 2 == 0 ? uint2{two.x, two.y} : uint2{two.z, two.w});
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const float result = results[i / 4].at[i / 2 % 2][i % 2];
        codes[i] = __funnelshift_l(__float_as_uint(result), codes[i], 1);
        least[i] = fminf(least[i], fabsf(result));
      }
    }

    const auto hash_of = [&](int i, int any_lane) { return first_hash + any_lane % 4 * 2 + i % 2; };
    const auto write = [&](int i, uint32_t code) {
      own_codes[i / 2 * 8 * side.target.token_stride + hash_of(i, lane) * side.target.hash_stride] =
          code;
    };
    uint32_t uncertain = 0;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const auto& token = tokens[i / 2];
      if (token_of(i / 2, lane) >= side.tokens || hash_of(i, lane) >= job.hashes) continue;
      write(i, token.margin == token.kIsKnown ? token.code : codes[i]);
      if (least[i] <= token.margin) uncertain |= 1 << i;
    }
    for (uint32_t lanes; (lanes = __ballot_sync(kWholeWarp, uncertain != 0)) != 0;) {
      const int owner = __ffs(lanes) - 1;
      const int i = __shfl_sync(kWholeWarp, __ffs(uncertain) - 1, owner);
      const uint32_t code = exact_code<kWidth>(job.hasher, side.vectors.rows, share.entry,
                                               token_of(i / 2, owner), hash_of(i, owner));
      if (lane != owner) continue;
      write(i, code);
      uncertain &= uncertain - 1;
    }
  }
}

int64_t octets_of(const Problem& problem) {
  return ceil_div(problem.hashes, kOctet);
}

template <int kWidth>
void launch(const Problem& problem, HashJob job, float* projections, cudaStream_t stream) {
  const int64_t octets = octets_of(problem);
  projection_kernel<kWidth>
      <<<checked_grid(problem.check, octets * problem.entries * job.hasher.code_bits),
         kOctet * kWarpSize, 0, stream>>>(job.hasher, job.hashes, octets,
                                          reinterpret_cast<__half*>(projections));
  check_launch();
  const bool has_lows = job.sides[kQueries].vectors.rows.dtype == DType::float32 ||
                        job.sides[kKeys].vectors.rows.dtype == DType::float32;
  const unsigned blocks = job.share_out(problem.check, kWarps * 16 * kWarpTiles<kWidth>);
  const auto kernel = has_lows ? product_kernel<kWidth, true> : product_kernel<kWidth, false>;
  kernel<<<blocks, kThreads, 0, stream>>>(job, reinterpret_cast<const uint4*>(projections));
  check_launch();
}

}  // namespace

int64_t projections_size(const Problem& problem) {
  // With fewer, making the matrix would take longer than it saves.
  constexpr int32_t kLeastTokens = 256;
  const Hasher& hasher = problem.hasher;
  if (problem.real != DType::float32 || hasher.width < 32 || hasher.width > 128 ||
      problem.all_tokens() < kLeastTokens || knob("MMA", 1) == 0)
    return 0;
  return problem.entries * octets_of(problem) * kOctet * hasher.code_bits * hasher.width / 2;
}

void launch_hash_by_products(const Problem& problem, HashJob job, float* projections,
                             cudaStream_t stream) {
  const int width = job.hasher.width;
  (width == 32   ? launch<32>
   : width == 64 ? launch<64>
                 : launch<128>)(problem, job, projections, stream);
}

}  // namespace warpgather::lsh
