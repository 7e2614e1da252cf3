// The forward pass for any window, layout and dtype. A thread takes a few windows of one column.
// They have the same taps across, so one loop serves several rows, whose loads are in flight
// together.
#include "cuda/launch.cuh"
#include "max_pool2d/cuda/argmax.cuh"
#include "max_pool2d/cuda/cover.cuh"

namespace warpgather::max_pool2d {
namespace {

constexpr int kRowsAtOnce = 4;

template <class T, class Found>
class Column {
 public:
  __device__ __forceinline__ Column(const Problem& problem, const ForwardData& data, Place place)
      : problem_(problem), data_(data), taps_(problem.x.taps(place.x)) {
    const int channel = place.vec * Found::kElements;
    const int left = problem.x.start(place.x) + taps_.first * problem.x.dilation;
    input_ = static_cast<const T*>(data.input) + channel + int64_t{left} * problem.channels;
    first_output_ = place.x * problem.channels + channel;
  }

  // Dilation can leave it no tap inside the input.
  __device__ __forceinline__ bool is_empty() const { return taps_.size() <= 0; }

  // What a window holds before its first row.
  __device__ __forceinline__ Found lowest(int row_tap) const {
    return Found::lowest(row_tap << problem_.column_bits | taps_.first);
  }

  __device__ __forceinline__ Found in_row(const Found& across, int row_tap) const {
    return across.moved_by(row_tap << problem_.column_bits);
  }

  // Rows count through all images.
  __device__ __forceinline__ void maxima_across(const int64_t (&rows)[kRowsAtOnce],
                                                Found (&maxima)[kRowsAtOnce]) const {
    const T* pixels[kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) {
      pixels[row] = input_ + rows[row] * problem_.input_row();
      maxima[row] = Found::read(pixels[row], taps_.first);
    }
    const uint32_t step = static_cast<uint32_t>(problem_.x.dilation) * problem_.channels;
    uint32_t offset = step;
#pragma unroll(Found::kElements == 1 ? 2 : 1)
    for (int tap = taps_.first + 1; tap < taps_.last; ++tap, offset += step) {
#pragma unroll
      for (int row = 0; row < kRowsAtOnce; ++row) {
        maxima[row] = maxima[row].then(Found::read(pixels[row] + offset, tap));
      }
    }
  }

  __device__ __forceinline__ void write(int64_t image, int y, const Found& found) const {
    const int64_t index = (image * problem_.y.outputs + y) * problem_.output_row() + first_output_;
    if constexpr (Found::kElements == 1) {
      found.write(problem_, data_, index);
    } else {
      found.write(static_cast<T*>(data_.output) + index,
                  static_cast<uint8_t*>(data_.positions) + index);
    }
  }

 private:
  const Problem& problem_;
  const ForwardData& data_;
  Range taps_;
  const T* input_;
  int first_output_;
};

// Each window reads its own rows. One that runs out of them repeats its last, which changes
// nothing.
template <class T, class Found>
__global__ void __launch_bounds__(kMostThreads, 1)
    separate_maxima(const Problem problem, const ForwardData data, const Rows rows) {
  const Place place = rows.place(blockIdx.x * blockDim.x + threadIdx.x);
  if (place.row >= (rows.count + kRowsAtOnce - 1) / kRowsAtOnce) return;
  const Column<T, Found> column(problem, data, place);
  const Side& y = problem.y;

  ImageRow windows[kRowsAtOnce];
  Range taps[kRowsAtOnce];
  Found best[kRowsAtOnce];
  int most_taps = 0;
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) {
    windows[i] = rows[min(place.row * kRowsAtOnce + i, rows.count - 1)];
    taps[i] = y.taps(windows[i].y);
    best[i] = column.lowest(taps[i].first);
    if (!column.is_empty()) most_taps = max(most_taps, taps[i].size());
  }
#pragma unroll 1
  for (int step = 0; step < most_taps; ++step) {
    const auto tap = [&](int i) { return min(taps[i].first + step, taps[i].last - 1); };
    int64_t input_rows[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      input_rows[i] = windows[i].image * y.inputs +
                      clamped(y.start(windows[i].y) + tap(i) * y.dilation, {0, y.inputs});
    }
    Found maxima[kRowsAtOnce];
    column.maxima_across(input_rows, maxima);
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) best[i] = best[i].then(column.in_row(maxima[i], tap(i)));
  }
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const bool is_empty = column.is_empty() || taps[i].size() <= 0;
    column.write(windows[i].image, windows[i].y, is_empty ? Found::lowest(0) : best[i]);
  }
}

