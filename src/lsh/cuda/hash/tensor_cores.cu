// The hash on tensor cores, with the bits that the butterflies of the definition give.
//
// A part's three rounds are one matrix of integers, each at most width^1.5 and so exact in float16.
// A product with it rounds differently from the butterflies, but both are so near the true result
// that their signs can differ only close to zero. The one code in a thousand that has such a bit is
// made again by butterflies.
//
// Work:     a warp owns 16 or 32 tokens, which stay in its registers as mma fragments.
// Shared:   the matrix's columns for some octets of hashes, copied asynchronously.
// Schedule: for each octet, one product gives one bit of eight codes. Uncertain codes come last.
#include <algorithm>
#include <cfloat>

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "lsh/cuda/hash/job.cuh"
#include "lsh/cuda/split.cuh"
#include "lsh/cuda/vec4.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kThreads = 128;
constexpr int kStagedBytes = 40 * 1024;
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
  const int place = (4 * column + lane / 4 % 4) * 8 + lane / 16 * kVec4Size + lane % kVec4Size;
#pragma unroll
  for (int i = 0; i < Vector::kEach; ++i) {
    projections[int64_t{blockIdx.x} * kOctet * kWidth + i * kOctet * kWarpSize + place] =
        __float2half_rn(z.at[i]);
  }
}

// By the definition. Called by a whole warp.
template <int kWidth, class T>
__device__ __forceinline__ uint32_t exact_code(const Hasher& hasher, const Rows& rows,
                                               int32_t entry, int32_t token, int32_t hash) {
  using Vector = SpreadVector<kWidth>;
  const int64_t row = rows.offset(entry, token);
  Vector signs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    signs[round] = Vector::signs(hasher, entry, round, hash / hasher.codes_per_part);
  Vector z{};
#pragma unroll
  for (int i = 0; i < Vector::kEach; ++i) {
    const int channel = Vector::channel(i);
    if (channel < rows.channels)
      z.at[i] = read_element<T>(rows.data, row + channel * rows.channel_stride);
  }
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

// Of a token whose codes need no product.
constexpr float kNoMargin = -1;

// Four lanes hold a token, with every fourth Vec4 each.
template <int kWidth>
struct Token {
  static constexpr int kSteps = kWidth / 16;

  SplitWord words[kSteps][2];
  float margin;  // A result that is no larger has an uncertain sign.

  template <class T>
  __device__ __forceinline__ void set(const Vec4<T> (&stored)[kSteps]) {
    Vec4<float> vec4s[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) vec4s[i] = widened<float>(stored[i]);
    float squares = 0;
    uint32_t any_bits = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const float x = vec4s[i / kVec4Size].at[i % kVec4Size];
      squares += x * x;
      any_bits |= __float_as_uint(x);
    }
    squares = warp_reduce<4>(squares);
    const bool is_zero =
        (__ballot_sync(kWholeWarp, any_bits << 1 != 0) >> (threadIdx.x % kWarpSize & ~3) & 15) == 0;
    // To a length from 2^13 to 2^14.
    const float factor = power_of_two(13 - (((__float_as_int(squares) >> 23) - 127) >> 1));
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float* pair = vec4s[i / 2].at + i % 2 * 2;
      words[i / 2][i % 2] = split(pair[0] * factor, pair[1] * factor);
    }
    const bool is_measured = squares > 0x1p-100F && squares < 0x1p100F;
    margin = is_measured ? __fsqrt_rn(squares * kWidth) * factor * (kWidth * kMostError<kWidth>)
                         : INFINITY;
    if (is_zero || isnan(squares)) margin = kNoMargin;
  }
};

// Of one bit of an octet of hashes.
template <int kWidth>
constexpr int kBitVecs = kOctet * kWidth * sizeof(__half) / kVecBytes;

// A lane has one of every eight of the warp's tokens, and two of every octet of hashes. Its code i
// is that of token i / 2 and hash i % 2.
template <int kWidth, class T>
class ProductWorker {
  static constexpr int kSteps = kWidth / 16;
  static constexpr int kTiles = kWarpTiles<kWidth>;
  static constexpr int kCodes = 4 * kTiles;

