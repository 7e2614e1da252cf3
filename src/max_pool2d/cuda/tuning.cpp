#include "max_pool2d/cuda/tuning.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace warpgather::max_pool2d {
namespace {

constexpr int64_t kKilobyte = 1024;
// Every GPU from Turing on has this much for a block.
constexpr int64_t kMostSharedBytes = 63 * kKilobyte;
// A span keeps its place within a cache line, and backward sliding windows read a little past its
// ends.
constexpr int64_t kGapBytes = kLineBytes + 2 * kVecBytes;
constexpr int64_t kSlackBytes = 3 * (kGapBytes + kLineBytes);
constexpr int64_t kLongTileBytes = 33 * kKilobyte;

// The length of the fewest equal parts that are no longer than `most`.
int64_t even_part(int64_t length, int64_t most) {
  return ceil_div(length, ceil_div(length, most));
}

int64_t sliding_windows_across(const Problem& problem, Pass pass) {
  const Side& x = problem.x;
  return ceil_div(steps_of(pass, x, x.stride).size(),
                  sliding_width(pass, x.stride, size_of(problem.dtype), problem.channels == 1));
}

// Where 16-bit gradients overlap at stride 2, instructions weigh as much as memory.
bool is_short_of_instructions(const Problem& problem, Pass pass) {
  return pass == Pass::backward && size_of(problem.dtype) == 2 && problem.y.stride > 1 &&
         problem.y.kernel > problem.y.stride;
}

int64_t usual_tile_bytes(int stride, bool has_positions) {
  if (stride == 1) return 12 * kKilobyte;
  return (has_positions ? 24 : 16) * kKilobyte;
}

// The elements of one plane that so many steps touch.
struct Footprint {
  int64_t inputs;
  int64_t outputs;
};

Footprint footprint(const Problem& problem, Pass pass, int64_t steps) {
  const Side& y = problem.y;
  const bool is_whole = steps == steps_of(pass, y, y.stride).size();
  const bool is_forward = pass == Pass::forward;
  const int64_t input_rows = steps * y.stride + (is_forward ? y.kernel - y.stride : 0);
  const int64_t output_rows = steps + (is_forward ? 0 : (y.kernel - 1) / y.stride);
  return {(is_whole ? y.inputs : input_rows) * problem.x.inputs,
          (is_whole ? y.outputs : output_rows) * problem.x.outputs};
}

bool can_take_vecs(const Problem& problem, int64_t channels) {
  return problem.dtype != DType::float64 && !problem.has_wide_positions &&
         problem.channels % channels == 0;
}

bool windows_are_apart(const Problem& problem) {
  return problem.y.are_apart() && problem.x.are_apart() && problem.y.dilation == 1 &&
         problem.x.dilation == 1;
}

int general_threads(const Launch& launch) {
  return launch.threads > 0 ? static_cast<int>(launch.threads) : 128;
}

}  // namespace

