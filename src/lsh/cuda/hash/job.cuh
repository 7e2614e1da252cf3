// What the hash's kernels share.
#pragma once

#include "cuda/warp.cuh"
#include "lsh/cuda/kernels.h"

namespace warpgather::lsh {

struct HashSide {
  Vec4Rows vectors;
  Rows mask;
  int32_t tokens;
  CodeTarget target;
  int64_t entry_stride;

  [[nodiscard]] __device__ __forceinline__ int32_t* codes(int32_t entry, int32_t token) const {
    return target.data + entry * entry_stride + token * target.token_stride;
  }
};

// A block's tokens.
struct HashShare {
  const HashSide& side;
  int32_t entry;
  int32_t first_token;
};

struct HashJob {
  HashSide sides[2];
  Hasher hasher;
  int32_t entries;
  int32_t hashes;
  int32_t block_tokens;
  uint32_t query_blocks;  // Of one entry, as is the next.
  uint32_t entry_blocks;

  // Returns the number of blocks.
  unsigned share_out(const Checker& check, int32_t tokens) {
    block_tokens = tokens;
    query_blocks = ceil_div(sides[kQueries].tokens, tokens);
    entry_blocks = query_blocks + ceil_div(sides[kKeys].tokens, tokens);
    return checked_grid(check, int64_t{entry_blocks} * entries);
  }

  [[nodiscard]] __device__ __forceinline__ HashShare share() const {
    const int32_t entry = blockIdx.x / entry_blocks;
    const uint32_t block = blockIdx.x - entry * entry_blocks;
    const bool is_key = block >= query_blocks;
    return {sides[is_key], entry,
            static_cast<int32_t>(block - (is_key ? query_blocks : 0)) * block_tokens};
  }
};

// The stages of a transform within a thread: those that pair elements `kApart` apart, or fewer.
template <int kApart, int kEach>
__device__ __forceinline__ void butterflies(float (&z)[kEach]) {
  if constexpr (kApart > 0) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if ((i & kApart) != 0) continue;
      const float sum = z[i] + z[i + kApart];
      z[i + kApart] = z[i] - z[i + kApart];
      z[i] = sum;
    }
    butterflies<kApart / 2>(z);
  }
}

// Those that pair neighbouring `lanes`. A product with a sign is exact, so the rounding is a sum's.
template <int kEach>
__device__ __forceinline__ void butterflies_across_lanes(float (&z)[kEach], int lanes) {
  for (int apart = lanes / 2; apart > 0; apart /= 2) {
    const float own_sign = (threadIdx.x & apart) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (int i = 0; i < kEach; ++i) z[i] = fmaf(z[i], own_sign, exchange(z[i], apart));
  }
}

// tensor_cores.cu. In floats; 0 if the problem is not one for these kernels.
int64_t projections_size(const Problem& problem);
// The vectors are aligned.
void launch_hash_by_products(const Problem& problem, HashJob job, float* projections,
                             cudaStream_t stream);

}  // namespace warpgather::lsh