 public:
  __device__ __forceinline__ ProductWorker(const HashJob& job, const HashShare& share)
      : job_(job),
        side_(share.side),
        entry_(kept(share.entry)),
        first_token_(share.first_token + warp_in_block() * 16 * kTiles) {
    const Rows& rows = side_.vectors.rows;
    const T* first_row = static_cast<const T*>(rows.data) + rows.offset(entry_, 0);
    Vec4<T> stored[2 * kTiles][kSteps]{};
    bool present[2 * kTiles];
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      const int32_t token = min(token_of(row, lane()), side_.tokens - 1);
      const auto* vec4s =
          reinterpret_cast<const Vec4<T>*>(first_row + token * rows.token_stride) + lane() % 4;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if ((4 * step + lane() % 4) * kVec4Size < rows.channels)
          stored[row][step] = read_whole(vec4s + 4 * step);
      }
      present[row] = is_present(side_.mask, entry_, token);
    }
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      tokens_[row].set(stored[row]);
      const int32_t token = token_of(row, lane());
      if (token < side_.tokens && present[row] && tokens_[row].margin != kNoMargin) continue;
      tokens_[row].margin = kNoMargin;
#pragma unroll 1
      for (int32_t hash = lane() % 4; hash < job.hashes && token < side_.tokens; hash += 4) {
        *code_at(token, hash) = present[row] ? 0 : side_.target.absent;
      }
    }
    target_ = code_at(token_of(0, lane()), hash_of(0, 0, lane()));
  }

  __device__ __forceinline__ void hash_octet(const uint4* columns, int32_t first_hash) {
    if (first_token_ >= side_.tokens) return;
    uint32_t codes[kCodes]{};
    float least[kCodes];
#pragma unroll
    for (float& magnitude : least) magnitude = FLT_MAX;
#pragma unroll 3
    for (int bit = job_.hasher.code_bits - 1; bit >= 0; --bit) {
      MmaSums results[kTiles]{};
      multiply(columns + bit * kBitVecs<kWidth> + lane(), results);
#pragma unroll
      for (int i = 0; i < kCodes; ++i) {
        const float result = results[i / 4].at[i / 2 % 2][i % 2];
        codes[i] = __funnelshift_l(__float_as_uint(result), codes[i], 1);
        least[i] = fminf(least[i], fabsf(result));
      }
    }

    const int64_t hash_stride = side_.target.hash_stride;
    const int32_t hashes_left = job_.hashes - hash_of(first_hash, 0, lane());
    uint32_t uncertain = 0;
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      const float margin = tokens_[i / 2].margin;
      int32_t* target = offset_by(target_ + i % 2 * hash_stride, i / 2 * 8 * sizeof(int32_t),
                                  side_.target.token_stride);
      __builtin_assume(__isGlobal(target));
      if ((margin != kNoMargin) & (i % 2 < hashes_left)) *target = codes[i];
      uncertain |= least[i] <= margin ? 1 << i : 0;
    }
    uncertain &= hashes_left > 1 ? ~0U : hashes_left > 0 ? 0x55 : 0;
    target_ += kOctet * hash_stride;
    redo(uncertain, first_hash);
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ int32_t token_of(int row, int any_lane) const {
    return first_token_ + 8 * row + any_lane / 4;
  }
  __device__ __forceinline__ static int32_t hash_of(int32_t first_hash, int second, int any_lane) {
    return first_hash + any_lane % 4 * 2 + second;
  }
  __device__ __forceinline__ int32_t* code_at(int32_t token, int32_t hash) const {
    return side_.codes(entry_, token) + hash * side_.target.hash_stride;
  }

  // Low halves first, where they are rounded least. 16-bit tokens have none.
  __device__ __forceinline__ void multiply(const uint4* columns, MmaSums (&results)[kTiles]) const {
    constexpr int kProducts = kSteps * kTiles;
    uint4 pairs[kSteps / 2];
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) pairs[i] = columns[i * kWarpSize];
#pragma unroll
    for (int i = sizeof(T) == 2 ? kProducts : 0; i < 2 * kProducts; ++i) {
      const int tile = i % kTiles;
      const int step = i / kTiles % kSteps;
      const auto word = [&](int row, int pair) {
        const SplitWord& found = tokens_[2 * tile + row].words[step][pair];
        return i < kProducts ? found.low : found.high;
      };
      const uint4& two = pairs[step / 2];
      mma(results[tile], {word(0, 0), word(1, 0), word(0, 1), word(1, 1)},
          step % 2 == 0 ? uint2{two.x, two.y} : uint2{two.z, two.w});
    }
  }

  // The warp makes each lane's uncertain codes again, one at a time.
  __device__ __forceinline__ void redo(uint32_t uncertain, int32_t first_hash) const {
    for (uint32_t lanes; (lanes = __ballot_sync(kWholeWarp, uncertain != 0)) != 0;) {
      const int owner = __ffs(lanes) - 1;
      const int i = __shfl_sync(kWholeWarp, __ffs(uncertain) - 1, owner);
      const int32_t token = token_of(i / 2, owner);
      const int32_t hash = hash_of(first_hash, i % 2, owner);
      const uint32_t code =
          exact_code<kWidth, T>(job_.hasher, side_.vectors.rows, entry_, token, hash);
      if (lane() != owner) continue;
      *code_at(token, hash) = code;
      uncertain &= uncertain - 1;
    }
  }

  const HashJob& job_;
  const HashSide& side_;
  const int32_t entry_;
  const int32_t first_token_;
  int32_t* target_;  // Of the next octet's first code.
  Token<kWidth> tokens_[2 * kTiles];
};

