#include "operators.h"

#include <algorithm>
#include <array>
#include <bit>

#include "trial.h"

namespace warpgather::fuzzing {
namespace {

// Wraps around for sizes that no tensor has.
int64_t product(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

Result like(void*& field, const warpgather_tensor& tensor) {
  return {&field, sizes_of(tensor), bytes_of(tensor.dtype)};
}

struct Maps {
  // `levels` are few, since their shapes are really written.
  Maps(Arguments& given, Sizes levels) {
    Sizes sides;
    Sizes offsets;
    for (auto level = static_cast<int64_t>(elements_of(levels)); level > 0; --level) {
      const int64_t height = given.side();
      const int64_t width = given.side();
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

// For both attentions over maps; gives the output. `samples` are the axes that follow the heads'.
template <class Args>
Result draw_attention(Arguments& given, Args& args, int64_t levels, const Sizes& samples,
                      bool has_integers) {
  const Maps maps(given, {levels});
  const Sizes value{given.size(3), maps.pixels, given.size(4), given.size(70)};
  Sizes sizes{value[0], given.size(40), value[2]};
  sizes.insert(sizes.end(), samples.begin(), samples.end());
  args.value = given.strided(given.float_dtype(), value);
  args.spatial_shapes = maps.shapes;
  args.level_start_index = maps.starts;
  args.weights = given.dense(given.float_dtype_beside(args.value), sizes);
  sizes.push_back(2);
  const auto integers = static_cast<int32_t>(given.between(WARPGATHER_INT32, WARPGATHER_INT64));
  args.locations =
      given.dense(has_integers ? integers : given.float_dtype_beside(args.value), sizes);
  args.grad_output =
      given.dense(args.value.dtype, {value[0], sizes[1], product(value[2], value[3])});
  const int64_t* drawn = args.value.sizes;
  return {&args.output,
          {drawn[0], args.weights.sizes[1], drawn[2], drawn[3]},
          bytes_of(args.value.dtype)};
}

bool try_ms_deform_attn(Arguments& given) {
  auto args = blank<warpgather_ms_deform_attn_args>();
  args.mode = static_cast<int32_t>(given.disturbed(given.one_in(4) ? WARPGATHER_DISCRETE : 0));
  args.softmax = given.one_in(3);
  const int64_t levels = given.between(0, 5);
  Sizes samples{levels, given.size(6)};
  if (given.one_in(3)) {
    samples = {0};
    Sizes counts(levels);
    for (int64_t& count : counts) {
      samples[0] += count = given.between(0, 6);
      count = given.disturbed(count);
    }
    args.points_per_level = given.keep(counts);
  }
  const Result output = draw_attention(given, args, levels, samples, false);
  // The list is promised to have a count for each level.
  if (args.spatial_shapes.sizes[0] != levels) args.points_per_level = nullptr;
  const bool has_points = given.one_in(4);
  if (has_points) {
    const bool is_wide = args.value.dtype == WARPGATHER_FLOAT64;
    args.reference_points = given.dense(
        is_wide ? WARPGATHER_FLOAT64 : WARPGATHER_FLOAT32,
        {output.sizes[0], output.sizes[1], given.one_in(2) ? levels : 1, given.one_in(2) ? 2 : 4});
  }
  try_pass(given, bound(warpgather_ms_deform_attn_forward, args), {output});
  std::vector gradients{like(args.grad_value, args.value), like(args.grad_weights, args.weights)};
  if (args.mode == WARPGATHER_BILINEAR || given.one_in(16)) {
    gradients.push_back(like(args.grad_locations, args.locations));
  }
  if (has_points) gradients.push_back(like(args.grad_reference_points, args.reference_points));
  return try_pass(given, bound(warpgather_ms_deform_attn_backward, args), gradients);
}

bool try_geometric_kernel_attn(Arguments& given) {
  auto args = blank<warpgather_geometric_kernel_attn_args>();
  const int64_t levels = given.between(0, 3);
  const Sizes samples{levels, given.size(16)};
  const Result output = draw_attention(given, args, levels, samples, given.one_in(2));
  try_pass(given, bound(warpgather_geometric_kernel_attn_forward, args), {output});
  return try_pass(given, bound(warpgather_geometric_kernel_attn_backward, args),
                  {like(args.grad_value, args.value), like(args.grad_weights, args.weights)});
}

bool try_dcn(Arguments& given) {
  auto args = blank<warpgather_dcn_args>();
  const int64_t groups = given.size(4);
  const Sizes input{given.size(3), given.side(), given.side(), product(groups, given.size(36))};
  Sizes pixels{input[0]};
  for (const int axis : {0, 1}) {
    const int64_t kernel = given.between(1, 4);
    const int64_t stride = given.between(1, 3);
    const int64_t dilation = given.between(1, 2);
    const int64_t padding = given.between(0, 3);
    pixels.push_back((input[1 + axis] + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1);
    args.kernel_size[axis] = given.disturbed(kernel);
    args.stride[axis] = given.disturbed(stride);
    args.dilation[axis] = given.disturbed(dilation);
    args.padding[axis] = given.disturbed(padding);
  }
  const double scale = static_cast<double>(given.disturbed(given.between(0, 8))) / 4;
  args.offset_scale = given.one_in(2) ? &scale : nullptr;
  args.softmax = given.one_in(3);
  args.remove_center = given.one_in(3);
  const int64_t points = product(args.kernel_size[0], args.kernel_size[1]);
  const auto tensor = [&](int32_t dtype, const Sizes& first, std::initializer_list<int64_t> last) {
    Sizes sizes = first;
    sizes.insert(sizes.end(), last);
    return given.one_in(6) ? given.strided(dtype, sizes) : given.dense(dtype, sizes);
  };
  const int64_t kept = points > 0 ? points - args.remove_center : points;
  args.input = tensor(given.float_dtype(), input, {});
  args.offsets = tensor(given.float_dtype_beside(args.input), pixels, {groups, kept, 2});
  args.weights = tensor(given.float_dtype_beside(args.input), pixels, {product(groups, kept)});
  pixels.push_back(input[3]);
  args.grad_output = given.dense(args.input.dtype, pixels);
  const int64_t* drawn = args.weights.sizes;
  try_pass(given, bound(warpgather_dcn_forward, args),
           {{&args.output,
             {drawn[0], drawn[1], drawn[2], args.input.sizes[3]},
             bytes_of(args.input.dtype)}});
  return try_pass(given, bound(warpgather_dcn_backward, args),
                  {like(args.grad_input, args.input), like(args.grad_offsets, args.offsets),
                   like(args.grad_weights, args.weights)});
}

bool try_deformable_aggregation(Arguments& given) {
  const Sizes levels{given.between(0, 3), given.between(0, 4)};
  const Maps maps(given, levels);
  const Sizes sizes{given.size(3), given.size(12), given.size(6),
                    levels[0],     levels[1],      given.size(5)};
  const int64_t channels = product(sizes[5], given.size(36));
  auto args = blank<warpgather_deformable_aggregation_args>();
  args.features = given.dense(given.float_dtype(), {sizes[0], maps.pixels, channels});
  args.spatial_shapes = maps.shapes;
  args.start_index = maps.starts;
  args.locations = given.dense(given.float_dtype_beside(args.features),
                               {sizes[0], sizes[1], sizes[2], sizes[3], 2});
  args.weights = given.dense(given.float_dtype_beside(args.features), sizes);
  args.grad_output = given.dense(args.features.dtype, {sizes[0], sizes[1], channels});
  const Sizes output{args.weights.sizes[0], args.weights.sizes[1], args.features.sizes[2]};
  try_pass(given, bound(warpgather_deformable_aggregation_forward, args),
           {{&args.output, output, bytes_of(args.features.dtype)}});
  return try_pass(
      given, bound(warpgather_deformable_aggregation_backward, args),
      {like(args.grad_features, args.features), like(args.grad_locations, args.locations),
       like(args.grad_weights, args.weights)});
}

Sizes sign_sizes(int64_t entries, int64_t channels, int64_t hashes, int64_t bits) {
  constexpr int64_t kLarge = int64_t{1} << 40;
  const auto width =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(channels, 32, kLarge)));
  const int64_t each = width / std::clamp<int64_t>(bits, 1, width);
  return {entries, 3, (std::clamp<int64_t>(hashes, 0, kLarge) + each - 1) / each, width};
}

bool try_lsh_attention(Arguments& given) {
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
  auto args = blank<warpgather_lsh_attention_args>();
  args.query = given.strided(given.float_dtype(), sizes({queries, channels}));
  args.key = given.strided(given.float_dtype_beside(args.query), sizes({keys, channels}));
  args.value = given.strided(given.float_dtype_beside(args.query), sizes({keys, value_channels}));
  if (given.one_in(2)) args.query_mask = given.strided(WARPGATHER_INT32, {batch[0], queries});
  if (given.one_in(2)) args.key_mask = given.strided(WARPGATHER_INT32, sizes({keys}));
  args.num_hashes = given.size(12);
  args.code_bits =
      static_cast<int32_t>(given.disturbed(given.between(1, given.one_in(4) ? 31 : 5)));
  args.normalize = given.one_in(2);
  args.signs =
      given.dense(WARPGATHER_INT32, sign_sizes(product(batch[0], batch.size() > 1 ? batch[1] : 1),
                                               channels, args.num_hashes, args.code_bits));
  args.grad_output = given.strided(args.value.dtype, sizes({queries, value_channels}));
  given.expect_steps(sizes({args.num_hashes, queries, keys, 64}));
  Sizes output = sizes_of(args.query);
  if (!output.empty()) output.back() = args.value.sizes[output.size() - 1];
  const int64_t sum_bytes = args.value.dtype == WARPGATHER_FLOAT64 ? 8 : 4;
  try_pass(given, bound(warpgather_lsh_attention_forward, args),
           {{&args.output, output, bytes_of(args.value.dtype)}, {&args.sums, output, sum_bytes}});
  return try_pass(given, bound(warpgather_lsh_attention_backward, args),
                  {like(args.grad_query, args.query), like(args.grad_key, args.key),
                   like(args.grad_value, args.value)});
}

bool try_max_pool2d(Arguments& given) {
  auto args = blank<warpgather_max_pool2d_args>();
  for (const int axis : {0, 1}) {
    args.kernel_size[axis] = given.size(given.one_in(8) ? 24 : 5);
    args.stride[axis] = given.size(4);
    const int64_t most_padding = std::max<int64_t>(args.kernel_size[axis], 0) / 2;
    args.padding[axis] = given.disturbed(given.one_in(2) ? most_padding : 0);
    args.dilation[axis] = given.one_in(4) ? given.size(3) : 1;
  }
  args.ceil_mode = given.one_in(2);
  args.channels_last = given.one_in(2);
  const Sizes sizes{given.size(3), given.size(36), given.size(24), given.size(70)};
  args.input = given.dense(given.float_dtype(), sizes);
  Sizes output(4);
  size_t position_bytes = 0;
  warpgather_max_pool2d_output_sizes(&args, output.data(), &position_bytes);
  for (const int axis : {0, 1}) {
    const int64_t taps = std::min(args.kernel_size[axis], sizes[2 + axis]);
    given.expect_steps({output[0], output[1], output[2], output[3], taps});
  }
  void* indices = nullptr;
  const auto forward = [&](const warpgather_context* context, size_t* needed_bytes) {
    args.indices = static_cast<int64_t*>(indices);
    return warpgather_max_pool2d_forward(&args, context, needed_bytes);
  };
  try_pass(given, forward,
           {{&args.output, output, bytes_of(args.input.dtype)},
            {&args.positions, output, static_cast<int64_t>(position_bytes)},
            {&indices, output, 8}});
  args.grad_output = given.dense(args.input.dtype, output);
  return try_pass(given, bound(warpgather_max_pool2d_backward, args),
                  {like(args.grad_input, args.input)});
}

}  // namespace

Outcome try_operator(std::span<const uint8_t> bytes) {
  constexpr std::array<bool (*)(Arguments&), kOperators> kTrials{try_ms_deform_attn,
                                                                 try_geometric_kernel_attn,
                                                                 try_deformable_aggregation,
                                                                 try_lsh_attention,
                                                                 try_max_pool2d,
                                                                 try_dcn};
  Arguments given(bytes);
  const auto op = static_cast<int>(given.between(0, kOperators - 1));
  return {.op = op, .ran_backward = kTrials.at(op)(given)};
}

}  // namespace warpgather::fuzzing
