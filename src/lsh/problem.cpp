#include "lsh/problem.h"

#include <algorithm>
#include <bit>

namespace warpgather::lsh {
namespace {

// Kernels number the tokens of both parties, and twice as many buckets, in 31 bits.
constexpr int64_t kMaxTokens = (int64_t{1} << 28) - 1;
constexpr int64_t kMaxChannels = int64_t{1} << 24;
constexpr int64_t kMaxHashes = int64_t{1} << 16;
constexpr int64_t kMaxCodeBits = 30;
constexpr int64_t kMaxCapacity = int64_t{1} << 31;
constexpr uint64_t kLeastPaddedWidth = 32;

// Checks the arguments of one call against the first of them, and makes rows of them.
class Arguments {
 public:
  Arguments(const Checker& check, const TensorView& first, bool may_have_heads = false)
      : check_(check), first_(first), has_heads_(may_have_heads && first.sizes.size() == 4) {
    if (may_have_heads && !has_heads_ && first.sizes.size() != 3) {
      check.fail(check.table_name(), " must have 3 axes, or 4 with heads, but has ",
                 first.sizes.size());
    }
    const Argument argument{check.table_name(), first};
    if (has_heads_) {
      check.shape(argument, {{"batch"}, {"heads"}, {"tokens"}, {"channels"}});
    } else {
      check.shape(argument, {{"batch"}, {"tokens"}, {"channels"}});
    }
    if (entries() > kMaxAxisSize) {
      check.fail(argument.name, " must have at most ", kMaxAxisSize, " batch * heads, but has ",
                 entries());
    }
  }

  [[nodiscard]] Problem problem() const {
    return {.check = check_,
            .device = first_.device,
            .real = real_dtype_for(first_.dtype),
            .entries = static_cast<int32_t>(entries()),
            .parties = {}};
  }

  [[nodiscard]] Rows rows(Argument argument, Axis tokens, Axis channels) const {
    const auto& [name, view] = argument;
    if (has_heads_) {
      check_.shape(argument, {batch(), heads(), tokens, channels});
    } else {
      check_.shape(argument, {batch(), tokens, channels});
    }
    check_.same_device(argument, first_.device);
    at_most(name, tokens_of(view), kMaxTokens, "tokens");
    at_most(name, view.sizes.back(), kMaxChannels, "channels");
    Rows rows = strided(view, has_heads_);
    rows.channels = static_cast<int32_t>(view.sizes.back());
    rows.channel_stride = view.strides.back();
    return rows;
  }

  [[nodiscard]] Rows floats(Argument argument, Axis tokens, Axis channels) const {
    const Rows found = rows(argument, tokens, channels);
    check_.dtype(argument, {DType::float16, DType::bfloat16, DType::float32, DType::float64});
    check_.computed_with(argument, first_.dtype);
    return found;
  }

  [[nodiscard]] Rows codes(Argument argument, Axis tokens, Axis hashes) const {
    const Rows found = rows(argument, tokens, hashes);
    check_.dtype(argument, {DType::int32});
    if (found.channels < 1 || found.channels > kMaxHashes) {
      check_.fail(argument.name, " must have from 1 to ", kMaxHashes, " hashes, but has ",
                  found.channels);
    }
    return found;
  }

  // Sets the parties' tokens and masks.
  void count(Problem& problem, const TensorView& query, const TensorView& key,
             const Masks& masks) const {
    problem.parties[kQueries].tokens = tokens_of(query);
    problem.parties[kKeys].tokens = tokens_of(key);
    problem.parties[kQueries].mask = mask("query_mask", masks.query, {"queries", tokens_of(query)});
    problem.parties[kKeys].mask = mask("key_mask", masks.key, {"keys", tokens_of(key)});
  }

