// The value's gradient where a level has few samples, as in a decoder. Each row is written once, so
// there is no zero fill, no global atomic and no workspace.
//
// Work:     a block owns a band, which is a range of one head's rows. A group of eight lanes takes
//           a run of the band's terms. A term is a corner that falls in the band.
// Shared:   each row's count of terms; the terms, sorted by row; sums of rows that two runs share.
// Schedule: locate all samples of the band's level and count the terms; write zeros to the rows
//           that have none; locate them again and place the terms; add up the runs.
// Limit:    the most crowded band, for which the other blocks wait.
#include "cuda/counting_sort.cuh"
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/samples.cuh"
#include "sampling/attention/cuda/specialization.cuh"
#include "sampling/cuda/slice.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr int kGroups = kBandThreads / kSliceLanes;
constexpr int kSamplesInFlight = 3;
constexpr int kTermsInFlight = 6;
constexpr uint16_t kNoRow = kMaxBandRows;

struct BandParams {
  Problem problem;
  LevelSource levels;
  ScatterInputs inputs;
  void* grad_value;
  BandShape shape;
  Divisor points;
  Divisor heads;
  Divisor bands;
};

static_assert(kMaxBandSamples <= UINT16_MAX && kMaxBandRows <= UINT16_MAX);

struct alignas(8) Term {
  uint16_t query;
  uint16_t row;  // Within the band.
  float factor;
};

struct alignas(16) Shared {
  CountingSort<kBandThreads, kMaxBandRows> sort;  // Of the terms, by row.
  // What a group has summed of a row that an earlier group began.
  Vec4<float> continued[kGroups][kSliceLanes];
};

// The terms follow in shared memory, with room to pad the groups' runs.
constexpr int shared_bytes(int capacity) {
  return sizeof(Shared) + (capacity + 2 * kTermsInFlight * kGroups) * sizeof(Term);
}
static_assert(shared_bytes(1) + kStaticSharedBytes <= kBandFixedBytes + kBandTermBytes);

// One lane's channels of a slice, in any row of one head. They move together if `kVector`.
template <class T, bool kVector>
class LaneSlice {
  static constexpr int kWidth = kVector ? kLaneChannels : 1;

 public:
  struct Stored {
    Vec<T, kWidth> vecs[kLaneChannels / kWidth];

    __device__ __forceinline__ void add_to(Vec4<float>& sums, float factor) const {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) sums.at[i] += factor * vecs[i / kWidth][i % kWidth];
    }
  };

  __device__ __forceinline__ LaneSlice(const Problem& problem, int slice)
      : channels_(problem.channels - slice - slice_channel<true>(0)),
        first_(channels_ > 0 ? problem.channels - channels_ : 0),
        row_bytes_(problem.heads * problem.channels * sizeof(T)) {}

  // Past the last channel it reads others.
  __device__ __forceinline__ Stored read(const T* head, int row) const {
    Stored stored;
#pragma unroll
    for (int i = 0; i < kLaneChannels / kWidth; ++i) {
      stored.vecs[i] = load_row<Vec<T, kWidth>>(head + first_, row, row_bytes_, true,
                                                (i < channels_ ? i : 0) * sizeof(T));
    }
    return stored;
  }

  __device__ __forceinline__ void write_if(bool is_wanted, T* head, int row,
                                           const Vec4<float>& sums) const {
    T* target = offset_by(head + first_, row, row_bytes_);
    __builtin_assume(__isGlobal(target));
    if constexpr (kVector) {
      if (is_wanted & (channels_ > 0)) Vec<T, kWidth>::write(target, sums.at);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (is_wanted && i < channels_) target[i] = narrow<T>(sums.at[i]);
      }
    }
  }

 private:
  int channels_;  // From this lane's first on.
  int first_;
  int32_t row_bytes_;
};

struct Range {
  int first;
  int end;

  __device__ __forceinline__ bool has(uint32_t number) const {
    return number - first < static_cast<uint32_t>(end - first);
  }
};