std::optional<TilePlan> plan_tiles(const Problem& problem, Pass pass, bool has_positions,
                                   const Launch& launch) {
  const int64_t element = size_of(problem.dtype);
  const auto bytes_for = [&](int64_t steps) {
    const auto [inputs, outputs] = footprint(problem, pass, steps);
    return (inputs + outputs) * element + (has_positions ? outputs : 0);
  };
  constexpr int64_t kRoom = kMostSharedBytes - kSlackBytes;
  if (bytes_for(1) > kRoom) return std::nullopt;

  const int stride = problem.y.stride;
  const int64_t steps = steps_of(pass, problem.y, stride).size();
  const int64_t fair_share = problem.images * bytes_for(steps) / (4 * multiprocessors());
  const bool has_long_strips =
      is_short_of_instructions(problem, pass) && fair_share > kLongTileBytes;
  const int64_t most_bytes =
      has_long_strips ? kLongTileBytes : usual_tile_bytes(stride, has_positions);
  const int64_t wanted = launch.tile_bytes > 0 ? std::min(launch.tile_bytes, kRoom)
                                               : std::clamp(fair_share, 4 * kKilobyte, most_bytes);
  int64_t tile_steps = steps;
  if (bytes_for(steps) > wanted && steps > 1) {
    const auto [inputs, outputs] = Footprint{stride * problem.x.inputs, problem.x.outputs};
    const int64_t step_bytes = (inputs + outputs) * element + (has_positions ? outputs : 0);
    const int64_t fitting = 1 + std::max<int64_t>(wanted - bytes_for(1), 0) / step_bytes;
    tile_steps = even_part(steps, std::min(fitting, steps - 1));
  }
  const int64_t sliding_windows = sliding_windows_across(problem, pass);
  const auto threads_across = [&](int64_t planes) {
    return ceil_div(planes * sliding_windows, sliding_windows_per_thread(pass, element));
  };
  int64_t planes =
      tile_steps < steps ? 1 : std::clamp<int64_t>(wanted / bytes_for(steps), 1, problem.images);
  if (stride == 1 && threads_across(planes) > kWarpSize) {
    // These are bound by instructions, so a last warp must not be nearly idle.
    const int64_t full_warps = threads_across(planes) / kWarpSize * kWarpSize;
    const int64_t fewer = full_warps * sliding_windows_per_thread(pass, element) / sliding_windows;
    if (fewer > 0 && threads_across(planes) - full_warps < kWarpSize * 3 / 4) planes = fewer;
  }
  const int64_t plane_tiles = ceil_div(steps, tile_steps);

  const int64_t strip_threads = threads_across(planes);
  const int64_t most_threads = launch.threads > 0 ? launch.threads : has_long_strips ? 256 : 128;
  // A strip begins by reading the rows that it shares with the one above.
  const int64_t least_steps = stride == 1 ? 20 : has_long_strips ? 12 : 2;
  const int64_t strips =
      std::max<int64_t>(std::min(most_threads / strip_threads, tile_steps / least_steps), 1);
  const int64_t strip_steps = round_up(ceil_div(tile_steps, strips), stride == 1 ? 2 : 1);
  const int64_t busy_threads = strip_threads * ceil_div(tile_steps, strip_steps);

  const auto [inputs, outputs] = footprint(problem, pass, tile_steps);
  const auto room_for = [&](int64_t bytes) {
    return round_up(planes * bytes + kGapBytes, kLineBytes);
  };
  const int64_t output_offset = room_for(inputs * element);
  const int64_t positions_offset = output_offset + room_for(outputs * element);
  return TilePlan{
      .blocks = ceil_div(problem.images, planes) * plane_tiles,
      .threads = static_cast<int>(launch.threads > 0
                                      ? launch.threads
                                      : round_up(even_part(busy_threads, most_threads), kWarpSize)),
      .planes = static_cast<int>(planes),
      .plane_tiles = static_cast<int>(plane_tiles),
      .tile_steps = static_cast<int>(tile_steps),
      .strip_steps = static_cast<int>(strip_steps),
      .sliding_windows = static_cast<int>(sliding_windows),
      .output_offset = static_cast<int>(output_offset),
      .positions_offset = static_cast<int>(positions_offset),
      .shared_bytes = static_cast<int>(positions_offset + (has_positions ? room_for(outputs) : 0))};
}

