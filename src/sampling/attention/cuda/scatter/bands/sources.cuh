// Where a band finds the samples that may have a corner in it. A source has:
//
//   split(level, nth, count)  The rows of one of the bands of a level. Called by the whole block.
//   for_each_sample(level, rows, own, step, body)
//                             Calls `body(sample)` for at least those near the rows. `step` workers
//                             share them out, of which this one is `own`.
#pragma once

#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"
#include "sampling/attention/cuda/scatter/bands/bins.cuh"
#include "sampling/attention/cuda/specialization.cuh"

namespace warpgather::ms_deform_attn {

struct BandParams {
  Problem problem;
  LevelSource levels;
  ScatterInputs inputs;
  void* grad_value;
  BandShape shape;
  Bins bins;
  Divisor points;
  Divisor heads;
  Divisor bands;
};

struct Range {
  int first;
  int end;

  __device__ __forceinline__ bool has(uint32_t number) const {
    return number - first < static_cast<uint32_t>(end - first);
  }

  // One of `count` equal parts.
  __device__ __forceinline__ Range part(int nth, int count) const {
    const uint32_t length = end - first;
    const uint32_t each = length / count + 1;
    const uint32_t before = min(each * nth, length);
    return {first + static_cast<int>(before), first + static_cast<int>(min(before + each, length))};
  }
};

__device__ __forceinline__ Range rows_of(const Level& level) {
  return {level.start, level.start + level.height * level.width};
}

struct BandSample {
  int32_t row;  // Of its top left corner.
  uint32_t inside;
  sorted_scatter::Record<float> record;
};

// One head of one image.
struct BandTable {
  const BandParams& params;
  const Problem& problem;
  const Level* levels;
  int image;
  int head;
};

// Reads and locates all samples of a level.
template <class SamplerOf, Specialization kSpecOf>
struct DirectSource {
  using Sampler = SamplerOf;
  static constexpr Specialization kSpec = kSpecOf;
  static constexpr bool kIsBinned = false;

  BandTable table;

  __device__ __forceinline__ Range split(int level_index, int nth, int count) const {
    return rows_of(table.levels[level_index]).part(nth, count);
  }

  template <bool kIsRare, class Body>
  __device__ __forceinline__ void for_each_sample(int level_index, Range /*rows*/, int own,
                                                  int step, const Body& body) const {
    constexpr int kAtOnce = kIsRare ? 1 : 3;
    const int count = table.problem.queries * table.problem.points;
#pragma unroll 1
    for (int first = own; first < count; first += kAtOnce * step) {
      LevelPoint points[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int query = min(first + i * step, count - 1);
        const int point = table.params.points.take_remainder(query);
        points[i] = {query, point};
      }
      Sample<float> samples[kAtOnce];
      read_level_samples<Sampler>(table.problem, table.params.inputs.softmax_stats, table.levels,
                                  level_index, table.image, table.head, points, samples);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto& [cell, weight] = samples[i];
        body(BandSample{cell.row,
                        first + i * step < count ? cell.inside : 0,
                        {points[i].query, line_weights(cell.fx, cell.fy, weight)}});
      }
    }
  }
};

// Reads what bins.cu has left. That kernel may have been running when this one started, so no load
// is read-only.
struct BinnedSource {
  using Sampler = UnknownSampler;
  static constexpr Specialization kSpec = Specialization::general;
  static constexpr bool kIsBinned = true;

  BandTable table;

  // Into bands that take equal times. A thread adds up what comes before one bin.
  __device__ __forceinline__ Range split(int level_index, int nth, int count) const {
    __shared__ float level_cost;
    const Level level = table.levels[level_index];
    const Range rows = rows_of(level);
    if (count == 1) return rows;
    const auto first_row = [&, bins = LevelBins(level)](int bin) {
      return min(rows.first + max(bins.first_number(bin) - level.width / 2, 0), rows.end);
    };
    int samples = 0;
#pragma unroll 8
    for (int chunk = 0; chunk < table.params.bins.chunks; ++chunk) {
      samples += table.params.bins.starts[index_of(level_index, chunk) * kBins + threadIdx.x];
    }
    const float cost = fmaf(samples, kBandRowsForASample, first_row(threadIdx.x) - rows.first);
    if (threadIdx.x == kBins - 1) level_cost = cost;
    __syncthreads();
    // Neighbours must round their common border alike.
    const auto border = [&](int bands) {
      const int bin = __syncthreads_count(__fmul_rn(cost, count) < __fmul_rn(level_cost, bands));
      return bands == count ? rows.end : first_row(bin);
    };
    return {border(nth), border(nth + 1)};
  }

  template <bool kIsRare, class Body>
  __device__ __forceinline__ void for_each_sample(int level_index, Range rows, int own, int step,
                                                  const Body& body) const {
    constexpr int kAtOnce = kIsRare ? 2 : 4;
    const Bins& stored = table.params.bins;
    const Level level = table.levels[level_index];
    const LevelBins bins(level);
    const int first_bin = bins.bin_of(max(rows.first - level.start, 0));
    const int end_bin =
        bins.bin_of(min(rows.end, rows_of(level).end) - level.start + level.width) + 1;
    const int workers = step >> (31 - __clz(stored.chunks));  // For each chunk.
    const int64_t chunk = index_of(level_index, own >> (31 - __clz(workers)));
    const uint32_t* keys = stored.keys + chunk * stored.chunk_samples;
    const auto* records = stored.records + chunk * stored.chunk_samples;
    const int end = stored.starts[chunk * kBins + end_bin];
#pragma unroll 1
    for (int first = stored.starts[chunk * kBins + first_bin] + (own & (workers - 1)); first < end;
         first += kAtOnce * workers) {
      BandSample samples[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int place = min(first + i * workers, end - 1);
        const uint32_t key = keys[place];
        samples[i] = {bins.row_of(key), first + i * workers < end ? LevelBins::inside_of(key) : 0,
                      records[place]};
      }
#pragma unroll
      for (const BandSample& sample : samples) body(sample);
    }
  }

  __device__ __forceinline__ int64_t index_of(int level_index, int chunk) const {
    const Problem& problem = table.problem;
    return ((table.image * problem.levels + level_index) * table.params.bins.chunks + chunk) *
               problem.heads +
           table.head;
  }
};

}  // namespace warpgather::ms_deform_attn
