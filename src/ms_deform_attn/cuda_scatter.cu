// The value's gradient. One atomic for each corner would be bound by the L2 cache, so a block
// sorts the samples of a tile of queries by cell, and sums in registers until the cell changes.
#include <cub/block/block_scan.cuh>

#include "common/cuda/divisor.cuh"
#include "ms_deform_attn/cuda_kernels.cuh"
#include "ms_deform_attn/cuda_samples.cuh"

namespace warpgather::ms_deform_attn {
namespace {

#ifndef X_THREADS
#define X_THREADS 256
#endif
#ifndef X_ROUND
#define X_ROUND 1024
#endif
#ifndef X_SBLOCKS
#define X_SBLOCKS 4
#endif
constexpr int kThreads = X_THREADS;
constexpr int kRoundSamples = X_ROUND;  // Sorted at once.
constexpr int kThreadSamples = kRoundSamples / kThreads;

// A block takes a slice of channels, and a group of lanes a run of sorted samples.
constexpr int kLanes = 8;
constexpr int kWidth = 4;
constexpr int kSliceChannels = kLanes * kWidth;
constexpr int kGroups = kThreads / kLanes;

// Cells are counted in a window that wraps around, so the samples' extent need not be known.
// Cells that share a bin only cost more atomics.
constexpr int kBinColumns = 64;
constexpr int kBinLines = 32;
constexpr int kBins = kBinColumns * kBinLines;

struct ScatterParams {
  Problem problem;
  LevelSource levels;
  int tile_queries;
  int band_rows;
  Divisor points;
  int block_levels;
  Divisor level_groups;
  Divisor slices;
  Divisor heads;
  Divisor tiles;
};

template <class Real>
struct alignas(16) Channels {
  Real at[kWidth];
};

template <class Real>
struct alignas(16) SortedSample {
  int32_t row;
  LineWeights<Real> weights;
};

// Followed by the tile's rows of the output's gradient, and by their queries.
template <class Real>
struct alignas(16) SortStorage {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  union {
    struct {
      alignas(16) int bins[kBins];
      typename Scan::TempStorage scan;
    };
    SortedSample<Real> samples[kRoundSamples];
  };
  uint16_t position_and_inside[kRoundSamples];
};

// With vector atomics a lane has adjacent channels. Without, adjacent lanes have, so that each
// scalar atomic of a group fills a 32-byte sector.
template <bool kVector>
__device__ __forceinline__ int channel_of(int lane, int i) {
  return kVector ? lane * kWidth + i : i * kLanes + lane;
}

// Predicated, where the compiler would branch around each atomic.
__device__ __forceinline__ void add_four_if(bool wanted, float* target, const float (&sum)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.v4.f32 [%1], {%2, %3, %4, %5}; }"
      :
      : "r"(uint32_t{wanted}), "l"(target), "f"(sum[0]), "f"(sum[1]), "f"(sum[2]), "f"(sum[3]));
#else
  // Reached only when a newer GPU runs this architecture's PTX.
  for (int i = 0; wanted && i < 4; ++i) atomicAdd(target + i, sum[i]);
#endif
}

// One lane's running sums for the four corners of the current cell.
template <class Real, bool kVector>
class CellSums {
 public:
  __device__ __forceinline__ CellSums(Real* slice, int channels_left, int row_elements, int width)
      : target_(slice + channel_of<kVector>(threadIdx.x % kLanes, 0)),
        channels_left_(channels_left - channel_of<kVector>(threadIdx.x % kLanes, 0)),
        row_bytes_(row_elements * sizeof(Real)),
        width_(width) {}

  __device__ __forceinline__ void add(const SortedSample<Real>& sample, uint32_t inside,
                                      const Channels<Real>& gradient) {
    if (sample.row != row_ || inside != inside_) move_to(sample.row, inside);
    const CornerValues<Real> factors = corner_coefficients(sample.weights);
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums_[corner].at[i] += factors.at[corner] * gradient.at[i];
    }
  }

  __device__ __forceinline__ void finish() const { flush(inside_); }

 private:
  // A step to the right keeps the right column's sums, as the new left column.
  __device__ __forceinline__ void move_to(int32_t row, uint32_t inside) {
    const bool steps_right =
        row == row_ + 1 && (inside & kLeftCorners) == (inside_ & kRightCorners) >> 1;
    flush(steps_right ? inside_ & kLeftCorners : inside_);
#pragma unroll
    for (int left = 0; left < kCorners; left += 2) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums_[left].at[i] = steps_right ? sums_[left + 1].at[i] : 0;
        sums_[left + 1].at[i] = 0;
      }
    }
    row_ = row;
    inside_ = inside;
  }

  __device__ __forceinline__ void flush(uint32_t corners) const {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      Real* target = offset_by(target_, corner_row(row_, width_, corner), row_bytes_);
      const Real(&sum)[kWidth] = sums_[corner].at;
      bool wanted = (corners & (1 << corner)) != 0;
#ifdef X_NO_ATOMICS
      wanted = wanted && sum[0] == 12345.678f;
#endif
      if constexpr (kVector) {
        add_four_if(wanted, target, sum);
      } else if (wanted) {
        __builtin_assume(__isGlobal(target));
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const int channel = channel_of<kVector>(0, i);
          if (channel < channels_left_) atomicAdd(target + channel, sum[i]);
        }
      }
    }
  }

  Real* target_;
  int channels_left_;
  int row_bytes_;
  int width_;
  int32_t row_ = 0;
  uint32_t inside_ = 0;
  Channels<Real> sums_[kCorners] = {};
};

