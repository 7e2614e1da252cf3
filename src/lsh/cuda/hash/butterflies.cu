// The hash by the butterflies of a fast Hadamard transform.
//
// Work:     a thread transforms a token in its registers, or 64 channels of a wider one. The lanes
//           of a wide token exchange values by shuffles.
// Shared:   the block's tokens, and the signs of its parts.
// Schedule: for each part, read the token, transform it three times, and cut its signs into codes.
#include <algorithm>

#include "cuda/launch.cuh"
#include "lsh/cuda/hash/job.cuh"
#include "lsh/cuda/vec4.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 5;
constexpr int kMostEach = 64;
constexpr int kMostRegisterWidth = kMostEach * kWarpSize;
constexpr int kWideBlocks = 512;

// In Vec4s, of a thread's channels in shared memory. An odd one puts threads in different banks.
__host__ __device__ constexpr int pitch(int channels) {
  return (channels + kVec4Size - 1) / kVec4Size | 1;
}

template <class Body>
__device__ __forceinline__ void with_any_reader(const Vec4Rows& vectors, const Body& body) {
  if (vectors.rows.dtype == DType::float64) return with_reader<double>(vectors, body);
  with_stored_type<float>(vectors.rows.dtype, [&]<class T>() { with_reader<T>(vectors, body); });
}

// The block's tokens wait in shared memory between parts. In registers they would leave room for
// too few warps to hide this read.
template <int kEach>
__device__ __forceinline__ void read_tokens(const HashSide& side, int32_t entry,
                                            int32_t first_token, int lanes, Vec4<float>* vectors) {
  constexpr int kVec4s = (kEach + kVec4Size - 1) / kVec4Size;
  const Rows& rows = side.vectors.rows;
  const int64_t first_row = rows.offset(entry, first_token);
  const int last = side.tokens - 1 - first_token;
  const int shift = 31 - __clz(lanes * kVec4s);
  with_any_reader(side.vectors, [&](const auto& read) {
    using Stored = decltype(read(0, 0));
    constexpr int kInFlight = smaller<int>(kVec4s, 256 / sizeof(Stored));
#pragma unroll 1
    for (int done = 0; done < kVec4s; done += kInFlight) {
      Stored found[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int item = threadIdx.x + (done + i) * kThreads;
        found[i] = read(first_row + min(item >> shift, last) * rows.token_stride,
                        item & ((1 << shift) - 1));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int thread = threadIdx.x / kVec4s + (done + i) * (kThreads / kVec4s);
        vectors[thread * pitch(kEach) + threadIdx.x % kVec4s] = widened<float>(found[i]);
      }
    }
  });
}

// A product with a sign is exact, so fusing it rounds as the definition does. Adding +0 turns -0
// into +0, and then no later sum is -0.
template <int kEach, bool kIsSpread>
__device__ __forceinline__ void signed_transform(float (&z)[kEach], const float* signs, int lanes) {
  if constexpr (kIsSpread || kEach == 1) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) z[i] = fmaf(z[i], signs[i], 0.0F);
    butterflies_across_lanes(z, lanes);
    butterflies<kEach / 2>(z);
  } else {
    constexpr int kHalf = kEach / 2;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float lower = fmaf(z[i], signs[i], 0.0F);
      z[i] = fmaf(z[i + kHalf], signs[i + kHalf], lower);
      z[i + kHalf] = fmaf(z[i + kHalf], -signs[i + kHalf], lower);
    }
    butterflies<kHalf / 2>(z);
  }
}

// Bit i says whether z[i] is negative. A GPU's arithmetic gives NaN no sign.
template <int kEach>
__device__ __forceinline__ uint64_t sign_bits(const float (&z)[kEach]) {
  uint32_t words[2]{};
#pragma unroll
  for (int i = kEach - 1; i >= 0; --i) {
    words[i / 32] = __funnelshift_l(__float_as_uint(z[i]), words[i / 32], 1);
  }
  return uint64_t{words[1]} << 32 | words[0];
}