  void hash(Problem& problem, const Hashing& hashing, int64_t width) const {
    const auto& [hashes, bits, signs] = hashing;
    if (hashes < 1 || hashes > kMaxHashes) {
      check_.fail("num_hashes must be from 1 to ", kMaxHashes, ", but got ", hashes);
    }
    if (bits < 1 || bits > std::min(width, kMaxCodeBits)) {
      check_.fail("code_bits must be from 1 to ", kMaxCodeBits, " and at most the ", width,
                  " channels that are hashed, but got ", bits);
    }
    for (const Party& party : problem.parties) {
      check_.elements("the codes", {problem.entries, party.tokens, hashes});
    }
    const int64_t parts = ceil_div(hashes, width / bits);
    const Argument argument{"signs", signs};
    check_.shape(argument, {{has_heads_ ? "batch*heads" : "batch", entries()},
                            {"rounds", kRounds},
                            {"parts", parts},
                            {"width", width}});
    check_.dtype(argument, {DType::int32});
    check_.same_device(argument, first_.device);
    check_.dense(argument);
    problem.hashes = static_cast<int32_t>(hashes);
    problem.capacity = int64_t{1} << bits;
    problem.hasher = {.signs = static_cast<const int32_t*>(signs.data),
                      .width = static_cast<int32_t>(width),
                      .parts = static_cast<int32_t>(parts),
                      .code_bits = static_cast<int32_t>(bits),
                      .codes_per_part = static_cast<int32_t>(width / bits)};
  }

  static int32_t tokens_of(const TensorView& view) {
    return static_cast<int32_t>(view.sizes[view.sizes.size() - 2]);
  }

 private:
  [[nodiscard]] Axis batch() const { return {"batch", first_.sizes[0]}; }
  [[nodiscard]] Axis heads() const { return {"heads", has_heads_ ? first_.sizes[1] : 1}; }
  [[nodiscard]] int64_t entries() const { return batch().size * heads().size; }

  void at_most(const char* name, int64_t size, int64_t limit, const char* unit) const {
    if (size > limit)
      check_.fail(name, " must have at most ", limit, " ", unit, ", but has ", size);
  }

  [[nodiscard]] Rows strided(const TensorView& view, bool with_heads) const {
    return {.data = view.data,
            .dtype = view.dtype,
            .heads = static_cast<int32_t>(heads().size),
            .batch_stride = view.strides[0],
            .head_stride = with_heads ? view.strides[1] : 0,
            .token_stride = view.strides[with_heads ? 2 : 1]};
  }

  [[nodiscard]] Rows mask(const char* name, const std::optional<TensorView>& view,
                          Axis tokens) const {
    if (!view) return {};
    const Argument argument{name, *view};
    const bool with_heads = has_heads_ && view->sizes.size() > 2;
    if (with_heads) {
      check_.shape(argument, {batch(), heads(), tokens});
    } else {
      check_.shape(argument, {batch(), tokens});
    }
    check_.dtype(argument, {DType::int32});
    check_.same_device(argument, first_.device);
    return strided(*view, with_heads);
  }