// Levels that follow each other and fill the table get bands of their own, as many as their share
// of the work. Any others are covered by equal bands.
__device__ __forceinline__ Range rows_of_band(const BandParams& params, const Level* levels,
                                              int band) {
  const Problem& problem = params.problem;
  const int bands = params.bands.value();
  Range rows{0, problem.pixels};
  Range shared_by{0, bands};
  bool is_tiled = true;
  int end = 0;
#pragma unroll 1
  for (int index = 0, first_band = 0; index < problem.levels; ++index) {
    const Level level = levels[index];
    is_tiled &= level.start == end;
    end = level.start + level.height * level.width;
    const auto spare = static_cast<int>(end * params.shape.bands_per_row +
                                        (index + 1) * params.shape.bands_per_level);
    const int end_band =
        index + 1 +
        (index + 1 == problem.levels ? bands - problem.levels : min(spare, bands - problem.levels));
    if (band >= first_band) {
      rows = {level.start, end};
      shared_by = {first_band, end_band};
    }
    first_band = end_band;
  }
  if (!is_tiled || end != problem.pixels) {
    rows = {0, problem.pixels};
    shared_by = {0, bands};
  }
  const uint32_t count = rows.end - rows.first;
  const uint32_t each = count / (shared_by.end - shared_by.first) + 1;
  const uint32_t first = min(each * (band - shared_by.first), count);
  return {rows.first + static_cast<int>(first),
          rows.first + static_cast<int>(min(first + each, count))};
}

template <class T, bool kVector, class Sampler>
class Band {
  using Sums = Vec4<float>;
  using Slice = LaneSlice<T, kVector>;

 public:
  // At most kMaxBandRows.
  __device__ __forceinline__ Band(const BandParams& params, const Problem& problem,
                                  const Level* levels, int image, int head, Range rows,
                                  void* memory)
      : params_(params),
        problem_(problem),
        levels_(levels),
        image_(image),
        head_(head),
        first_row_(rows.first),
        rows_(rows.end - rows.first),
        shared_(*static_cast<Shared*>(memory)),
        terms_(reinterpret_cast<Term*>(&shared_ + 1)) {}

  __device__ __forceinline__ void write() const {
    count_terms();
    clear_empty_rows();
    const int total = shared_.sort.scan();
    // All rows at once, unless their terms do not fit.
    for (int first = 0, end; first < rows_; first = end) {
      const int base = shared_.sort[first];
      end = end_of_rows_that_fit(first, total);
      const int count = (end < rows_ ? shared_.sort[end] : total) - base;
      __syncthreads();
      if (end == first) {
        for (int slice = 0; slice < problem_.channels; slice += kSliceChannels) {
          sum_crowded_row(first, Slice(problem_, slice));
        }
        ++end;
      } else if (count > 0) {
        for_each_term({first, end},
                      [&](const Term& term) { terms_[shared_.sort.take(term.row) - base] = term; });
        // An odd number of steps puts the groups of a warp in different banks.
        const int run = (((count - 1) / (kGroups * kTermsInFlight) + 1) | 1) * kTermsInFlight;
        for (int place = count + threadIdx.x; place < run * kGroups; place += kBandThreads) {
          terms_[place] = {.query = 0, .row = kNoRow, .factor = 0};
        }
        __syncthreads();
        for (int slice = 0; slice < problem_.channels; slice += kSliceChannels) {
          sum_terms(run, Slice(problem_, slice));
        }
      }
    }
  }

 private:
  __device__ __forceinline__ static int group() { return threadIdx.x / kSliceLanes; }
  __device__ __forceinline__ static int lane() { return threadIdx.x % kSliceLanes; }

