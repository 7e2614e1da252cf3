// The value's gradient where queries come in no order, as in a decoder. Each row is written once,
// so there is no zero fill and no global atomic.
//
// Work:     a block owns a band, which is a range of one head's rows. A group of four or eight
//           lanes takes a run of the band's terms. A term is a corner that falls in the band.
// Shared:   each row's count of terms; the terms, sorted by row; sums of rows that two runs share.
// Schedule: go through the samples (see sources.cuh) and count the terms; write zeros to the rows
//           that have none; go through them again and place the terms; add up the runs.
// Limit:    the latency of those steps, and without bins the most crowded band.
#include "cuda/counting_sort.cuh"
#include "cuda/launch.cuh"
#include "sampling/attention/cuda/scatter/bands/lane_slice.cuh"
#include "sampling/attention/cuda/scatter/bands/sources.cuh"

namespace warpgather::ms_deform_attn {
namespace {

constexpr uint16_t kNoRow = kMaxBandRows;

struct alignas(kBandTermBytes) Term {
  uint32_t row_and_query;  // 16 bits each. The row is counted within the band.
  float factor;

  __device__ __forceinline__ static Term of(uint32_t row, uint32_t query, float factor) {
    return {(row << 16) + query, factor};
  }
  __device__ __forceinline__ int row() const { return row_and_query >> 16; }
  __device__ __forceinline__ int query() const { return row_and_query & 0xffff; }
  __device__ __forceinline__ bool has_the_row_of(const Term& other) const {
    return ((row_and_query ^ other.row_and_query) & 0xffff0000) == 0;
  }
};

using RowSort = CountingSort<kBandThreads, kMaxBandRows>;
static_assert(sizeof(RowSort) <= kBandCountBytes && sizeof(Term) == kBandTermBytes);

// Levels that follow each other and fill the table get bands of their own, as many as their share
// of the work. Any others are covered by equal bands.
template <class Source>
__device__ __forceinline__ Range rows_of_band(const Source& source, int band) {
  const BandParams& params = source.table.params;
  const Problem& problem = params.problem;
  const int bands = params.bands.value();
  int own_level = 0;
  Range shared_by{0, bands};
  bool is_tiled = true;
  int end = 0;
#pragma unroll 1
  for (int index = 0, first_band = 0; index < problem.levels; ++index) {
    const Range rows = rows_of(source.table.levels[index]);
    is_tiled &= rows.first == end;
    end = rows.end;
    const auto spare = static_cast<int>(end * params.shape.bands_per_row +
                                        (index + 1) * params.shape.bands_per_level);
    const int end_band =
        index + 1 +
        (index + 1 == problem.levels ? bands - problem.levels : min(spare, bands - problem.levels));
    if (band >= first_band) {
      own_level = index;
      shared_by = {first_band, end_band};
    }
    first_band = end_band;
  }
  if (!is_tiled || end != problem.pixels) return Range{0, problem.pixels}.part(band, bands);
  return source.split(own_level, band - shared_by.first, shared_by.end - shared_by.first);
}

template <class Slice, int kLanes, class Source>
class Band {
  using T = typename Slice::T;
  using Sums = typename Slice::Sums;
  static constexpr int kGroups = kBandThreads / kLanes;

 public:
  // At most kMaxBandRows.
  __device__ __forceinline__ Band(const Source& source, Range rows, std::byte* shared)
      : source_(source),
        table_(source.table),
        first_row_(rows.first),
        rows_(rows.end - rows.first),
        sort_(*reinterpret_cast<RowSort*>(shared)),
        continued_(reinterpret_cast<Sums*>(shared + kBandCountBytes)),
        terms_(reinterpret_cast<Term*>(continued_ + kBandThreads)) {}

  __device__ __forceinline__ void write() const {
    count_terms();
    clear_empty_rows();
    const int total = sort_.scan();
    // All rows at once, unless their terms do not fit.
    for (int first = 0, end; first < rows_; first = end) {
      const int base = sort_[first];
      end = end_of_rows_that_fit(first, total);
      const int count = (end < rows_ ? sort_[end] : total) - base;
      __syncthreads();
      if (end == first) {
        for_each_slice([&](const Slice& slice) { sum_crowded_row(first, slice); });
        ++end;
      } else if (count > 0) {
        for_each_term({first, end},
                      [&](int row, const Term& term) { terms_[sort_.take(row) - base] = term; });
        // An odd number of steps spreads the groups of a warp over the banks.
        const int run =
            (((count - 1) / (kGroups * kBandTermsInFlight) + 1) | 1) * kBandTermsInFlight;
        for (int place = count + threadIdx.x; place < run * kGroups; place += kBandThreads) {
          terms_[place] = Term::of(kNoRow, 0, 0);
        }
        __syncthreads();
        for_each_slice([&](const Slice& slice) { sum_terms(run, slice); });
      }
    }
  }

