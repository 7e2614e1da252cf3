// A warp owns 16 rows of a table and a slice of their channels, one for each lane.
//
// A row is a corner of two cells on each of two lines, so its records are two runs, and each lane
// looks up one run. The warp then goes through all 32 runs as one list of terms, so that its time
// follows their total length and not the longest.
#include "common/cuda/sorted_scatter/row_sums.cuh"

#include <cstdlib>

#include "common/cuda/packet.cuh"

namespace warpgather::sorted_scatter {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpRows = kWarpSize / 2;
constexpr int kPacketChannels = 4;

struct RowSumsParams {
  Turn turn;
  Divisor interleaved;
  Divisor table_blocks;
  Divisor slices;
  int rounds;
  int adjacent_log2;
  bool writes_packets;
};

// Moves to or from shared memory in one instruction.
template <class T, int kCount>
struct alignas(smaller<size_t>(kCount * sizeof(T), kPacketBytes)) Several {
  T at[kCount];
};

template <class T>
__device__ __forceinline__ Several<T, 4>& four_at(T* first) {
  return *reinterpret_cast<Several<T, 4>*>(first);
}

// A warp's shared memory.
template <class Real>
struct alignas(16) WarpSums {
  static constexpr int kSpare = kWarpRows * kWarpSize;  // A row for the terms that pad a list.

  Real rows[kSpare + kWarpSize];
  // The terms that are being added.
  uint32_t sources[kWarpSize];
  int32_t targets[kWarpSize];  // In bytes from `rows`.
  Real factors[kWarpSize];
};

// The records that a row takes from one line of cells: as their right corner, and then their left.
struct Run {
  int begin = 0;
  int middle = 0;
  int end = 0;
};

template <class Offset>
__device__ __forceinline__ Run read_run(const void* offsets, int64_t index, int first_record) {
  const Offset* at = static_cast<const Offset*>(offsets) + index;
  return {first_record + __ldg(at), first_record + __ldg(at + 1), first_record + __ldg(at + 2)};
}

// The warp's runs, end to end. Even lanes have the line above their row, odd lanes its own.
template <class Real>
class TermList {
 public:
  struct Term {
    Record<Real> record;
    bool is_right;
    int run;  // kWarpSize past the end.

    __device__ __forceinline__ Real factor() const {
      const LineWeights<Real>& weights = record.weights;
      return (run % 2 == 0 ? weights.bottom : weights.top) *
             (is_right ? weights.fx : 1 - weights.fx);
    }
  };

  __device__ __forceinline__ TermList(const Record<Real>* records, const Run& run)
      : records_(records), end_(run.end - run.begin) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kWholeWarp, end_, distance);
      if (threadIdx.x % kWarpSize >= distance) end_ += before;
    }
    to_record_ = run.end - end_;
    middle_ = run.middle;
    size = __shfl_sync(kWholeWarp, end_, kWarpSize - 1);
  }

  // Called by the whole warp. Past the end it repeats the last record.
  __device__ __forceinline__ Term at(int place) const {
    const int held = min(place, size - 1);
    int lane = 0;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      lane += __shfl_sync(kWholeWarp, end_, lane + step - 1) <= held ? step : 0;
    }
    const int record = held + __shfl_sync(kWholeWarp, to_record_, lane);
    return {.record = records_[record],
            .is_right = record < __shfl_sync(kWholeWarp, middle_, lane),
            .run = place < size ? lane : kWarpSize};
  }

  int size;

 private:
  const Record<Real>* records_;
  int end_;  // Of this lane's run, in the list.
  int to_record_;
  int middle_;
};