std::optional<PixelPlan> plan_pixels(const Problem& problem, Pass pass, bool has_positions,
                                     const Launch& launch) {
  const int stride = problem.y.stride;
  const int64_t element = size_of(problem.dtype);
  const int vec_channels = sliding_channels(pass, stride, element);
  if (problem.channels % vec_channels != 0 || problem.channels * element > INT32_MAX) {
    return std::nullopt;
  }

  const int64_t vecs = problem.channels / vec_channels;
  const int64_t run = std::gcd(vecs, (stride == 1 ? 256 : 2048) / (vec_channels * element));
  const int64_t run_vecs = run * vec_channels * element >= 128 ? run : vecs;

  const int64_t steps = steps_of(pass, problem.y, stride).size();
  const int64_t sliding_windows = sliding_windows_across(problem, pass);
  const int64_t strip_threads = problem.images * sliding_windows * vecs;
  const int64_t filling_strips = ceil_div(multiprocessors() * 1024, strip_threads);
  const int64_t most_steps = std::min<int64_t>(stride == 1                               ? 32
                                               : is_short_of_instructions(problem, pass) ? 2
                                                                                         : 1,
                                               ceil_div(steps, filling_strips));
  const int64_t strip_steps = round_up(even_part(steps, most_steps), stride == 1 ? 2 : 1);
  const int64_t strips = ceil_div(steps, strip_steps);
  if (strip_threads * strips > INT32_MAX - kMostThreads) return std::nullopt;
  // Sliding windows side by side share most of their reads at stride 1, so blocks divide a row
  // evenly. Those that find positions have too many registers for blocks so large.
  const bool shares_rows = pass == Pass::backward || !has_positions;
  const int64_t row_threads = round_up(even_part(run_vecs * sliding_windows, 192), kWarpSize);
  const int64_t threads = stride > 1 ? 64 : shares_rows ? std::max<int64_t>(row_threads, 64) : 128;
  return PixelPlan{.all_threads = static_cast<int>(strip_threads * strips),
                   .threads = static_cast<int>(launch.threads > 0 ? launch.threads : threads),
                   .run_vecs = static_cast<int>(run_vecs),
                   .sliding_windows = static_cast<int>(sliding_windows),
                   .runs = static_cast<int>(vecs / run_vecs),
                   .strips = static_cast<int>(strips),
                   .strip_steps = static_cast<int>(strip_steps),
                   .rows_ahead = has_positions ? 2 : 0};
}

std::optional<RingPlan> plan_rings(const Problem& problem) {
  const Side& y = problem.y;
  const Side& x = problem.x;
  const int64_t pixels = int64_t{y.inputs} * x.inputs;
  const bool is_suited = problem.dtype != DType::float64 && !problem.has_wide_positions &&
                         y.stride == 1 && x.stride == 1 && y.dilation == 1 && x.dilation == 1 &&
                         x.outputs == x.inputs && pixels < (1 << 30);
  if (!is_suited || y.kernel * x.kernel < 25) return std::nullopt;
  const int64_t element = size_of(problem.dtype);
  const int channels = ring_channels(element);
  if (problem.channels % channels != 0 || problem.channels < kWarpSize / 2 * channels ||
      problem.channels * element > INT32_MAX)
    return std::nullopt;

  const int64_t span =
      round_up(int64_t{y.kernel - 1} * x.inputs + x.kernel + kRingStep - 1, kRingStep);
  const int64_t bytes = span * kWarpSize * channels * sizeof(float);
  const int64_t resident =
      std::min<int64_t>(device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) /
                            (bytes + 2 * kStaticSharedBytes),
                        16);
  // Sliding windows are at memory speed in float32, and the general kernel is far from it.
  if (has_sliding_kernel(problem) ? element > 2 || resident < 8 : resident < 2) return std::nullopt;

  // A strip begins by adding the windows of the span before it.
  const int64_t slices = ceil_div(problem.channels, kWarpSize * channels);
  const int64_t strips = std::clamp<int64_t>(
      resident * multiprocessors() / (problem.images * slices), 1, ceil_div(2 * pixels, span));
  const int64_t strip_pixels = ceil_div(pixels, strips);
  return RingPlan{.slices = static_cast<int>(slices),
                  .strips = static_cast<int>(ceil_div(pixels, strip_pixels)),
                  .strip_pixels = static_cast<int>(strip_pixels),
                  .shared_bytes = static_cast<int>(bytes)};
}