 private:
  __device__ __forceinline__ static int group() { return threadIdx.x / kLanes; }
  __device__ __forceinline__ static int lane() { return threadIdx.x % kLanes; }

  template <class Body>
  __device__ __forceinline__ void for_each_slice(const Body& body) const {
#pragma unroll 1
    for (int first = 0; first < table_.problem.channels; first += kLanes * kLaneChannels) {
      body(Slice(table_.problem, first + lane() * kLaneChannels));
    }
  }

  // Calls `body(row, term)` for the corners in some of the band's rows. Threads share them out, or
  // groups.
  template <bool kByGroups = false, class Body>
  __device__ __forceinline__ void for_each_term(Range rows, const Body& body) const {
    const Range in_table{first_row_ + rows.first, first_row_ + rows.end};
    for (int index = 0; index < table_.problem.levels; ++index) {
      const Level level = table_.levels[index];
      if (level.start >= in_table.end || rows_of(level).end <= in_table.first) continue;
      const auto take_corners = [&](const BandSample& sample) {
        const auto factors = corner_coefficients(sample.record.weights);
#pragma unroll
        for (int corner = 0; corner < kCorners; ++corner) {
          const uint32_t row =
              corner_row(sample.row, level.width, corner) - static_cast<uint32_t>(first_row_);
          if ((sample.inside >> corner & 1) != 0 && rows.has(row)) {
            body(row, Term::of(row, sample.record.source, factors.at[corner]));
          }
        }
      };
      source_.template for_each_sample<kByGroups>(index, in_table,
                                                  kByGroups ? group() : threadIdx.x,
                                                  kByGroups ? kGroups : kBandThreads, take_corners);
    }
  }

  __device__ __forceinline__ void count_terms() const {
    sort_.clear();
    for_each_term({0, rows_}, [&](int row, const Term& /*term*/) { sort_.take(row); });
    __syncthreads();
  }

  __device__ __forceinline__ int end_of_rows_that_fit(int first, int total) const {
    const int limit = sort_[first] + table_.params.shape.capacity;
    if (total <= limit) return rows_;
    int end = first;
#pragma unroll 1
    for (int step = kMaxBandRows; step > 0; step /= 2) {
      if (end + step < rows_ && sort_[end + step] <= limit) end += step;
    }
    return end;
  }

  __device__ __forceinline__ T* target() const {
    const Problem& problem = table_.problem;
    return static_cast<T*>(table_.params.grad_value) +
           ((int64_t{table_.image} * problem.pixels + first_row_) * problem.heads + table_.head) *
               problem.channels;
  }

  __device__ __forceinline__ const T* gradients() const {
    return static_cast<const T*>(table_.params.inputs.grad_output) +
           table_.problem.query_head(table_.image, 0, table_.head) * table_.problem.channels;
  }

  __device__ __forceinline__ void clear_empty_rows() const {
    for_each_slice([&](const Slice& slice) {
#pragma unroll 4
      for (int row = group(); row < rows_; row += kGroups) {
        slice.write_if(sort_[row] == 0, target(), row, {});
      }
    });
  }

  __device__ __forceinline__ void add_continued(Sums& sums, int other_group) const {
    Sums more = continued_[other_group * kLanes + lane()];
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) sums[i] += more[i];
  }

  // Groups take equal runs of the terms, however they fall on rows. A row is written by the group
  // that has its first term.
  __device__ __forceinline__ void sum_terms(int run, const Slice& slice) const {
    struct alignas(16) Step {
      Term terms[kBandTermsInFlight];
    };
    const Term* own = terms_ + group() * run;
    T* const first_row = target();
    Term last = *own;
    bool continues = group() > 0 && last.has_the_row_of(own[-1]);
    Sums sums{};
#pragma unroll 1
    for (const Term* const end = own + run; own < end; own += kBandTermsInFlight) {
      const Step step = *reinterpret_cast<const Step*>(own);
      typename Slice::Row rows[kBandTermsInFlight];
#pragma unroll
      for (int i = 0; i < kBandTermsInFlight; ++i)
        rows[i] = slice.read(gradients(), step.terms[i].query());
      __syncwarp();  // Keeps all those loads ahead of the sums.
#pragma unroll
      for (int i = 0; i < kBandTermsInFlight; ++i) {
        if (!step.terms[i].has_the_row_of(last)) {
          if (continues) {
            continued_[threadIdx.x] = sums;
          } else {
            slice.write_if(true, first_row, last.row(), sums);
          }
          continues = false;
          sums = {};
        }
        last = step.terms[i];
        rows[i].add_to(sums, last.factor);
      }
    }
    if (continues) continued_[threadIdx.x] = sums;
    __syncthreads();
    if (!continues && last.row() != kNoRow) {
#pragma unroll 1
      for (int other = group() + 1; other < kGroups && last.has_the_row_of(terms_[other * run]);
           ++other) {
        add_continued(sums, other);
      }
      slice.write_if(true, target(), last.row(), sums);
    }
    __syncthreads();
  }