// `channel` is this lane's in source row 0.
template <int kLoadsInFlight, class T, class Real>
__device__ __forceinline__ void add_runs(WarpSums<Real>& sums, const Record<Real>* records,
                                         const Run& run, const T* channel, uint32_t source_bytes) {
  if (!__any_sync(kWholeWarp, run.end > run.begin)) return;
  const TermList<Real> terms(records, run);
  const int lane = threadIdx.x % kWarpSize;
  const auto sum_at = [&](int target) -> Real& {
    return *reinterpret_cast<Real*>(reinterpret_cast<std::byte*>(sums.rows + lane) + target);
  };
  auto term = terms.at(lane);
  int target = sums.kSpare * sizeof(Real);
  Real sum = 0;
  for (int first = 0; first < terms.size; first += kWarpSize) {
    __syncwarp();
    sums.sources[lane] = term.record.source;
    sums.targets[lane] = term.run / 2 * kWarpSize * sizeof(Real);
    sums.factors[lane] = term.factor();
    __syncwarp();
    if (first + kWarpSize < terms.size) term = terms.at(first + kWarpSize + lane);
#pragma unroll
    for (int batch = 0; batch < kWarpSize; batch += kLoadsInFlight) {
      if (first + batch >= terms.size) break;
      // Plain loads before a barrier. The compiler holds read-only ones back until few are in
      // flight.
      T loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const uint64_t bytes = uint64_t{sums.sources[batch + i]} * source_bytes;
        loaded[i] =
            *reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(channel) + bytes);
      }
      __syncwarp();
#pragma unroll
      for (int four = 0; four < kLoadsInFlight; four += 4) {
        const auto targets = four_at(sums.targets + batch + four);
        const auto factors = four_at(sums.factors + batch + four);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (targets.at[i] != target) {
            sum_at(target) = sum;
            sum = sum_at(targets.at[i]);
          }
          target = targets.at[i];
          sum += factors.at[i] * widen(loaded[four + i]);
        }
      }
    }
  }
  sum_at(target) = sum;
}

// A row is on one level unless levels overlap, so the lanes go through theirs side by side.
template <int kLoadsInFlight, class T, class Real>
__device__ __forceinline__ void sum_rows(WarpSums<Real>& sums, const Turn& turn, int table,
                                         const Level* levels, int row, const T* channel) {
  const Plan& plan = turn.plan;
  const Sizes& sizes = plan.sizes;
  const auto* records = static_cast<const Record<Real>*>(turn.records) +
                        int64_t{table} * sizes.levels * sizes.level_samples;
  for (int index = 0;; ++index) {
    Level level{};
#pragma unroll 1
    for (; index < sizes.levels; ++index) {
      level = levels[index];
      if (row >= level.start && row - level.start < level.height * level.width) break;
    }
    const bool has_level = index < sizes.levels;
    if (!__any_sync(kWholeWarp, has_level)) return;
    const uint32_t pixel = row - level.start;
    const uint32_t y = has_level ? pixel / level.width : 0;
    int64_t offset = int64_t{(table * sizes.levels + index) * plan.chunks} * plan.chunk_offsets +
                     cell_number(pixel - y * level.width - 1, y + threadIdx.x % 2 - 1, level);
    for (int chunk = 0; chunk < plan.chunks; ++chunk, offset += plan.chunk_offsets) {
      Run run;
      if (has_level) {
        const int first_record = index * sizes.level_samples + chunk * plan.chunk_samples;
        run = plan.sort == Sort::global ? read_run<int32_t>(turn.offsets, offset, first_record)
                                        : read_run<uint16_t>(turn.offsets, offset, first_record);
      }
      add_runs<kLoadsInFlight>(sums, records, run, channel,
                               sizes.heads * sizes.channels * sizeof(T));
    }
  }
}