  // Calls `body(term)` for the corners in some of the band's rows. Of each level's samples a thread
  // takes every `step`-th, from `own`.
  template <int kAtOnce = kSamplesInFlight, class Body>
  __device__ __forceinline__ void for_each_term(Range rows, const Body& body, int own = threadIdx.x,
                                                int step = kBandThreads) const {
    const int count = problem_.queries * problem_.points;
    for (int index = 0; index < problem_.levels; ++index) {
      const Level level = levels_[index];
      const int start = level.start - first_row_;
      if (start >= rows.end || start + level.height * level.width <= rows.first) continue;
#pragma unroll 1
      for (int first = own; first < count; first += kAtOnce * step) {
        int queries[kAtOnce];
        LevelPoint points[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          queries[i] = min(first + i * step, count - 1);
          const int point = params_.points.take_remainder(queries[i]);
          points[i] = {queries[i], point};
        }
        Sample<float> samples[kAtOnce];
        read_level_samples<Sampler>(problem_, params_.inputs.softmax_stats, levels_, index, image_,
                                    head_, points, samples);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const auto& [cell, weight] = samples[i];
          const uint32_t inside = first + i * step < count ? cell.inside : 0;
          const auto factors = corner_coefficients(line_weights(cell.fx, cell.fy, weight));
#pragma unroll
          for (int corner = 0; corner < kCorners; ++corner) {
            const uint32_t row =
                corner_row(cell.row, level.width, corner) - static_cast<uint32_t>(first_row_);
            if ((inside >> corner & 1) != 0 && rows.has(row)) {
              body(Term{static_cast<uint16_t>(queries[i]), static_cast<uint16_t>(row),
                        factors.at[corner]});
            }
          }
        }
      }
    }
  }

  __device__ __forceinline__ void count_terms() const {
    shared_.sort.clear();
    for_each_term({0, rows_}, [&](const Term& term) { shared_.sort.take(term.row); });
    __syncthreads();
  }

  __device__ __forceinline__ int end_of_rows_that_fit(int first, int total) const {
    const int limit = shared_.sort[first] + params_.shape.capacity;
    if (total <= limit) return rows_;
    int end = first;
#pragma unroll 1
    for (int step = kMaxBandRows; step > 0; step /= 2) {
      if (end + step < rows_ && shared_.sort[end + step] <= limit) end += step;
    }
    return end;
  }

  __device__ __forceinline__ T* target() const {
    return static_cast<T*>(params_.grad_value) +
           ((int64_t{image_} * problem_.pixels + first_row_) * problem_.heads + head_) *
               problem_.channels;
  }

  __device__ __forceinline__ const T* source() const {
    return static_cast<const T*>(params_.inputs.grad_output) +
           problem_.query_head(image_, 0, head_) * problem_.channels;
  }

  __device__ __forceinline__ void clear_empty_rows() const {
    for (int first = 0; first < problem_.channels; first += kSliceChannels) {
      const Slice slice(problem_, first);
#pragma unroll 4
      for (int row = group(); row < rows_; row += kGroups) {
        slice.write_if(shared_.sort[row] == 0, target(), row, {});
      }
    }
  }

  __device__ __forceinline__ void add_continued(Sums& sums, int other_group) const {
    const Sums more = shared_.continued[other_group][lane()];
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) sums.at[i] += more.at[i];
  }

  // Groups take equal runs of the terms, however they fall on rows. A row is written by the group
  // that has its first term.
  __device__ __forceinline__ void sum_terms(int run, const Slice& slice) const {
    struct alignas(16) Step {
      Term terms[kTermsInFlight];
    };
    const Term* own = terms_ + group() * run;
    const int earlier_row = group() > 0 ? own[-1].row : -1;
    int row = own->row;
    Sums sums{};
#pragma unroll 1
    for (int first = 0; first < run; first += kTermsInFlight) {
      const Step step = *reinterpret_cast<const Step*>(own + first);
      typename Slice::Stored gradients[kTermsInFlight];
#pragma unroll
      for (int i = 0; i < kTermsInFlight; ++i)
        gradients[i] = slice.read(source(), step.terms[i].query);
#pragma unroll
      for (int i = 0; i < kTermsInFlight; ++i) {
        const Term term = step.terms[i];
        const bool is_new = term.row != row;
        if (is_new & (row == earlier_row)) shared_.continued[group()][lane()] = sums;
        slice.write_if(is_new & (row != earlier_row), target(), row, sums);
#pragma unroll
        for (float& sum : sums.at) sum = is_new ? 0 : sum;
        row = term.row;
        gradients[i].add_to(sums, term.factor);
      }
    }
    if (row == earlier_row) shared_.continued[group()][lane()] = sums;
    __syncthreads();
    if (row != earlier_row && row != kNoRow) {
#pragma unroll 1
      for (int other = group() + 1; other < kGroups && terms_[other * run].row == row; ++other) {
        add_continued(sums, other);
      }
      slice.write_if(true, target(), row, sums);
    }
    __syncthreads();
  }

  // There is room for a term from each sample of a level, so only levels that overlap come here.
  __device__ __forceinline__ void sum_crowded_row(int row, const Slice& slice) const {
    Sums sums{};
    const auto add = [&](const Term& term) {
      slice.read(source(), term.query).add_to(sums, term.factor);
    };
    for_each_term<1>({row, row + 1}, add, group(), kGroups);
    shared_.continued[group()][lane()] = sums;
    __syncthreads();
    if (group() == 0) {
#pragma unroll 1
      for (int other = 1; other < kGroups; ++other) add_continued(sums, other);
      slice.write_if(true, target(), row, sums);
    }
    __syncthreads();
  }

  const BandParams& params_;
  const Problem& problem_;
  const Level* levels_;
  int image_;
  int head_;
  int first_row_;
  int rows_;
  Shared& shared_;
  Term* terms_;
};