template <int kEach, bool kIsSpread>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    hash_kernel(const __grid_constant__ HashJob job, int32_t block_parts) {
  constexpr int kPitch = pitch(kEach) * kVec4Size;
  extern __shared__ Vec4<float> vectors[];
  float* signs = vectors[kThreads * pitch(kEach)].at;
  const Hasher& hasher = job.hasher;
  const int lanes = kIsSpread ? hasher.width / kEach : 1;
  const int lane = kIsSpread ? threadIdx.x & (lanes - 1) : 0;
  const HashShare share = job.share();
  const HashSide& side = share.side;
  const int32_t entry = share.entry;
  const int32_t first_token = share.first_token;
  const int32_t place = first_token + threadIdx.x / lanes;
  const int32_t token = min(place, side.tokens - 1);  // Spare lanes stay for the shuffles.
  const bool present = is_present(side.mask, entry, token);

  const int first_part = blockIdx.y * block_parts;
  const int parts = min(block_parts, hasher.parts - first_part);
  const int round_signs = parts * lanes * kPitch;
  const int32_t* given = hasher.signs + entry * hasher.entry_signs() + first_part * hasher.width;
  const int count = parts * hasher.width;
  constexpr int kInFlight = 3;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
#pragma unroll
    for (int step = 0; step < kInFlight * kRounds; ++step) {
      const int round = step % kRounds;
      const int i = first + step / kRounds * kThreads;
      const int32_t sign = __ldg(given + round * hasher.parts * hasher.width + min(i, count - 1));
      // The first round's are flipped, so that the sign bits mark the positive results.
      const float factor = (sign > 0) != (round == 0) ? 1.0F : -1.0F;
      if (i < count) signs[round * round_signs + i / kEach * kPitch + i % kEach] = factor;
    }
  }
  read_tokens<kEach>(side, entry, first_token, lanes, vectors);
  __syncthreads();

  // A lane writes the codes whose first bit it has.
  const int bits = hasher.code_bits;
  const int first_slot = kIsSpread ? (lane * kEach + bits - 1) / bits : 0;
  const int end_slot = kIsSpread
                           ? min(((lane + 1) * kEach + bits - 1) / bits, hasher.codes_per_part)
                           : hasher.codes_per_part;
  const uint32_t code_mask = present ? (1U << bits) - 1 : 0;
  const uint32_t absent = present ? 0 : side.target.absent;
  int32_t* const codes = side.codes(entry, token);
  const int64_t hash_stride = side.target.hash_stride;
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    asm volatile("" : : : "memory");  // Or the compiler would keep the token in registers.
    float z[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      z[i] = vectors[threadIdx.x * pitch(kEach) + i / kVec4Size].at[i % kVec4Size];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const float* own = signs + round * round_signs + (part * lanes + lane) * kPitch;
      signed_transform<kEach, kIsSpread>(
          z, static_cast<const float*>(__builtin_assume_aligned(own, 16)), lanes);
    }
    uint64_t window = sign_bits(z);
    uint64_t beyond = 0;
    const auto advance = [&](int count) {
      window = window >> count | (kIsSpread ? beyond << 1 << (63 - count) : 0);
      beyond >>= count;
    };
    if constexpr (kIsSpread) {
      beyond = __shfl_down_sync(kWholeWarp, static_cast<uint32_t>(window), 1);
      advance(first_slot * bits - lane * kEach);
    }
    const int first_hash = (first_part + part) * hasher.codes_per_part;
    const int end_hash = place < side.tokens ? min(first_hash + end_slot, job.hashes) : 0;
    int32_t* code = codes + (first_hash + first_slot) * hash_stride;
#pragma unroll 1
    for (int hash = first_hash + first_slot; hash < end_hash; ++hash, code += hash_stride) {
      *code = (static_cast<uint32_t>(window) & code_mask) | absent;
      advance(bits);
    }
  }
}