template <class T, bool kVector>
__device__ __forceinline__ Channels<RealFor<T>> read_channels(const T* slice, int channels_left) {
  const int lane = threadIdx.x % kLanes;
  Channels<RealFor<T>> channels{};
  if constexpr (kVector) {
    if (lane * kWidth >= channels_left) return channels;
    const auto packet = Packet<T, kWidth>::read(slice + lane * kWidth);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) channels.at[i] = packet[i];
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int channel = channel_of<kVector>(lane, i);
      if (channel < channels_left) channels.at[i] = Packet<T, 1>::read(slice + channel)[0];
    }
  }
  return channels;
}

// Turns the bins' counts into their first places, and returns the total.
template <class Real>
__device__ __forceinline__ int scan_bins(SortStorage<Real>& storage) {
  struct alignas(16) Counts {
    int at[kBins / kThreads];
  };
  Counts& own = reinterpret_cast<Counts*>(storage.bins)[threadIdx.x];
  Counts counts = own;
  int total;
  typename SortStorage<Real>::Scan(storage.scan).ExclusiveSum(counts.at, counts.at, total);
  own = counts;
  return total;
}

// A counting sort of the block's samples by cell, line by line. Drops the skipped ones, and returns
// how many are left. `positions` says which query of the tile each sample belongs to.
template <class Real>
__device__ __forceinline__ int sort_by_cell(const Sample<Real> (&samples)[kThreadSamples],
                                            const int (&positions)[kThreadSamples],
                                            const Level& level, SortStorage<Real>& storage) {
  for (int i = threadIdx.x; i < kBins / 4; i += kThreads) {
    reinterpret_cast<int4*>(storage.bins)[i] = int4{};
  }
  __syncthreads();
  Cell<Real> cells[kThreadSamples];
  int bins[kThreadSamples];
  int places[kThreadSamples];
#pragma unroll
  for (int i = 0; i < kThreadSamples; ++i) {
    cells[i] = samples[i].cell_on(level);
    bins[i] = (cells[i].y + 1u) % kBinLines * kBinColumns + (cells[i].x + 1u) % kBinColumns;
    places[i] = cells[i].inside != 0 ? atomicAdd(&storage.bins[bins[i]], 1) : 0;
  }
  __syncthreads();
  const int count = scan_bins(storage);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kThreadSamples; ++i) places[i] += storage.bins[bins[i]];
  __syncthreads();  // The sorted samples overwrite the bins.
#pragma unroll
  for (int i = 0; i < kThreadSamples; ++i) {
    if (cells[i].inside == 0) continue;
    storage.samples[places[i]] = {cells[i].row, line_weights(cells[i].fx, cells[i].fy, samples[i].weight)};
    storage.position_and_inside[places[i]] = positions[i] << kCorners | cells[i].inside;
  }
  __syncthreads();
  return count;
}

