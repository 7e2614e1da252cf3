// Sums the sorted records, and writes each row of the target once.
//
// Work:     a warp owns 16 rows of a table, and a slice of 32 channels. Its four groups of eight
//           lanes each add one term of the same row in a step.
// Shared:   the levels; each warp's 16 rows of sums.
// Schedule: for each level and chunk, lanes look up the rows' runs of records (see term_list.cuh).
//           The source rows of 32 terms are then in flight together, and the next terms are fetched
//           while those are added.
// Limit:    L1 bandwidth, since a source row is read once for each corner.
#include "sampling/cuda/sorted_scatter/row_sums.cuh"

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "sampling/cuda/slice.cuh"
#include "sampling/cuda/sorted_scatter/term_list.cuh"

namespace warpgather::sorted_scatter {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = kWarpSize / 2;
// In a step, each group of lanes adds one term of the same row.
constexpr int kGroups = kWarpSize / kSliceLanes;
constexpr int kSteps = kWarpSize / kGroups;
static_assert(kGroups == kLaneChannels);

struct RowSumsParams {
  Partition partition;
  // Tables whose blocks alternate, so that a pixel's heads are written together.
  Divisor interleaved;
  Divisor table_blocks;
  Divisor slices;
  int rounds;  // Times that a warp takes new rows.
};

#if __CUDA_ARCH__ == 750
constexpr int kMostBlocks = 1024 / kThreads;
#else
constexpr int kMostBlocks = 5;
#endif
// As many as fit without spilling registers in the inner loop.
template <class T, bool kVector>
constexpr int kBlocksPerSm = !kVector         ? 1
                             : sizeof(T) == 2 ? kMostBlocks
                                              : 4;

// One lane's view of the source's slice, in one table.
template <class T>
struct SourceSlice {
  const std::byte* first;  // The lane's first channel, in row 0.
  int channels;
  uint32_t row_bytes;
};

// A lane's channels of one source row, not yet widened. Zeros for a negative row.
template <class T, bool kVector>
class LanePart {
 public:
  __device__ __forceinline__ void read(const SourceSlice<T>& slice, int row) {
#pragma unroll
    for (int i = 0; i < kLaneChannels / kWidth; ++i) {
      const bool exists = row >= 0 && slice_channel<kVector>(i) < slice.channels;
      vecs_[i] =
          load_row<RowVec>(slice.first, row, slice.row_bytes, exists, i * kSliceLanes * sizeof(T));
    }
  }

  __device__ __forceinline__ RealFor<T> operator[](int i) const {
    return vecs_[i / kWidth][i % kWidth];
  }

 private:
  static constexpr int kWidth = kVector ? kLaneChannels : 1;
  using RowVec = Vec<T, kWidth>;

  RowVec vecs_[kLaneChannels / kWidth];
};

// Adds up the groups' sums. Group i is left with the i-th channel of each of its lanes.
template <class Real>
__device__ __forceinline__ Real sum_over_groups(const Vec4<Real>& sums) {
  return reduce_scatter(reduce_scatter(sums.at[0], sums.at[2], 2 * kSliceLanes),
                        reduce_scatter(sums.at[1], sums.at[3], 2 * kSliceLanes), kSliceLanes);
}

// `rows` is [kWarpRows, kSliceChannels].
template <bool kVector, class T, class Real>
__device__ __forceinline__ void add_runs(Real* rows, const Record<Real>* records, const Run& run,
                                         const SourceSlice<T>& source) {
  if (!__any_sync(kWholeWarp, run.length() > 0)) return;
  // Each row gets whole steps.
  const int row_terms = run.length() + __shfl_up_sync(kWholeWarp, run.length(), 1);
  const TermList<Real> terms(records, run, threadIdx.x % 2 == 1 ? -row_terms & (kGroups - 1) : 0);
  // A group holds the terms that it adds, one step's in each lane.
  const int group = threadIdx.x % kWarpSize / kSliceLanes;
  const int place = threadIdx.x % kSliceLanes * kGroups + group;
  Real* channel = rows + slice_channel<kVector>(group);
  auto term = terms.at(place);
  Vec4<Real> sums{};
  for (int first = 0; first < terms.size; first += kWarpSize) {
    LanePart<T, kVector> parts[kSteps];
    const int own_source = term.source();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      parts[step].read(source, __shfl_sync(kWholeWarp, own_source, step, kSliceLanes));
    }
    const Real own_factor = term.factor();
    const int own_row = term.run / 2 * kSliceChannels;
    const uint32_t last_steps = __ballot_sync(kWholeWarp, term.ends_lines) >> (kWarpSize - kSteps);
    __syncwarp();
    if (first + kWarpSize < terms.size) term = terms.at(first + kWarpSize + place);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Real factor = __shfl_sync(kWholeWarp, own_factor, step, kSliceLanes);
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) sums.at[i] += factor * parts[step][i];
      if ((last_steps >> step & 1) != 0) {
        channel[__shfl_sync(kWholeWarp, own_row, step, kSliceLanes)] += sum_over_groups(sums);
        sums = {};
      }
    }
  }
}

