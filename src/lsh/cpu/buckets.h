// Finds which queries and keys share a code, in time and memory that do not depend on how many
// codes there could be.
#pragma once

#include <cstdint>

#include "lsh/cpu/kernels.h"

namespace warpgather::lsh {

// Of the scratch memory that `match_buckets` needs.
int64_t match_scratch_bytes(const Problem& problem);

// The most that one hash can have.
int64_t most_matches(const Problem& problem);

// Turns each party's codes for one hash into its tokens, sorted by code and then by position.
// Fills `matches` in the same order, and returns how many there are.
int32_t match_buckets(const Problem& problem, int32_t* const (&codes)[2], Match* matches,
                      std::byte* scratch);

}  // namespace warpgather::lsh
