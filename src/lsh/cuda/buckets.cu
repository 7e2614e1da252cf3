// From codes to the numbers of buckets, of which there are never many more than keys.
#include <algorithm>
#include <bit>

#include "cuda/launch.cuh"
#include "lsh/cuda/kernels.h"

namespace warpgather::lsh {
namespace {

constexpr int kThreads = 256;
constexpr int kRenumberThreads = 1024;

// A code in the upper half, and the first key that has it in the lower.
using Cell = unsigned long long;
constexpr Cell kEmpty = ~Cell{0};

struct GivenCodes {
  Rows codes[2];
  Rows masks[2];
  int64_t capacity;
};

__global__ void __launch_bounds__(kThreads)
    read_codes_kernel(const __grid_constant__ GivenCodes given, Buckets buckets,
                      uint32_t entry_blocks) {
  const int32_t entry = blockIdx.x / entry_blocks;
  const int32_t place = blockIdx.x % entry_blocks * kThreads + threadIdx.x;
  if (place >= buckets.tokens) return;
  const int side = place < buckets.queries ? kQueries : kKeys;
  const int32_t token = place - buckets.first(side);
  const Rows& rows = given.codes[side];
  const bool present = is_present(given.masks[side], entry, token);
  const int32_t* codes = static_cast<const int32_t*>(rows.data) + rows.offset(entry, token);
  int32_t* ids = buckets.of_task(int64_t{entry} * buckets.hashes) + place;
#pragma unroll 8
  for (int64_t hash = 0; hash < buckets.hashes; ++hash) {
    const int32_t code = __ldg(codes + hash * rows.channel_stride);
    ids[hash * buckets.tokens] = present && code >= 0 && code < given.capacity ? code : kNoBucket;
  }
}

// Mixes well enough that codes with a pattern, such as multiples of a number, do not pile up.
__device__ __forceinline__ uint32_t scrambled(uint32_t code) {
  code *= 0x9e3779b1;
  code = (code ^ code >> 15) * 0x9e3779b1;
  return code ^ code >> 16;
}

// A block enters one task's keys in an open hash table. Where a code lands depends on timing, but
// the key that it ends up with does not.
__global__ void __launch_bounds__(kRenumberThreads)
    renumber_kernel(Buckets buckets, int64_t tasks, Cell* scratch, uint32_t cells) {
  Cell* table = scratch + int64_t{blockIdx.x} * cells;
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    int32_t* ids = buckets.of_task(task);
    for (uint32_t cell = threadIdx.x; cell < cells; cell += kRenumberThreads) table[cell] = kEmpty;
    __syncthreads();
    for (int32_t key = threadIdx.x; key < buckets.size(kKeys); key += kRenumberThreads) {
      const int32_t code = ids[buckets.queries + key];
      if (code == kNoBucket) continue;
      const Cell own = static_cast<Cell>(code) << 32 | key;
      for (uint32_t probe = scrambled(code);; ++probe) {
        Cell* cell = table + (probe & (cells - 1));
        const Cell found = atomicCAS(cell, kEmpty, own);
        if (found != kEmpty && found >> 32 != own >> 32) continue;
        if (found != kEmpty && own < found) atomicMin(cell, own);
        break;
      }
    }
    __syncthreads();
    for (int32_t token = threadIdx.x; token < buckets.tokens; token += kRenumberThreads) {
      const int32_t code = ids[token];
      if (code == kNoBucket) continue;
      for (uint32_t probe = scrambled(code);; ++probe) {
        const Cell found = __ldcg(table + (probe & (cells - 1)));
        if (found != kEmpty && found >> 32 != static_cast<Cell>(code)) continue;
        ids[token] = found == kEmpty ? kNoBucket : static_cast<int32_t>(found);
        break;
      }
    }
    __syncthreads();
  }
}

// At most half full.
uint32_t table_cells(const Problem& problem) {
  return std::bit_ceil<uint32_t>(2 * problem.parties[kKeys].tokens);
}

int64_t renumber_blocks(const Problem& problem) {
  return std::min(int64_t{problem.entries} * problem.hashes, 2 * multiprocessors());
}

}  // namespace

void launch_read_codes(const Problem& problem, const Buckets& buckets, cudaStream_t stream) {
  const auto& [queries, keys] = problem.parties;
  const int64_t entry_blocks = ceil_div(buckets.tokens, kThreads);
  launch_kernel(
      read_codes_kernel,
      Grid(checked_grid(problem.check, entry_blocks * problem.entries), kThreads, 0, stream),
      GivenCodes{{queries.source, keys.source}, {queries.mask, keys.mask}, problem.capacity},
      buckets, entry_blocks);
}

int64_t renumber_scratch_size(const Problem& problem) {
  return renumber_blocks(problem) * table_cells(problem);
}

void launch_renumber(const Problem& problem, const Buckets& buckets, void* scratch,
                     cudaStream_t stream) {
  launch_kernel(renumber_kernel, Grid(renumber_blocks(problem), kRenumberThreads, 0, stream),
                buckets, int64_t{problem.entries} * problem.hashes, static_cast<Cell*>(scratch),
                table_cells(problem));
}

}  // namespace warpgather::lsh