template <class T, int kLoads, int kBlocks>
__global__ __launch_bounds__(kWarps* kWarpSize, sizeof(T) == 8 ? 1 : kBlocks) void row_sums_kernel(
    const __grid_constant__ RowSumsParams params, const T* source, T* target) {
  using Real = RealFor<T>;
  __shared__ WarpSums<Real> block_sums[kWarps];
  WarpSums<Real>& sums = block_sums[threadIdx.x / kWarpSize];
  const Turn& turn = params.turn;
  const Sizes& sizes = turn.plan.sizes;
  const int lane = threadIdx.x % kWarpSize;

  int rest = blockIdx.x;
  const int inner = params.interleaved.take_remainder(rest);
  const int first_channel = params.slices.take_remainder(rest) * kWarpSize;
  const int block = params.table_blocks.take_remainder(rest);
  const int table_index = rest * params.interleaved.value() + inner;
  const Turn::Table table = turn.table(table_index);

  const int row_elements = sizes.heads * sizes.channels;
  const int head_channel = table.head * sizes.channels + first_channel;
  const int channels = min(sizes.channels - first_channel, kWarpSize);
  source += table.image * sizes.sources * row_elements + head_channel + min(lane, channels - 1);
  target += table.image * sizes.rows * row_elements + head_channel;
  for (int i = lane * 4; i < sums.kSpare; i += kWarpSize * 4) four_at(sums.rows + i) = {};
  const Level* levels = stage_levels(turn.levels);

  const int warps = params.table_blocks.value() * kWarps * params.rounds;
  for (int round = 0; round < params.rounds; ++round) {
    // A warp's rows are spread over the table, so that all get a share of the crowded levels.
    const int warp =
        warps - 1 -
        ((round * params.table_blocks.value() + block) * kWarps + threadIdx.x / kWarpSize);
    const auto row_in = [&](int slot) {
      return (((slot >> params.adjacent_log2) * (warps - 1) + warp) << params.adjacent_log2) + slot;
    };
    __syncwarp();
    sum_rows<kLoads>(sums, turn, table_index, levels, row_in(lane / 2), source);
    __syncwarp();

    const auto write = [&]<int kWidth>() {
      constexpr int kRowLanes = kWarpSize / kWidth;
      const int channel = lane % kRowLanes * kWidth;
#pragma unroll 4
      for (int first = 0; first < kWarpRows; first += kWidth) {
        const int row = row_in(first + lane / kRowLanes);
        auto& held = reinterpret_cast<Several<Real, kWidth>*>(sums.rows + first * kWarpSize)[lane];
        const auto packet = held;
        held = {};
        if (row >= sizes.rows || channel >= channels) continue;
        Packet<T, kWidth>::write(offset_by(target + channel, row, row_elements * sizeof(T)),
                                 packet.at);
      }
    };
    if constexpr (sizeof(T) * kPacketChannels <= kPacketBytes) {
      if (params.writes_packets) {
        write.template operator()<kPacketChannels>();
        continue;
      }
    }
    write.template operator()<1>();
  }
}

int knob(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}

}  // namespace

void launch_row_sums(const Checker& check, const Turn& turn, const void* source, void* target,
                     cudaStream_t stream) {
  const Sizes& sizes = turn.plan.sizes;
  const bool interleaves = knob("INTERLEAVE", 1) && turn.tables % sizes.heads == 0;
  const int rounds = knob("ROUNDS", 2);
  const RowSumsParams params{
      .turn = turn,
      .interleaved = Divisor(interleaves ? sizes.heads : 1),
      .table_blocks = Divisor(ceil_div(sizes.rows, kWarps * kWarpRows * rounds)),
      .slices = Divisor(ceil_div(sizes.channels, kWarpSize)),
      .rounds = rounds,
      .adjacent_log2 = knob("ADJACENT", 1),
      .writes_packets = sizes.channels % kPacketChannels == 0 &&
                        is_aligned(target, kPacketChannels * size_of(sizes.dtype))};
  const unsigned blocks = checked_grid(
      check, int64_t{turn.tables} * params.table_blocks.value() * params.slices.value());
  dispatch_float(sizes.dtype, [&]<class T>() {
    const int v = knob("VARIANT", 0);
    auto kernel = v == 0   ? row_sums_kernel<T, 16, 4>
                  : v == 1 ? row_sums_kernel<T, 8, 5>
                  : v == 2 ? row_sums_kernel<T, 32, 3>
                           : row_sums_kernel<T, 16, 5>;
    kernel<<<blocks, kWarps * kWarpSize, 0, stream>>>(params, static_cast<const T*>(source),
                                                      static_cast<T*>(target));
  });
  check_launch();
}

}  // namespace warpgather::sorted_scatter
