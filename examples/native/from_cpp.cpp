// Deformable attention through the C++ interface: on the CPU, and on a GPU if there is one. It
// exits with 1 if the result is wrong.
#include <warpgather/ms_deform_attn.h>

#include <array>
#include <cstdio>
#include <thread>
#include <vector>

#include "device.h"

namespace {

namespace wg = warpgather;
using Sizes = std::vector<int64_t>;

// One map of 2 x 2 pixels with one channel, and one query with two points.
struct Numbers {
  float value[4] = {10, 20, 30, 40};
  float locations[4] = {0.5, 0.5, 0.75, 0.25};  // The middle, and the top right pixel.
  float weights[2] = {2, 0.5};
  float output = 0;
};
constexpr float kWanted = 2 * (10 + 20 + 30 + 40) / 4.0 + 0.5 * 20;

// A view borrows its sizes and strides.
class Dense {
 public:
  explicit Dense(Sizes sizes) : sizes_(std::move(sizes)), strides_(sizes_.size(), 1) {
    for (size_t axis = sizes_.size() - 1; axis > 0; --axis) {
      strides_[axis - 1] = strides_[axis] * sizes_[axis];
    }
  }

  wg::TensorView view(const void* data, wg::DType dtype, wg::Device device) const {
    return {data, dtype, device, sizes_, strides_};
  }

 private:
  Sizes sizes_;
  Sizes strides_;
};

template <class Context>
void try_on(device where, const Context& context) {
  Numbers numbers;
  auto* there = static_cast<Numbers*>(allocate(where, sizeof numbers));
  transfer(where, there, &numbers, sizeof numbers);

  const wg::Device host;
  const wg::Device place = where.is_gpu ? wg::Device{0} : host;
  const std::array<int64_t, 2> map_shape{2, 2};
  const Dense value({1, 4, 1, 1});
  const Dense shapes({1, 2});
  const Dense locations({1, 1, 1, 1, 2, 2});
  const Dense weights({1, 1, 1, 1, 2});
  const wg::ms_deform_attn::Inputs inputs{
      .value = value.view(there->value, wg::DType::float32, place),
      .spatial_shapes = shapes.view(map_shape.data(), wg::DType::int64, host),
      .level_start_index = std::nullopt,
      .locations = locations.view(there->locations, wg::DType::float32, place),
      .weights = weights.view(there->weights, wg::DType::float32, place)};

  const size_t bytes = wg::ms_deform_attn::forward_workspace_bytes(inputs, context);
  auto* workspace = static_cast<std::byte*>(allocate(where, bytes));
  wg::ms_deform_attn::forward(inputs, &there->output, {workspace, bytes}, context);

  transfer(where, &numbers, there, sizeof numbers);
  release(where, workspace);
  release(where, there);
  require(numbers.output == kWanted, "the output is wrong");
  std::printf("%s: ms_deform_attn is right\n", where.is_gpu ? "cuda" : "cpu");
}

// A real program would lend its pool.
void on_new_threads(int count, const std::function<void(int)>& task) {
  std::vector<std::jthread> threads(count);
  for (int index = 0; index < count; ++index) threads[index] = std::jthread(task, index);
}

}  // namespace

int main(int argc, char** argv) try {
  try_on(device{}, wg::CpuContext{.threads = 4, .parallel_for = on_new_threads});
  if (device gpu{}; open_gpu(&gpu, argc, argv)) {
#ifdef WITH_CUDA
    try_on(gpu, wg::CudaContext{.stream = gpu.stream});
#endif
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