  Checker check_;
  const TensorView& first_;
  bool has_heads_;
};

void set_vectors(Problem& problem, const Arguments& arguments, const TensorView& query,
                 const TensorView& key, const Masks& masks) {
  const Rows queries = arguments.floats({"query", query}, {"queries"}, {"channels"});
  problem.parties[kQueries].source = queries;
  problem.parties[kKeys].source =
      arguments.floats({"key", key}, {"keys"}, {"channels", queries.channels});
  arguments.count(problem, query, key, masks);
}

Output output_like(const Rows& rows, double scale, void* data, const Step& step = {}) {
  return {.wanted = rows.channels > 0,
          .dtype = rows.dtype,
          .channels = rows.channels,
          .scale = scale,
          .step = step,
          .data = data};
}

Output gradient_of(const Rows& rows, double scale, void* data, const Step& step = {}) {
  return data == nullptr ? Output{} : output_like(rows, scale, data, step);
}

Arguments attention_arguments(const lsh_attention::Inputs& inputs) {
  return {Checker("lsh_attention", "query"), inputs.query, true};
}

// All but the outputs. The value is the keys' weights.
Problem attention_problem(const Arguments& arguments, const lsh_attention::Inputs& inputs) {
  Problem problem = arguments.problem();
  set_vectors(problem, arguments, inputs.query, inputs.key, inputs.masks);
  Party& keys = problem.parties[kKeys];
  keys.weights.rows =
      arguments.floats({"value", inputs.value}, {"keys", keys.tokens}, {"value channels"});
  problem.check.elements(
      "the output", {problem.entries, problem.parties[kQueries].tokens, problem.weight_channels()});
  const uint64_t width = std::bit_ceil(std::max<uint64_t>(keys.source.channels, kLeastPaddedWidth));
  arguments.hash(problem, inputs.hashing, static_cast<int64_t>(width));
  return problem;
}

// The inputs have been checked.
std::vector<int64_t> attention_shape(const lsh_attention::Inputs& inputs) {
  std::vector<int64_t> shape(inputs.query.sizes.begin(), inputs.query.sizes.end());
  shape.back() = inputs.value.sizes.back();
  return shape;
}

void* advanced(void* data, int64_t bytes) {
  return data == nullptr ? nullptr : static_cast<std::byte*>(data) + bytes;
}

}  // namespace

Problem hash_problem(const HashInputs& inputs) {
  const Arguments arguments(Checker("fast_hash", "query"), inputs.query);
  Problem problem = arguments.problem();
  set_vectors(problem, arguments, inputs.query, inputs.key, inputs.masks);
  const int64_t width = inputs.query.sizes[2];
  if (!std::has_single_bit<uint64_t>(width)) {
    problem.check.fail("query must have a power of two of channels, but has ", width);
  }
  arguments.hash(problem, inputs.hashing, width);
  return problem;
}

Problem cumulation_problem(const CumulationInputs& inputs, const Allocate<void*>& allocate) {
  const bool is_weighted = inputs.query_weight || inputs.key_weight;
  const Checker check(is_weighted ? "weighted_cumulation" : "cumulation");
  const Arguments arguments(check, inputs.value);
  Problem problem = arguments.problem();
  auto& [queries, keys] = problem.parties;
  const Rows value = arguments.floats({"value", inputs.value}, {"keys"}, {"channels"});
  const Axis key_axis{"keys", inputs.value.sizes[1]};
  queries.source = arguments.codes({"query_codes", inputs.query_codes}, {"queries"}, {"hashes"});
  problem.hashes = queries.source.channels;
  keys.source =
      arguments.codes({"key_codes", inputs.key_codes}, key_axis, {"hashes", problem.hashes});
  arguments.count(problem, inputs.query_codes, inputs.key_codes, inputs.masks);
  if (inputs.capacity < 1 || inputs.capacity > kMaxCapacity) {
    check.fail("capacity must be from 1 to ", kMaxCapacity, ", but got ", inputs.capacity);
  }
  problem.capacity = inputs.capacity;

  check.elements("the output", {problem.entries, queries.tokens, value.channels});
  const std::array<int64_t, 3> shape{problem.entries, queries.tokens, value.channels};
  const auto result = [&] { return output_like(value, 1.0 / problem.hashes, allocate(shape)); };
  if (!is_weighted) {
    keys.weights.rows = value;
    queries.plain = result();
    return problem;
  }
  if (!inputs.query_weight || !inputs.key_weight) {
    check.fail("query_weight and key_weight must both be given, but only one is");
  }
  queries.weights.rows = arguments.floats({"query_weight", *inputs.query_weight},
                                          {"queries", queries.tokens}, {"weights"});
  keys.weights.rows = arguments.floats({"key_weight", *inputs.key_weight}, key_axis,
                                       {"weights", queries.weights.rows.channels});
  keys.values.rows = value;
  queries.weighted = result();
  return problem;
}

Problem forward_problem(const lsh_attention::Inputs& inputs,
                        const Allocate<lsh_attention::Outputs>& allocate) {
  Problem problem = attention_problem(attention_arguments(inputs), inputs);
  const lsh_attention::Outputs outputs = allocate(attention_shape(inputs));
  auto& [queries, keys] = problem.parties;
  queries.plain = output_like(keys.weights.rows, 1.0 / problem.hashes, outputs.output,
                              {inputs.normalize ? Step::normalize : Step::copy});
  queries.plain.sums = outputs.sums;
  return problem;
}

Problem backward_problem(const lsh_attention::Inputs& inputs, const TensorView* grad_output,
                         const Allocate<lsh_attention::Gradients>& allocate) {
  const Arguments arguments = attention_arguments(inputs);
  Problem problem = attention_problem(arguments, inputs);
  Party& queries = problem.parties[kQueries];  // Clang before 16 cannot capture a binding.
  Party& keys = problem.parties[kKeys];
  const Rows& value = keys.weights.rows;
  const auto like_output = [&](Argument argument, DType dtype) {
    const Rows rows =
        arguments.rows(argument, {"queries", queries.tokens}, {"value channels", value.channels});
    problem.check.dtype(argument, {dtype});
    return rows;
  };
  queries.weights.rows =
      grad_output == nullptr ? value : like_output({"grad_output", *grad_output}, value.dtype);
  if (inputs.normalize) {
    if (!inputs.sums) problem.check.fail("sums must be given when normalize is set, but is not");
    queries.weights.step = {Step::pull_back, like_output({"sums", *inputs.sums}, problem.real)};
  }
  const lsh_attention::Gradients gradients = allocate(inputs.query.sizes);
  keys.plain = gradient_of(value, 1.0 / problem.hashes, gradients.value);

  const double surrogate_scale = 0.5 * problem.hasher.code_bits / problem.hashes;
  for (const int side : {kQueries, kKeys}) {
    Party& party = problem.parties[side];
    party.values = {party.source, {inputs.normalize ? Step::normalize : Step::copy}};
    party.weighted = gradient_of(party.source, surrogate_scale,
                                 side == kQueries ? gradients.query : gradients.key,
                                 inputs.normalize ? Step{Step::pull_back, party.source} : Step{});
  }
  return problem;
}

Problem part_of(const Problem& problem, int32_t first, int32_t count) {
  Problem part = problem;
  part.entries = count;
  if (part.is_hashed()) part.hasher.signs += first * part.hasher.entry_signs();
  for (Party& party : part.parties) {
    for (Rows* rows : {&party.mask, &party.source, &party.weights.rows, &party.weights.step.before,
                       &party.values.rows, &party.values.step.before, &party.plain.step.before,
                       &party.weighted.step.before}) {
      rows->first_entry += first;
    }
    for (Output* output : {&party.plain, &party.weighted}) {
      const int64_t elements = int64_t{first} * party.tokens * output->channels;
      output->data = advanced(output->data, elements * size_of(output->dtype));
      output->sums = advanced(output->sums, elements * size_of(problem.real));
    }
  }
  return part;
}

}  // namespace warpgather::lsh

namespace warpgather {

std::array<std::array<int64_t, 3>, 2> lsh::output_shapes(const HashInputs& inputs) {
  const Problem problem = hash_problem(inputs);
  return {code_shape(problem, kQueries), code_shape(problem, kKeys)};
}

std::array<int64_t, 3> lsh::output_shape(const CumulationInputs& inputs) {
  const Problem problem = cumulation_problem(inputs, no_results<void*>);
  return {problem.entries, problem.parties[kQueries].tokens, inputs.value.sizes[2]};
}

std::vector<int64_t> lsh_attention::output_shape(const Inputs& inputs) {
  lsh::forward_problem(inputs, lsh::no_results<Outputs>);
  return lsh::attention_shape(inputs);
}

}  // namespace warpgather
