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

#ifndef BATCH
#define BATCH 16
#endif
#ifndef BLOCKS
#define BLOCKS 5
#endif
constexpr int kWarps = 8;
constexpr int kWarpRows = kWarpSize / 2;
constexpr int kLoadsInFlight = BATCH;
constexpr int kPacketChannels = 4;

struct RowSumsParams {
  Turn turn;
  Divisor interleaved;
  Divisor table_blocks;
  Divisor slices;
  int adjacent_log2;
  bool writes_packets;
};

// A warp's shared memory.
template <class Real>
struct alignas(16) WarpSums {
  Real rows[kWarpRows][kWarpSize];
  int32_t sources[kWarpSize];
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
    bool is_bottom;
    bool ends_row;

    __device__ __forceinline__ Real factor() const {
      const LineWeights<Real>& weights = record.weights;
      return (is_bottom ? weights.bottom : weights.top) * (is_right ? weights.fx : 1 - weights.fx);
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

  // Called by the whole warp. Past the end it repeats the last term, which then ends no row.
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
            .is_bottom = lane % 2 == 0,
            .ends_row = place + 1 == __shfl_sync(kWholeWarp, end_, lane | 1)};
  }

  int size;

 private:
  const Record<Real>* records_;
  int end_;  // Of this lane's run, in the list.
  int to_record_;
  int middle_;
};

// `channel` is this lane's in source row 0.
template <class T, class Real>
__device__ __forceinline__ void add_runs(WarpSums<Real>& sums, const Record<Real>* records,
                                         const Run& run, const T* channel, int source_bytes) {
  const uint32_t lines = __ballot_sync(kWholeWarp, run.end > run.begin);
  if (lines == 0) return;
  uint32_t rows_left = (lines | lines >> 1) & 0x55555555;  // Row i is bit 2 i.
  const TermList<Real> terms(records, run);
  const int lane = threadIdx.x % kWarpSize;
  auto term = terms.at(lane);
  Real sum = 0;
  for (int first = 0; first < terms.size; first += kWarpSize) {
    __syncwarp();
    sums.sources[lane] = term.record.source;
    sums.factors[lane] = term.factor();
    const uint32_t row_ends = __ballot_sync(kWholeWarp, term.ends_row);
    __syncwarp();
    if (first + kWarpSize < terms.size) term = terms.at(first + kWarpSize + lane);
#pragma unroll
    for (int batch = 0; batch < kWarpSize; batch += kLoadsInFlight) {
      if (first + batch >= terms.size) break;
      Packet<T, 1> loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = Packet<T, 1>::read(offset_by(channel, sums.sources[batch + i], source_bytes));
      }
      Real factors[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) factors[i] = sums.factors[batch + i];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        sum += factors[i] * loaded[i][0];
        if (__builtin_expect((row_ends >> (batch + i) & 1) != 0, 0)) {
          sums.rows[(__ffs(rows_left) - 1) / 2][lane] += sum;
          rows_left &= rows_left - 1;
          sum = 0;
        }
      }
    }
  }
}

template <class T>
__global__ __launch_bounds__(kWarps* kWarpSize, sizeof(T) == 8 ? 1 : BLOCKS) void row_sums_kernel(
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
  const int warp = params.table_blocks.take_remainder(rest) * kWarps + threadIdx.x / kWarpSize;
  const int table_index = rest * params.interleaved.value() + inner;
  const Turn::Table table = turn.table(table_index);
  // A warp's rows are spread over the table, so all warps get alike shares of the crowded levels.
  const auto row_in = [&](int slot) {
    const int group = slot >> params.adjacent_log2;
    const int place = group * params.table_blocks.value() * kWarps + warp;
    return ((place - group) << params.adjacent_log2) + slot;
  };

#pragma unroll
  for (auto& row : sums.rows) row[lane] = 0;
  const int row_elements = sizes.heads * sizes.channels;
  const int head_channel = table.head * sizes.channels + first_channel;
  const int channels = min(sizes.channels - first_channel, kWarpSize);
  source += table.image * sizes.sources * row_elements + head_channel + min(lane, channels - 1);
  const auto* records = static_cast<const Record<Real>*>(turn.records) +
                        int64_t{table_index} * sizes.levels * sizes.level_samples;

  // A row is on one level unless levels overlap, so the lanes go through theirs side by side.
  const Level* levels = stage_levels(turn.levels);
  const int row = row_in(lane / 2);
  for (int index = 0;; ++index) {
    Level level{};
    for (; index < sizes.levels; ++index) {
      level = levels[index];
      if (static_cast<uint32_t>(row - level.start) < level.height * level.width) break;
    }
    const bool has_level = index < sizes.levels;
    if (!__any_sync(kWholeWarp, has_level)) break;
    const uint32_t pixel = row - level.start;
    const uint32_t y = has_level ? pixel / level.width : 0;
    int64_t offset =
        int64_t{table_index * sizes.levels + index} * turn.plan.chunks * turn.plan.chunk_offsets +
        cell_number(pixel - y * level.width - 1, y + lane % 2 - 1, level);
    for (int chunk = 0; chunk < turn.plan.chunks; ++chunk, offset += turn.plan.chunk_offsets) {
      Run run;
      if (has_level) {
        const int first_record = index * sizes.level_samples + chunk * turn.plan.chunk_samples;
        run = turn.plan.sort == Sort::global
                  ? read_run<int32_t>(turn.offsets, offset, first_record)
                  : read_run<uint16_t>(turn.offsets, offset, first_record);
      }
      add_runs(sums, records, run, source, row_elements * sizeof(T));
    }
  }
  __syncwarp();

  target += table.image * sizes.rows * row_elements + head_channel;
  const auto write = [&]<int kWidth>() {
    constexpr int kRowLanes = kWarpSize / kWidth;
    const int channel = lane % kRowLanes * kWidth;
#pragma unroll 4
    for (int first = 0; first < kWarpRows; first += kWidth) {
      const int slot = first + lane / kRowLanes;
      if (row_in(slot) >= sizes.rows || channel >= channels) continue;
      Real packet[kWidth];
      memcpy(packet, __builtin_assume_aligned(&sums.rows[slot][channel], sizeof(packet)),
             sizeof(packet));
      Packet<T, kWidth>::write(offset_by(target + channel, row_in(slot), row_elements * sizeof(T)),
                               packet);
    }
  };
  if constexpr (sizeof(T) * kPacketChannels <= kPacketBytes) {
    if (params.writes_packets) return write.template operator()<kPacketChannels>();
  }
  write.template operator()<1>();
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
  const RowSumsParams params{
      .turn = turn,
      .interleaved = Divisor(interleaves ? sizes.heads : 1),
      .table_blocks = Divisor(ceil_div(sizes.rows, kWarps * kWarpRows)),
      .slices = Divisor(ceil_div(sizes.channels, kWarpSize)),
      .adjacent_log2 = knob("ADJACENT", 1),
      .writes_packets = sizes.channels % kPacketChannels == 0 &&
                        is_aligned(target, kPacketChannels * size_of(sizes.dtype))};
  const unsigned blocks = checked_grid(
      check, int64_t{turn.tables} * params.table_blocks.value() * params.slices.value());
  dispatch_float(sizes.dtype, [&]<class T>() {
    row_sums_kernel<<<blocks, kWarps * kWarpSize, 0, stream>>>(
        params, static_cast<const T*>(source), static_cast<T*>(target));
  });
  check_launch();
}

}  // namespace warpgather::sorted_scatter