template <class T, bool kVector, class Sampler, Specialization kSpec>
__global__ __launch_bounds__(kBandThreads, kBandBlocksPerSm) void band_kernel(
    const __grid_constant__ BandParams params) {
  const Problem problem = specialized<kSpec, T, Sampler>(params.problem);
  extern __shared__ uint4 memory[];
  pdl_launch_dependents();
  int image = blockIdx.x;
  const int head = params.heads.take_remainder(image);
  const int nth = params.bands.take_remainder(image);
  // Bands of a fine level mostly write and those of a coarse one mostly add. Reversing every other
  // image tends to give a multiprocessor one of each, which gains up to 9%.
  const int band = image % 2 == 0 ? nth : params.bands.value() - 1 - nth;
  const Level* levels = stage_levels_or_exit<kSpec != Specialization::general>(params.levels);
  const Range rows = rows_of_band(params, levels, band);
  if (problem.softmax) pdl_wait();
  for (int first = rows.first, end; first < rows.end; first = end) {
    end = first + min(rows.end - first, kMaxBandRows);
    Band<T, kVector, Sampler>(params, problem, levels, image, head, {first, end}, memory).write();
  }
  if (blockIdx.x + 1 == gridDim.x) pdl_wait();
}

}  // namespace

void launch_band_scatter(const Launch& launch, const BandShape& shape, const ScatterInputs& inputs,
                         void* grad_value, bool uses_pdl) {
  const Problem& problem = launch.problem;
  const BandParams params{.problem = problem,
                          .levels = launch.levels,
                          .inputs = inputs,
                          .grad_value = grad_value,
                          .shape = shape,
                          .points = Divisor(problem.points),
                          .heads = Divisor(problem.heads),
                          .bands = Divisor(shape.bands)};
  const Grid grid(checked_grid(problem.check, int64_t{problem.batch} * problem.heads * shape.bands),
                  kBandThreads, shared_bytes(shape.capacity), launch.stream, uses_pdl);
  dispatch_float(problem.value_dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      constexpr int kBytes = kLaneChannels * sizeof(T);
      const auto run = [&]<bool kVector>() {
        dispatch_scatter<kVector>(problem, [&]<class Sampler, Specialization kSpec>() {
          launch_kernel(band_kernel<T, kVector, Sampler, kSpec>, grid, params);
        });
      };
      if (problem.channels % kLaneChannels == 0 && is_aligned(inputs.grad_output, kBytes) &&
          is_aligned(grad_value, kBytes)) {
        return run.template operator()<true>();
      }
      run.template operator()<false>();
    }
  });
}

}  // namespace warpgather::ms_deform_attn