// The matrix passes through shared memory, `staged_octets` at a time.
template <int kWidth, class T>
__global__ void __launch_bounds__(kThreads, 4)
    product_kernel(const __grid_constant__ HashJob job, const uint4* projections,
                   int32_t staged_octets) {
  extern __shared__ uint4 columns[];
  const HashShare share = job.share();
  const int32_t octets = (job.hashes + kOctet - 1) / kOctet;
  const int octet_vecs = job.hasher.code_bits * kBitVecs<kWidth>;
  const auto stage = [&](int32_t first) {
    const uint4* source = projections + (int64_t{share.entry} * octets + first) * octet_vecs;
    const int vecs = min(staged_octets, octets - first) * octet_vecs;
    for (int i = threadIdx.x; i < vecs; i += kThreads) copy_async(columns + i, source + i);
  };
  stage(0);
  ProductWorker<kWidth, T> worker(job, share);
  for (int32_t first = 0; first < octets; first += staged_octets) {
    if (first > 0) {
      __syncthreads();
      stage(first);
    }
    wait_for_copies();
    __syncthreads();
#pragma unroll 1
    for (int32_t octet = first; octet < min(first + staged_octets, octets); ++octet) {
      worker.hash_octet(columns + (octet - first) * octet_vecs, octet * kOctet);
    }
  }
}

int64_t octets_of(const Problem& problem) {
  return ceil_div(problem.hashes, kOctet);
}

template <int kWidth>
void launch(const Problem& problem, HashJob job, float* projections, cudaStream_t stream) {
  const int64_t octets = octets_of(problem);
  launch_kernel(projection_kernel<kWidth>,
                Grid(checked_grid(problem.check, octets * problem.entries * job.hasher.code_bits),
                     kOctet * kWarpSize, 0, stream),
                job.hasher, job.hashes, octets, reinterpret_cast<__half*>(projections));
  const unsigned blocks =
      job.share_out(problem.check, kThreads / kWarpSize * 16 * kWarpTiles<kWidth>);
  const int64_t octet_bytes = job.hasher.code_bits * kBitVecs<kWidth> * kVecBytes;
  const int32_t staged_octets = std::clamp<int64_t>(kStagedBytes / octet_bytes, 1, octets);
  dispatch_computed_in<float>(job.sides[kQueries].vectors.rows.dtype, [&]<class T>() {
    const auto kernel = product_kernel<kWidth, T>;
    launch_kernel(kernel, Grid(blocks, kThreads, staged_octets * octet_bytes, stream), job,
                  reinterpret_cast<const uint4*>(projections), staged_octets);
  });
}

}  // namespace

int64_t projections_size(const Problem& problem) {
  // With fewer, making the matrix would take longer than it saves.
  constexpr int32_t kLeastTokens = 1024;
  const Hasher& hasher = problem.hasher;
  const Rows& queries = problem.parties[kQueries].source;
  const Rows& keys = problem.parties[kKeys].source;
  const bool is_suited = problem.real == DType::float32 && queries.dtype == keys.dtype &&
                         hasher.width >= 32 && hasher.width <= 128;
  if (!is_suited || problem.all_tokens() < kLeastTokens) return 0;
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