  // For a row with more terms than there is room for.
  __device__ __forceinline__ void sum_crowded_row(int row, const Slice& slice) const {
    Sums sums{};
    for_each_term<true>({row, row + 1}, [&](int /*row*/, const Term& term) {
      slice.read(gradients(), term.query()).add_to(sums, term.factor);
    });
    continued_[threadIdx.x] = sums;
    __syncthreads();
    if (group() == 0) {
#pragma unroll 1
      for (int other = 1; other < kGroups; ++other) add_continued(sums, other);
      slice.write_if(true, target(), row, sums);
    }
    __syncthreads();
  }

  const Source& source_;
  const BandTable& table_;
  int first_row_;
  int rows_;
  RowSort& sort_;    // Of the terms, by row.
  Sums* continued_;  // What each lane has summed of a row that an earlier group began.
  Term* terms_;
};

template <class Slice, int kLanes, class Source>
__global__ __launch_bounds__(kBandThreads, kBandBlocksPerSm) void band_kernel(
    const __grid_constant__ BandParams params) {
  const Problem problem =
      specialized<Source::kSpec, typename Slice::T, typename Source::Sampler>(params.problem);
  extern __shared__ uint4 shared[];
  pdl_launch_dependents();
  int image = blockIdx.x;
  const int head = params.heads.take_remainder(image);
  const int nth = params.bands.take_remainder(image);
  // Bands of a fine level mostly write and those of a coarse one mostly add. Reversing every other
  // image tends to give a multiprocessor one of each, which gains up to 9%.
  const int band = image % 2 == 0 ? nth : params.bands.value() - 1 - nth;
  const Level* levels =
      stage_levels_or_exit<Source::kSpec != Specialization::general>(params.levels);
  const Source source{{params, problem, levels, image, head}};
  if (Source::kIsBinned) pdl_wait();
  const Range rows = rows_of_band(source, band);
  if (problem.softmax) pdl_wait();
  for (int first = rows.first, end; first < rows.end; first = end) {
    end = first + min(rows.end - first, kMaxBandRows);
    Band<Slice, kLanes, Source>(source, {first, end}, reinterpret_cast<std::byte*>(shared)).write();
  }
  if (blockIdx.x + 1 == gridDim.x) pdl_wait();
}

template <class Slice, int kLanes>
void launch_as(const BandParams& params, const Grid& grid) {
  if constexpr (Slice::kVecs == 1) {
    if (params.shape.chunks == 0) {
      return dispatch_scatter<true>(params.problem, [&]<class Sampler, Specialization kSpec>() {
        launch_kernel(band_kernel<Slice, kLanes, DirectSource<Sampler, kSpec>>, grid, params);
      });
    }
  }
  launch_kernel(band_kernel<Slice, kLanes, BinnedSource>, grid, params);
}

}  // namespace

void launch_band_scatter(const Launch& launch, const BandShape& shape, const Bins& bins,
                         const ScatterInputs& inputs, void* grad_value, bool uses_pdl) {
  const Problem& problem = launch.problem;
  const BandParams params{.problem = problem,
                          .levels = launch.levels,
                          .inputs = inputs,
                          .grad_value = grad_value,
                          .shape = shape,
                          .bins = bins,
                          .points = Divisor(problem.points),
                          .heads = Divisor(problem.heads),
                          .bands = Divisor(shape.bands)};
  const Grid grid(checked_grid(problem.check, int64_t{problem.batch} * problem.heads * shape.bands),
                  kBandThreads, band_shared_bytes(shape.lanes, shape.capacity), launch.stream,
                  uses_pdl);
  const auto with_slice = [&]<class Slice>() {
    (shape.lanes == 4 ? launch_as<Slice, 4> : launch_as<Slice, 8>)(params, grid);
  };
  dispatch_computed_in<float>(problem.value_dtype, [&]<class T>() {
    if (shape.width == 4) return with_slice.template operator()<LaneSlice<T, 4>>();
    if (shape.width == 2) return with_slice.template operator()<LaneSlice<T, 2>>();
    with_slice.template operator()<LaneSlice<T, 1>>();
  });
}

}  // namespace warpgather::ms_deform_attn