// For windows whose rows are not dilated: the maximum across a row is taken once, and offered to
// each window that covers the row.
template <class T, class Found>
__global__ void __launch_bounds__(kMostThreads, 1)
    overlapping_maxima(const Problem problem, const ForwardData data, const Rows strips) {
  constexpr int kWindows = overlapping_windows(Found::kElements > 1);
  const Place place = strips.place(blockIdx.x * blockDim.x + threadIdx.x);
  if (place.row >= strips.count) return;
  const Column<T, Found> column(problem, data, place);
  const Side& y = problem.y;
  const auto [image, strip] = strips[place.row];
  const auto window = [&, strip = strip](int i) {
    return min(strip * kWindows + i, y.outputs - 1);
  };

  int tops[kWindows];
  Found best[kWindows];
#pragma unroll
  for (int i = 0; i < kWindows; ++i) {
    tops[i] = y.start(window(i));
    best[i] = column.is_empty() ? Found::lowest(0) : column.lowest(max(-tops[i], 0));
  }
  const int bottom = column.is_empty() ? 0 : min(tops[kWindows - 1] + y.kernel, y.inputs);
#pragma unroll 1
  for (int first = max(tops[0], 0); first < bottom; first += kRowsAtOnce) {
    int64_t input_rows[kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) {
      input_rows[row] = image * y.inputs + min(first + row, bottom - 1);
    }
    Found maxima[kRowsAtOnce];
    column.maxima_across(input_rows, maxima);
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) {
#pragma unroll
      for (int i = 0; i < kWindows; ++i) {
        const uint32_t tap = min(first + row, bottom - 1) - tops[i];
        if (tap < y.kernel) best[i] = best[i].then(column.in_row(maxima[row], tap));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kWindows; ++i) column.write(image, window(i), best[i]);
}

template <class T, class Found>
void launch(const Problem& problem, const ForwardData& data, const GeneralMaximaPlan& plan,
            cudaStream_t stream) {
  const int strip_windows = plan.shares_rows ? overlapping_windows(plan.has_vecs) : 1;
  const auto kernel = plan.shares_rows ? overlapping_maxima<T, Found> : separate_maxima<T, Found>;
  cover(problem.images, ceil_div(problem.y.outputs, strip_windows), problem.x.outputs,
        problem.channels / Found::kElements, [&](const Rows& rows) {
          const int64_t threads =
              ceil_div(rows.count, plan.shares_rows ? 1 : kRowsAtOnce) * rows.row_vecs();
          launch_kernel(kernel, Grid(ceil_div(threads, plan.threads), plan.threads, 0, stream),
                        problem, data, rows);
        });
}

}  // namespace

void launch_general(const Problem& problem, const ForwardData& data, const GeneralMaximaPlan& plan,
                    cudaStream_t stream) {
  if (!plan.has_vecs) {
    return dispatch_float(problem.dtype,
                          [&]<class T>() { launch<T, Argmax<T>>(problem, data, plan, stream); });
  }
  dispatch_computed_in<float>(problem.dtype, [&]<class T>() {
    constexpr int kWords = kGeneralVecBytes / 4;
    data.positions == nullptr ? launch<T, ArgmaxVec<T, kWords, false>>(problem, data, plan, stream)
                              : launch<T, ArgmaxVec<T, kWords, true>>(problem, data, plan, stream);
  });
}

}  // namespace warpgather::max_pool2d