template <class Real, bool kVector>
__global__ __launch_bounds__(kThreads, sizeof(Real) == 4 ? X_SBLOCKS : 1) void scatter_kernel(
    const __grid_constant__ ScatterParams params, const void* grad_output, Real* sums) {
  const Problem& problem = params.problem;
  extern __shared__ uint4 shared[];
  auto& storage = *reinterpret_cast<SortStorage<Real>*>(shared);
  auto* gradients = reinterpret_cast<Channels<Real>*>(&storage + 1);
  auto* queries = reinterpret_cast<int*>(gradients + params.tile_queries * kLanes);

  int image = blockIdx.x;
  const int first_level = params.level_groups.take_remainder(image) * params.block_levels;
  const int first_channel = params.slices.take_remainder(image) * kSliceChannels;
  const int first_position = params.tiles.take_remainder(image) * params.tile_queries;
  const int head = params.heads.take_remainder(image);
  const int tile_queries = min(params.tile_queries, problem.queries - first_position);
  const int channels_left = problem.channels - first_channel;

  const Level* levels = stage_levels(params.levels);
  for (int i = threadIdx.x; i < tile_queries; i += kThreads) {
    queries[i] = params.band_rows == 0 ? first_position + i
                                       : query_in_band_order(first_position + i, params.band_rows,
                                                             problem.queries, levels, problem.levels);
  }
  __syncthreads();

  const int row_elements = problem.heads * problem.channels;
  Real* target = sums + int64_t{image} * problem.pixels * row_elements + head * problem.channels +
                 first_channel;
  const int tile_samples = tile_queries * problem.points;
  const int last_level = min(first_level + params.block_levels, problem.levels);
  for (int level_index = first_level; level_index < last_level; ++level_index)
  for (int first = 0; first < tile_samples; first += kRoundSamples) {
    const Level level = levels[level_index];
    Sample<Real> samples[kThreadSamples];
    int positions[kThreadSamples];
#pragma unroll
    for (int i = 0; i < kThreadSamples; ++i) {
      positions[i] = first + i * kThreads + threadIdx.x;
      const int point = params.points.take_remainder(positions[i]);
      if (positions[i] >= tile_queries) continue;
      const int64_t row = problem.row(image, queries[positions[i]], head);
      samples[i] =
          read_sample<Real>(problem, row * problem.samples + level_index * problem.points + point);
#ifdef X_SPF
      if (point == 0 && level_index + 1 < last_level) {
        const int64_t next = row * problem.samples + (level_index + 1) * problem.points;
        asm volatile("prefetch.global.L2 [%0];" :: "l"((const float2*)problem.locations + next));
        asm volatile("prefetch.global.L2 [%0];" :: "l"((const float*)problem.weights + next));
      }
#endif
    }
    if (first == 0 && level_index == first_level) {
      with_stored_type<Real>(problem.value_dtype, [&]<class T>() {
#pragma unroll 8
        for (int position = threadIdx.x / kLanes; position < tile_queries; position += kGroups) {
          const int64_t row = problem.row(image, queries[position], head);
          gradients[position * kLanes + threadIdx.x % kLanes] = read_channels<T, kVector>(
              static_cast<const T*>(grad_output) + row * problem.channels + first_channel,
              channels_left);
        }
      });
    } else {
      __syncthreads();  // The round before is done with the storage.
    }
    const int count = sort_by_cell(samples, positions, level, storage);

    // An odd length puts the groups of a warp in different banks.
    const int run = (count + kGroups - 1) / kGroups | 1;
    const int begin = threadIdx.x / kLanes * run;
    const bool has_channels = channel_of<kVector>(threadIdx.x % kLanes, 0) < channels_left;
    const int end = has_channels ? min(begin + run, count) : 0;
    CellSums<Real, kVector> cell(target, channels_left, row_elements, level.width);
    for (int i = begin; i < end; ++i) {
      const uint32_t tag = storage.position_and_inside[i];
      cell.add(storage.samples[i], tag % (1 << kCorners),
               gradients[(tag >> kCorners) * kLanes + threadIdx.x % kLanes]);
    }
    cell.finish();
  }
}

template <class Real, bool kVector>
void launch_scatter_as(const Launch& launch, const ScatterShape& shape, const void* grad_output,
                       void* sums) {
  const Problem& problem = launch.problem;
  const ScatterParams params{.problem = problem,
                             .levels = launch.levels,
                             .tile_queries = shape.tile_queries,
                             .band_rows = shape.band_rows,
                             .points = Divisor(problem.points),
                             .block_levels = shape.block_levels,
.level_groups = Divisor(ceil_div(problem.levels, shape.block_levels)),
                             .slices = Divisor(ceil_div(problem.channels, kSliceChannels)),
                             .heads = Divisor(problem.heads),
                             .tiles = Divisor(ceil_div(problem.queries, shape.tile_queries))};
  const unsigned blocks =
      checked_grid(kCheck, int64_t{problem.batch} * params.tiles.value() * problem.heads *
                               params.slices.value() * params.level_groups.value());
  const auto shared_bytes = [](int tile_queries) {
    return static_cast<int>(sizeof(SortStorage<Real>) +
                            tile_queries * (kLanes * sizeof(Channels<Real>) + sizeof(int)));
  };
  // Always the most that any shape needs: another thread may be about to launch a larger one.
  check_cuda(cudaFuncSetAttribute(scatter_kernel<Real, kVector>,
                                  cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shared_bytes(max_scatter_tile(sizeof(Real)))));
  scatter_kernel<Real, kVector><<<blocks, kThreads, shared_bytes(shape.tile_queries), launch.stream>>>(
      params, grad_output, static_cast<Real*>(sums));
  check_launch();
}

}  // namespace

void launch_scatter(const Launch& launch, const ScatterShape& shape, const void* grad_output,
                    void* sums) {
  const Problem& problem = launch.problem;
  if (problem.value_dtype == DType::float64) {
    return launch_scatter_as<double, false>(launch, shape, grad_output, sums);
  }
  const bool has_vector_atomics = device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  if (has_vector_atomics && problem.channels % kWidth == 0 && is_aligned(sums, kPacketBytes) &&
      is_aligned(grad_output, kWidth * size_of(problem.value_dtype))) {
    return launch_scatter_as<float, true>(launch, shape, grad_output, sums);
  }
  launch_scatter_as<float, false>(launch, shape, grad_output, sums);
}

}  // namespace warpgather::ms_deform_attn
