// Checked inputs, as the plain numbers and pointers that kernels take.
//
// The three primitives and both passes of the attention are one kind of problem. Queries and keys
// are its two parties. For each hash, a token falls in a bucket, where it meets some of the other
// party's tokens, and receives sums of their rows. An entry is one head of one batch item.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/dtype.h"
#include "warpgather/lsh.h"
#include "warpgather/lsh_attention.h"

namespace warpgather::lsh {

inline constexpr int kQueries = 0;
inline constexpr int kKeys = 1;
inline constexpr int kRounds = 3;            // Of signs and a transform, in a part of the hash.
inline constexpr int32_t kNoBucket = -1;     // Of an absent token, or of a code out of range.
inline constexpr double kLeastNorm = 1e-12;  // As in torch.nn.functional.normalize.

// [entries, tokens, channels] in any layout. A mask has one channel, and codes have one a hash.
struct Rows {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int32_t channels = 0;
  int32_t heads = 1;
  int32_t first_entry = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
  int64_t channel_stride = 1;

  [[nodiscard]] WARPGATHER_INLINE int64_t offset(int32_t entry, int32_t token) const {
    const uint32_t index = first_entry + entry;
    const uint32_t batch = index / heads;
    return batch * batch_stride + (index - batch * heads) * head_stride + token * token_stride;
  }
};

WARPGATHER_INLINE bool is_present(const Rows& mask, int32_t entry, int32_t token) {
  return mask.data == nullptr ||
         static_cast<const int32_t*>(mask.data)[mask.offset(entry, token)] != 0;
}

// What becomes of a row on its way into the sums, or out of them.
struct Step {
  enum Kind : uint8_t {
    copy,
    normalize,
    pull_back,  // From the gradient of a normalised row to that of the row `before`.
    one,        // The number 1, in place of a row. Only the CUDA engine makes such steps.
  };
  Kind kind = copy;
  Rows before{};
};

struct Operand {
  Rows rows{};
  Step step{};
};

// Dense rows that receive the sums over all hashes, times `scale`.
struct Output {
  bool wanted = false;
  DType dtype = DType::float32;
  int32_t channels = 0;
  double scale = 1;
  Step step{};
  void* data = nullptr;
  void* sums = nullptr;  // If not null: the same before the step, in the type that is computed in.
};

struct Party {
  int32_t tokens = 0;
  Rows mask{};
  Rows source{};  // Vectors to hash if the problem has signs, and otherwise codes.
  Operand weights{};
  Operand values{};
  Output plain{};     // Sums of the partners' weights.
  Output weighted{};  // Sums of their values, each times the dot product of the pair's weights.
};

struct Hasher {
  const int32_t* signs = nullptr;  // [entries, kRounds, parts, width]
  int32_t width = 0;
  int32_t parts = 0;
  int32_t code_bits = 0;
  int32_t codes_per_part = 0;

  [[nodiscard]] WARPGATHER_INLINE int64_t entry_signs() const {
    return int64_t{kRounds} * parts * width;
  }
};

struct Problem {
  Checker check;
  Device device;
  DType real = DType::float32;  // What sums are computed in.
  int32_t entries = 0;
  int32_t hashes = 0;
  int64_t capacity = 0;
  Hasher hasher{};
  Party parties[2];

  [[nodiscard]] WARPGATHER_INLINE bool is_hashed() const { return hasher.width > 0; }
  [[nodiscard]] WARPGATHER_INLINE bool wants_plain() const {
    return parties[kQueries].plain.wanted || parties[kKeys].plain.wanted;
  }
  [[nodiscard]] WARPGATHER_INLINE bool wants_weighted() const {
    return parties[kQueries].weighted.wanted || parties[kKeys].weighted.wanted;
  }
  // If the parties both have such rows, they have the same width.
  [[nodiscard]] WARPGATHER_INLINE int32_t weight_channels() const {
    return parties[kKeys].weights.rows.channels;
  }
  [[nodiscard]] WARPGATHER_INLINE int32_t value_channels() const {
    return parties[kKeys].values.rows.channels;
  }
  [[nodiscard]] WARPGATHER_INLINE int32_t all_tokens() const {
    return parties[kQueries].tokens + parties[kKeys].tokens;
  }
  // No sum has a term, or none is wanted.
  [[nodiscard]] bool is_empty() const {
    return entries == 0 || parties[kQueries].tokens == 0 || parties[kKeys].tokens == 0 ||
           !(wants_plain() || wants_weighted());
  }
};

// Where an entry's codes go.
struct CodeTarget {
  int32_t* data;
  int64_t token_stride;
  int64_t hash_stride;
  int32_t absent;
};

// As callers get codes, and as the sums take them.
inline CodeTarget by_token(int32_t* data, int32_t hashes) {
  return {.data = data, .token_stride = hashes, .hash_stride = 1, .absent = 0};
}
inline CodeTarget by_hash(int32_t* data, int32_t tokens) {
  return {.data = data, .token_stride = 1, .hash_stride = tokens, .absent = kNoBucket};
}

// The same problem for `count` of its entries.
Problem part_of(const Problem& problem, int32_t first, int32_t count);

// Calls `body(data, bytes)` for all memory that the sums fill.
template <class Body>
void for_each_result(const Problem& problem, const Body& body) {
  for (const Party& party : problem.parties) {
    for (const Output* output : {&party.plain, &party.weighted}) {
      if (!output->wanted) continue;
      const int64_t elements = int64_t{problem.entries} * party.tokens * output->channels;
      body(output->data, elements * size_of(output->dtype));
      if (output->sums != nullptr) body(output->sums, elements * size_of(problem.real));
    }
  }
}

// Each checks its inputs, and only then calls `allocate` for the pointers to its results. Those may
// be null where the workspace is only to be sized, as may `grad_output`.
template <class Results>
using Allocate = decltype(Allocator<Results>::results);

Problem hash_problem(const HashInputs& inputs);
Problem cumulation_problem(const CumulationInputs& inputs, const Allocate<void*>& allocate);
Problem forward_problem(const lsh_attention::Inputs& inputs,
                        const Allocate<lsh_attention::Outputs>& allocate);
Problem backward_problem(const lsh_attention::Inputs& inputs, const TensorView* grad_output,
                         const Allocate<lsh_attention::Gradients>& allocate);

template <class Results>
Results no_results(std::span<const int64_t> /*shape*/) {
  return {};
}

inline std::array<int64_t, 3> code_shape(const Problem& problem, int side) {
  return {problem.entries, problem.parties[side].tokens, problem.hashes};
}

}  // namespace warpgather::lsh