// For tokens that a warp's registers cannot hold: a block works on one, in the workspace.
__global__ void __launch_bounds__(kThreads)
    wide_hash_kernel(const __grid_constant__ HashJob job, float* scratch) {
  const Hasher& hasher = job.hasher;
  const int width = hasher.width;
  float* z = scratch + int64_t{blockIdx.x} * width;
  const int32_t queries = job.sides[kQueries].tokens;
  const int64_t tokens = queries + job.sides[kKeys].tokens;
  for (int64_t item = blockIdx.x; item < job.entries * tokens; item += gridDim.x) {
    const auto entry = static_cast<int32_t>(item / tokens);
    const bool is_key = item % tokens >= queries;
    const auto token = static_cast<int32_t>(item % tokens - (is_key ? queries : 0));
    const HashSide& side = job.sides[is_key];
    for (int part = 0; part < hasher.parts; ++part) {
      for (int vec4 = threadIdx.x; vec4 < width / kVec4Size; vec4 += kThreads) {
        with_any_reader(side.vectors, [&](const auto& read) {
          reinterpret_cast<Vec4<float>*>(z)[vec4] =
              widened<float>(read(side.vectors.rows.offset(entry, token), vec4));
        });
      }
      __syncthreads();
      for (int64_t round = 0; round < kRounds; ++round) {
        const int32_t* signs =
            hasher.signs + entry * hasher.entry_signs() + (round * hasher.parts + part) * width;
        for (int apart = width / 2; apart > 0; apart /= 2) {
          const auto element = [&](int i) {
            return apart < width / 2 || signs[i] > 0 ? z[i] : -z[i];
          };
          for (int pair = threadIdx.x; pair < width / 2; pair += kThreads) {
            const int lower = 2 * pair - (pair & (apart - 1));
            const float a = element(lower);
            const float b = element(lower + apart);
            z[lower] = a + b;
            z[lower + apart] = a - b;
          }
          __syncthreads();
        }
      }
      const int first_hash = part * hasher.codes_per_part;
      const int slots = min(hasher.codes_per_part, job.hashes - first_hash);
      for (int slot = threadIdx.x; slot < slots; slot += kThreads) {
        int32_t code = 0;
        for (int bit = 0; bit < hasher.code_bits; ++bit) {
          code |= (z[slot * hasher.code_bits + bit] > 0) << bit;
        }
        side.codes(entry, token)[(first_hash + slot) * side.target.hash_stride] =
            is_present(side.mask, entry, token) ? code : side.target.absent;
      }
      __syncthreads();
    }
  }
}

int64_t wide_blocks(const Problem& problem) {
  if (problem.hasher.width <= kMostRegisterWidth) return 0;
  const int64_t most = std::max(kWideBlocks * 2 * kMostRegisterWidth / problem.hasher.width, 8);
  return std::min(int64_t{problem.entries} * problem.all_tokens(), most);
}

template <int kEach = kMostEach>
auto kernel_for(int width) {
  if constexpr (kEach > 1) {
    if (width < kEach) return kernel_for<kEach / 2>(width);
  }
  return &hash_kernel<kEach, false>;
}

}  // namespace

int64_t hash_scratch_size(const Problem& problem) {
  return wide_blocks(problem) * problem.hasher.width + projections_size(problem);
}

void launch_hash(const Problem& problem, const CodeTargets& targets, float* scratch,
                 cudaStream_t stream) {
  if (problem.entries == 0 || problem.all_tokens() == 0) return;
  const Hasher& hasher = problem.hasher;
  HashJob job{.hasher = hasher, .entries = problem.entries, .hashes = problem.hashes};
  for (const int side : {kQueries, kKeys}) {
    const Party& party = problem.parties[side];
    job.sides[side] = {vec4s_of(party.source), party.mask, party.tokens, targets.sides[side],
                       targets.entry_strides[side]};
  }
  const bool is_aligned =
      job.sides[kQueries].vectors.is_aligned && job.sides[kKeys].vectors.is_aligned;
  if (is_aligned && projections_size(problem) > 0)
    return launch_hash_by_products(problem, job, scratch, stream);
  if (const int64_t blocks = wide_blocks(problem); blocks > 0) {
    launch_kernel(wide_hash_kernel, Grid(blocks, kThreads, 0, stream), job, scratch);
    return;
  }

  const unsigned blocks =
      job.share_out(problem.check, kThreads / std::max(hasher.width / kMostEach, 1));
  // Blocks share the parts out if the tokens would not fill the GPU, or if the signs would not fit.
  const int64_t shares =
      std::clamp<int64_t>(kResidentBlocks * multiprocessors() / blocks, 1, hasher.parts);
  const int32_t block_parts = std::min<int64_t>(
      ceil_div(hasher.parts, shares), kMostRegisterWidth / std::max(hasher.width, kMostEach));
  const auto kernel =
      hasher.width > kMostEach ? hash_kernel<kMostEach, true> : kernel_for(hasher.width);
  const int each = std::min(hasher.width, kMostEach);
  const int bytes = (kThreads + kRounds * block_parts * (hasher.width / each)) * pitch(each) *
                    sizeof(Vec4<float>);
  launch_kernel(kernel,
                Grid(dim3(blocks, ceil_div(hasher.parts, block_parts)), kThreads, bytes, stream),
                job, block_parts);
}

}  // namespace warpgather::lsh