std::optional<SubwarpPlan> plan_subwarps(const Problem& problem, const Launch& launch) {
  const Side& y = problem.y;
  const Side& x = problem.x;
  const int64_t taps = int64_t{std::min(y.kernel, y.inputs)} * std::min(x.kernel, x.inputs);
  if (y.dilation > 1 || x.dilation > 1) return std::nullopt;
  const int64_t filling_threads = 1024 * multiprocessors();
  const bool is_planar = problem.channels == 1;
  const bool is_line =
      windows_are_apart(problem) && (y.kernel == 1 || x.kernel == 1 || x.kernel >= x.inputs);
  const bool are_far_apart = x.stride >= 8 || (x.outputs < 4 && (y.stride >= 8 || y.outputs < 4));
  // Other windows gain from the general kernels' vectors, or from the rows that they share.
  const bool is_suited = is_planar ? (is_line && taps >= 7) || (are_far_apart && taps >= 32)
                                   : windows_are_apart(problem) && taps >= 16 &&
                                         2 * problem.output_count() <= filling_threads;
  if (!is_suited) return std::nullopt;

  // Enough for a subwarp's loads to be adjacent, and then more while the GPU is not full.
  int64_t lanes = 1;
  if (is_planar && are_far_apart && taps >= 16) {
    lanes = std::clamp<int64_t>(std::bit_floor<uint64_t>(taps / 24), 2, kWarpSize);
  }
  while (lanes < kWarpSize && 8 * lanes <= taps && problem.output_count() * lanes < filling_threads)
    lanes *= 2;
  if (problem.output_row() * lanes >= (1 << 30)) return std::nullopt;
  return SubwarpPlan{.lanes = static_cast<int>(lanes), .threads = general_threads(launch)};
}

// On small inputs, the second launch would cost more than it saves.
bool scatters_gradients(const Problem& problem) {
  return windows_are_apart(problem) &&
         problem.input_count() >= std::max<int64_t>(16 * problem.output_count(), 1 << 18);
}

Problem with_stacked_images(Problem problem) {
  constexpr int kShortImage = 8;
  Side& y = problem.y;
  const int64_t rows = problem.images * y.inputs;
  if (y.inputs < kShortImage && y.outputs == 1 && y.padding == 0 && y.extent() <= y.inputs &&
      rows < (1 << 28)) {
    y = {.inputs = static_cast<int32_t>(rows),
         .outputs = static_cast<int32_t>(problem.images),
         .kernel = y.kernel,
         .stride = y.inputs,
         .padding = 0,
         .dilation = y.dilation};
    problem.images = 1;
  }
  return problem;
}

GeneralMaximaPlan plan_general_maxima(const Problem& problem, bool is_all_aligned,
                                      const Launch& launch) {
  const Side& y = problem.y;
  const bool has_vecs =
      is_all_aligned && can_take_vecs(problem, kGeneralVecBytes / size_of(problem.dtype));
  // In comparisons for each window.
  const int offers = overlapping_windows(has_vecs);
  const double windows = std::min(offers, y.outputs);
  const double shared_cost =
      ((windows - 1) * y.stride + y.kernel) / windows * (problem.x.kernel + offers);
  const double separate_cost = static_cast<double>(y.kernel) * problem.x.kernel;
  // Vecs are bound by memory, and sharing needs fewer registers. It reads the rows between
  // windows too.
  const bool pays = has_vecs ? y.stride <= y.kernel : shared_cost < separate_cost;
  return {.has_vecs = has_vecs,
          .shares_rows = y.dilation == 1 && pays,
          .threads = general_threads(launch)};
}

StripPlan plan_strips(const Problem& problem, bool is_all_aligned) {
  const bool has_vecs = is_all_aligned && can_take_vecs(problem, kStripChannels);
  const int64_t channels = has_vecs ? kStripChannels : 1;
  // Long strips repeat fewer rows of windows, but their sums crowd other blocks out. On very narrow
  // images they also part a warp's stores.
  const int64_t most_rows = has_vecs ? (problem.y.stride == 1 ? 20 : 12)
                                     : std::min<int64_t>(int64_t{8} * problem.input_row(), 32);
  const int64_t filling_rows = problem.input_count() / channels / (multiprocessors() * 1024);
  return {.has_vecs = has_vecs,
          .rows = static_cast<int>(
              even_part(problem.y.inputs, std::clamp<int64_t>(filling_rows, 4, most_rows)))};
}

}  // namespace warpgather::max_pool2d
