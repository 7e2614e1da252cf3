#include "operators.h"

#include <algorithm>
#include <array>
#include <bit>

#include "trial.h"

namespace warpgather::fuzzing {
namespace {

using Shapes = std::vector<ResultShape>;

// Wraps around for sizes that no tensor has.
int64_t product(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

template <class... Tensors>
auto shaped_like(const Tensors&... tensors) {
  return [&] { return Shapes{{sizes_of(tensors), bytes_of(tensors.dtype)}...}; };
}

struct Maps {
  // `levels` are small, since their shapes are really written.
  Maps(Arguments& given, Sizes levels) {
    Sizes sides;
    Sizes offsets;
    for (auto level = static_cast<int64_t>(elements_of(levels)); level > 0; --level) {
      const int64_t height = given.between(1, 9);
      const int64_t width = given.between(1, 9);
      sides.insert(sides.end(), {height, width});
      offsets.push_back(given.one_in(4) ? given.between(0, pixels) : pixels);
      pixels += height * width;
    }
    if (given.one_in(2)) starts = given.geometry(levels, offsets);
    levels.push_back(2);
    shapes = given.geometry(levels, sides);
    if (given.one_in(4)) pixels = given.size(200);
  }

  int64_t pixels = 0;
  warpgather_tensor shapes{};
  warpgather_tensor starts{};
};

// Both attentions over maps. `samples` are the axes that follow the heads'.
template <class Inputs>
warpgather_tensor draw_attention(Arguments& given, Inputs& inputs, int64_t levels,
                                 const Sizes& samples, bool has_integers) {
  const Maps maps(given, {levels});
  const Sizes value{given.size(3), maps.pixels, given.size(4), given.size(70)};
  Sizes sizes{value[0], given.size(40), value[2]};
  sizes.insert(sizes.end(), samples.begin(), samples.end());
  inputs.value = given.strided(given.float_dtype(), value);
  inputs.spatial_shapes = maps.shapes;
  inputs.level_start_index = maps.starts;
  inputs.weights = given.dense(given.float_dtype_beside(inputs.value), sizes);
  sizes.push_back(2);
  const auto integers = static_cast<int32_t>(given.between(WARPGATHER_INT32, WARPGATHER_INT64));
  inputs.locations =
      given.dense(has_integers ? integers : given.float_dtype_beside(inputs.value), sizes);
  return given.dense(inputs.value.dtype, {value[0], sizes[1], product(value[2], value[3])});
}

template <class Inputs>
auto attention_output(const Inputs& inputs) {
  return [&] {
    const int64_t* value = inputs.value.sizes;
    return Shapes{
        {{value[0], inputs.weights.sizes[1], value[2], value[3]}, bytes_of(inputs.value.dtype)}};
  };
}

Results try_ms_deform_attn(Arguments& given) {
  warpgather_ms_deform_attn_inputs in{};
  in.discrete = given.one_in(4);
  in.softmax = given.one_in(3);
  const int64_t levels = given.between(0, 5);
  Sizes samples{levels, given.size(6)};
  if (given.one_in(3)) {
    samples = {0};
    Sizes counts(levels);
    for (int64_t& count : counts) {
      samples[0] += count = given.between(0, 6);
      count = given.disturbed(count);
    }
    in.points_per_level = given.keep(counts);
  }
  const warpgather_tensor grad = draw_attention(given, in, levels, samples, false);
  if (in.spatial_shapes.sizes[0] != levels) in.points_per_level = nullptr;
  try_pass(given, {attention_output(in), [&](auto out, auto... rest) {
                     return warpgather_ms_deform_attn_forward(&in, out[0], rest...);
                   }});
  const bool moves = !in.discrete || given.one_in(16);
  return try_pass(given,
                  {shaped_like(in.value, in.locations, in.weights), [&](auto out, auto... rest) {
                     return warpgather_ms_deform_attn_backward(
                         &in, &grad, out[0], moves ? out[1] : nullptr, out[2], rest...);
                   }});
}

Results try_geometric_kernel_attn(Arguments& given) {
  warpgather_geometric_kernel_attn_inputs in{};
  const int64_t levels = given.between(0, 3);
  const Sizes samples{levels, given.size(16)};
  const warpgather_tensor grad = draw_attention(given, in, levels, samples, given.one_in(2));
  try_pass(given, {attention_output(in), [&](auto out, auto... rest) {
                     return warpgather_geometric_kernel_attn_forward(&in, out[0], rest...);
                   }});
  return try_pass(given, {shaped_like(in.value, in.weights), [&](auto out, auto... rest) {
                            return warpgather_geometric_kernel_attn_backward(&in, &grad, out[0],
                                                                             out[1], rest...);
                          }});
}

Results try_deformable_aggregation(Arguments& given) {
  const Sizes levels{given.between(0, 3), given.between(0, 4)};
  const Maps maps(given, levels);
  const Sizes sizes{given.size(3), given.size(12), given.size(6),
                    levels[0],     levels[1],      given.size(5)};
  const int64_t channels = product(sizes[5], given.size(36));
  warpgather_deformable_aggregation_inputs in{};
  in.features = given.dense(given.float_dtype(), {sizes[0], maps.pixels, channels});
  in.spatial_shapes = maps.shapes;
  in.start_index = maps.starts;
  in.locations = given.dense(given.float_dtype_beside(in.features),
                             {sizes[0], sizes[1], sizes[2], sizes[3], 2});
  in.weights = given.dense(given.float_dtype_beside(in.features), sizes);
  const warpgather_tensor grad = given.dense(in.features.dtype, {sizes[0], sizes[1], channels});
  const auto output = [&] {
    return Shapes{{{in.weights.sizes[0], in.weights.sizes[1], in.features.sizes[2]},
                   bytes_of(in.features.dtype)}};
  };
  try_pass(given, {output, [&](auto out, auto... rest) {
                     return warpgather_deformable_aggregation_forward(&in, out[0], rest...);
                   }});
  return try_pass(given,
                  {shaped_like(in.features, in.locations, in.weights), [&](auto out, auto... rest) {
                     return warpgather_deformable_aggregation_backward(&in, &grad, out[0], out[1],
                                                                       out[2], rest...);
                   }});
}

Sizes sign_sizes(int64_t entries, int64_t channels, int64_t hashes, int64_t bits) {
  constexpr int64_t kLarge = int64_t{1} << 40;
  const auto width =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(channels, 32, kLarge)));
  const int64_t each = width / std::clamp<int64_t>(bits, 1, width);
  return {entries, 3, (std::clamp<int64_t>(hashes, 0, kLarge) + each - 1) / each, width};
}

Results try_lsh_attention(Arguments& given) {
  Sizes batch{given.size(3)};
  if (given.one_in(2)) batch.push_back(given.size(3));
  const auto sizes = [&](std::initializer_list<int64_t> last) {
    Sizes all = batch;
    all.insert(all.end(), last);
    return all;
  };
  const int64_t queries = given.size(70);
  const int64_t keys = given.size(70);
  const int64_t channels = given.size(70);
  const int64_t value_channels = given.size(40);
  warpgather_lsh_attention_inputs in{};
  in.query = given.strided(given.float_dtype(), sizes({queries, channels}));
  in.key = given.strided(given.float_dtype_beside(in.query), sizes({keys, channels}));
  in.value = given.strided(given.float_dtype_beside(in.query), sizes({keys, value_channels}));
  if (given.one_in(2)) in.query_mask = given.strided(WARPGATHER_INT32, {batch[0], queries});
  if (given.one_in(2)) in.key_mask = given.strided(WARPGATHER_INT32, sizes({keys}));
  in.num_hashes = given.size(12);
  in.code_bits = given.size(given.one_in(4) ? 31 : 5);
  in.normalize = given.one_in(2);
  in.signs = given.dense(WARPGATHER_INT32,
                         sign_sizes(product(batch[0], batch.size() > 1 ? batch[1] : 1), channels,
                                    in.num_hashes, in.code_bits));
  const int32_t real = in.value.dtype == WARPGATHER_FLOAT64 ? in.value.dtype : WARPGATHER_FLOAT32;
  const warpgather_tensor sums = given.strided(real, sizes({queries, value_channels}));
  const warpgather_tensor grad = given.strided(in.value.dtype, sizes({queries, value_channels}));
  const auto outputs = [&] {
    Sizes output = sizes_of(in.query);
    output.back() = sizes_of(in.value).back();
    return Shapes{{output, bytes_of(in.value.dtype)}, {output, bytes_of(real)}};
  };
  try_pass(given, {outputs, [&](auto out, auto... rest) {
                     return warpgather_lsh_attention_forward(&in, out[0], out[1], rest...);
                   }});
  return try_pass(given, {shaped_like(in.query, in.key, in.value), [&](auto out, auto... rest) {
                            return warpgather_lsh_attention_backward(&in, &sums, &grad, out[0],
                                                                     out[1], out[2], rest...);
                          }});
}

Results try_max_pool2d(Arguments& given) {
  warpgather_max_pool2d_options options{};
  for (const int axis : {0, 1}) {
    options.kernel_size[axis] = given.size(given.one_in(8) ? 24 : 5);
    options.stride[axis] = given.size(4);
    const int64_t most_padding = std::max<int64_t>(options.kernel_size[axis], 0) / 2;
    options.padding[axis] = given.disturbed(given.one_in(2) ? most_padding : 0);
    options.dilation[axis] = given.one_in(4) ? given.size(3) : 1;
  }
  options.ceil_mode = given.one_in(2);
  options.channels_last = given.one_in(2);
  const Sizes sizes{given.size(3), given.size(36), given.size(24), given.size(70)};
  const warpgather_tensor input = given.dense(given.float_dtype(), sizes);
  Sizes output(4);
  int64_t position_bytes = 0;
  warpgather_max_pool2d_output_sizes(&input, &options, output.data(), &position_bytes);
  const auto outputs = [&] {
    return Shapes{{output, bytes_of(input.dtype)}, {output, position_bytes}, {output, 8}};
  };
  const Results kept = try_pass(given, {outputs, [&](auto out, auto... rest) {
                                          return warpgather_max_pool2d_forward(
                                              &input, &options, out[0], out[1], static_cast<int64_t*>(out[2]), rest...);
                                        }});
  // Positions are trusted, so the backward pass runs only on those that the forward pass made.
  const warpgather_tensor grad = given.dense(input.dtype, output);
  const bool has_positions = !kept.empty() && !kept[1].empty() && sizes_of(grad) == output;
  const auto gradient = [&] {
    return Shapes{{{grad.sizes[0], grad.sizes[1], input.sizes[2], input.sizes[3]},
                   bytes_of(grad.dtype)}};
  };
  return try_pass(given, {gradient, [&](auto out, const auto* context, size_t* needed) {
                            const void* positions = has_positions ? kept[1].data() : nullptr;
                            return warpgather_max_pool2d_backward(
                                &grad, needed != nullptr ? &position_bytes : positions,
                                input.sizes[2], input.sizes[3], &options, out[0], context, needed);
                          }});
}

}  // namespace

Outcome try_operator(std::span<const uint8_t> bytes) {
  constexpr std::array<Results (*)(Arguments&), kOperators> kTrials{
      try_ms_deform_attn, try_geometric_kernel_attn, try_deformable_aggregation, try_lsh_attention,
      try_max_pool2d};
  Arguments given(bytes);
  const auto op = static_cast<int>(given.between(0, kOperators - 1));
  return {.op = op, .ran_backward = !kTrials.at(op)(given).empty()};
}

}  // namespace warpgather::fuzzing
