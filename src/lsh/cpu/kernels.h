// The interface between the CPU engine and the kernels that are compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/isa.h"
#include "lsh/problem.h"

namespace warpgather::lsh {

// The widest vector's lanes. Tokens are hashed so many at a time, and rows padded to a multiple.
inline constexpr int kMostLanes = 16;
// A bucket is worked on in blocks of so many tokens, and so many channels of a matrix.
inline constexpr int kBlock = 64;

// Of one entry: tokens, or places in a sorted list of them.
struct Run {
  int32_t first;
  int32_t count;
};

// A bucket that holds both queries and keys.
struct Match {
  Run runs[2];
};

// One entry's rows of a party, dense and padded, in the type that is computed in. Those that the
// problem does not need are null.
struct PackedParty {
  void* weights;
  void* values;
  void* plain;
  void* weighted;
};

// Some of the matches of one hash.
struct MatchTask {
  const Match* matches;
  int32_t count;
  const int32_t* order[2];
  PackedParty packed[2];
  void* scratch;
};

WARPGATHER_INLINE int64_t padded(int32_t channels) {
  return round_up(channels, kMostLanes);
}

// In floats: the signs, and the tokens before and during the transforms.
WARPGATHER_INLINE int64_t hash_scratch_size(const Hasher& hasher) {
  return hasher.entry_signs() + int64_t{2} * kMostLanes * hasher.width;
}

// In the type that is computed in: a row, a block of dot products, or a block of a matrix.
WARPGATHER_INLINE int64_t sum_scratch_size(const Problem& problem) {
  return padded(problem.weight_channels()) + kBlock * (kBlock + padded(problem.value_channels()));
}

struct CpuHashKernel {
  void (*hash)(const Problem&, const Party&, int32_t entry, Run tokens, const CodeTarget&,
               float* scratch);
};

struct CpuRowKernels {
  // Also clears the sums.
  void (*pack)(const Problem&, const Party&, int32_t entry, Run tokens, const PackedParty&,
               void* scratch);
  void (*finish)(const Problem&, const Party&, int32_t entry, Run tokens, const PackedParty&,
                 void* scratch);
};

struct CpuSumKernel {
  void (*add_matches)(const Problem&, const MatchTask&);
};

// Defined by the file that has those kernels.
template <class Kernels, Isa kIsa>
const Kernels& cpu_kernels();

}  // namespace warpgather::lsh