// A row is on one level unless levels overlap, so the lanes go through theirs side by side.
template <bool kVector, class T, class Real>
__device__ __forceinline__ void sum_rows(Real* rows, const Partition& partition, int table,
                                         const LevelFinder& levels, int row,
                                         const SourceSlice<T>& source) {
  const Plan& plan = partition.plan;
  const Sizes& sizes = plan.sizes;
  const auto* records = static_cast<const Record<Real>*>(partition.records) +
                        int64_t{table} * sizes.levels * sizes.level_samples;
  for (int index = levels.first_of(row);; index = levels.next_of(row, index)) {
    const bool has_level = index < sizes.levels;
    if (!__any_sync(kWholeWarp, has_level)) return;
    const RunFinder finder(partition, levels.in_order, table, index,
                           has_level ? levels.levels[index] : Level{.width = 1}, row);
    for (int chunk = 0; chunk < plan.chunks; ++chunk) {
      Run run = has_level ? finder.in_chunk(chunk) : Run{};
      // Then a row is a corner only of its own cell: the second on its own line.
      if (sizes.taps == 1) run.begin = threadIdx.x % 2 == 0 ? run.end : run.middle;
      add_runs<kVector>(rows, records, run, source);
    }
  }
}

template <class T, bool kVector>
__global__ __launch_bounds__(kThreads, kBlocksPerSm<T, kVector>) void row_sums_kernel(
    const __grid_constant__ RowSumsParams params, const T* source, T* target) {
  using Real = RealFor<T>;
  __shared__ Vec4<Real> block_rows[kWarps][kWarpRows * kSliceLanes];
  Vec4<Real>* rows = block_rows[threadIdx.x / kWarpSize];
  const Partition& partition = params.partition;
  const Sizes& sizes = partition.plan.sizes;
  const int lane = threadIdx.x % kWarpSize;

  int rest = blockIdx.x;
  const int inner = params.interleaved.take_remainder(rest);
  const int first_channel = params.slices.take_remainder(rest) * kSliceChannels;
  const int block = params.table_blocks.take_remainder(rest);
  const int table_index = rest * params.interleaved.value() + inner;
  const Partition::Table table = partition.table(table_index);

  const int row_elements = sizes.heads * sizes.channels;
  const int head_channel = table.head * sizes.channels + first_channel;
  const int channels = min(sizes.channels - first_channel, kSliceChannels);
  source += table.image * sizes.sources * row_elements + head_channel;
  const SourceSlice<T> slice{reinterpret_cast<const std::byte*>(source + slice_channel<kVector>(0)),
                             channels, static_cast<uint32_t>(row_elements * sizeof(T))};
  // In the table of sums a lane has adjacent channels.
  const int channel = lane % kSliceLanes * kLaneChannels;
  target += table.image * sizes.rows * row_elements + head_channel + channel;
  const LevelFinder levels(stage_levels_or_exit(partition.levels), sizes.levels);

  const int warps = params.table_blocks.value() * kWarps * params.rounds;
  for (int round = 0; round < params.rounds; ++round) {
    // A warp's rows are spread over the table, so that all get a share of the crowded levels. Those
    // tend to come last in it, and are started first.
    const int warp =
        (round * params.table_blocks.value() + block) * kWarps + threadIdx.x / kWarpSize;
    const auto row_in = [&](int slot) { return (slot + 1) * warps - 1 - warp; };
#pragma unroll
    for (int slot = 0; slot < kWarpRows; slot += kGroups) rows[slot * kSliceLanes + lane] = {};
    __syncwarp();
    sum_rows<kVector>(rows->at, partition, table_index, levels, row_in(lane / 2), slice);
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < kWarpRows; slot += kGroups) {
      const int row = row_in(slot + lane / kSliceLanes);
      if (row >= sizes.rows || channel >= channels) continue;
      const Vec4<Real> sums = rows[slot * kSliceLanes + lane];
      T* first = offset_by(target, row, slice.row_bytes);
      if constexpr (kVector) {
        Vec<T, kLaneChannels>::write(first, sums.at);
      } else {
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) {
          if (channel + i < channels) first[i] = narrow<T>(sums.at[i]);
        }
      }
    }
  }
}

}  // namespace

void launch_row_sums(const Checker& check, const Partition& partition, const void* source,
                     void* target, cudaStream_t stream) {
  const Sizes& sizes = partition.plan.sizes;
  // Where most rows get nothing, a block's start costs as much as its work.
  const int rounds = sizes.levels * sizes.level_samples < sizes.rows ? 2 : 1;
  const RowSumsParams params{
      .partition = partition,
      .interleaved = Divisor(partition.tables % sizes.heads == 0 ? sizes.heads : 1),
      .table_blocks = Divisor(ceil_div(sizes.rows, kWarps * kWarpRows * rounds)),
      .slices = Divisor(ceil_div(sizes.channels, kSliceChannels)),
      .rounds = rounds};
  const unsigned blocks = checked_grid(
      check, int64_t{partition.tables} * params.table_blocks.value() * params.slices.value());
  dispatch_float(sizes.dtype, [&]<class T>() {
    auto kernel = row_sums_kernel<T, false>;
    if constexpr (constexpr int kBytes = kLaneChannels * sizeof(T); kBytes <= kVecBytes) {
      if (sizes.channels % kLaneChannels == 0 && is_aligned(source, kBytes) &&
          is_aligned(target, kBytes)) {
        kernel = row_sums_kernel<T, true>;
      }
    }
    launch_kernel(kernel, Grid(blocks, kThreads, 0, stream), params, static_cast<const T*>(source),
                  static_cast<T*>(target));
  });
}

}  // namespace warpgather::sorted_scatter
