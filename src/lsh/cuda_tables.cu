// The plain sum, through hash tables that never leave shared memory.
//
// A block has a slice of 4 or 8 channels of one entry: so few that a chunk of rows fits beside the
// tables of a group of hashes. It fills the tables from the sorted terms, of which every thread has
// as many however skewed the buckets are, and then adds up each receiver's slots.
#include "lsh/cuda_quads.cuh"
#include "lsh/cuda_terms.cuh"

namespace warpgather::lsh {
namespace {

using Sum = Quad<float>;

// What a thread had summed when its run ended within a bucket.
struct Carries {
  Sum sums[kTableThreads];
  uint32_t slots[kTableThreads];
};

struct Job {
  Buckets buckets;
  Tables tables;
  QuadRows rows;
  int32_t entries;
};

// A thread has one quad of the slice.
template <class T, int kSliceQuads>
class TableWorker {
  static constexpr int kRuns = kTableThreads / kSliceQuads;

 public:
  static int shared_bytes(const Job& job) {
    const TablePlan& plan = job.tables.plan;
    return sizeof(Carries) + kSliceQuads * (table_slots(plan, job.buckets) * sizeof(Sum) +
                                            plan.chunk_tokens * sizeof(Quad<T>));
  }

  __device__ __forceinline__ TableWorker(const Job& job, Carries* shared)
      : job_(job),
        plan_(job.tables.plan),
        carries_(*shared),
        table_(reinterpret_cast<Sum*>(shared + 1) + own_quad()),
        rows_(reinterpret_cast<Quad<T>*>(table_ - own_quad() +
                                         table_slots(plan_, job.buckets) * kSliceQuads) +
              own_quad()) {}

  __device__ __forceinline__ void run() const {
    for (int32_t group = plane_; group < plan_.groups; group += plan_.planes) {
      fill_tables(group);
      __syncthreads();
      if (plan_.bundles() == 1) {
        look_up<1>(group);
      } else {
        look_up<2>(group);
      }
    }
  }

 private:
  __device__ __forceinline__ static int own_quad() { return threadIdx.x % kSliceQuads; }
  __device__ __forceinline__ static int own_run() { return threadIdx.x / kSliceQuads; }
  __device__ __forceinline__ Sum& slot(uint32_t index) const { return table_[index * kSliceQuads]; }

  __device__ __forceinline__ void read_rows(int32_t chunk) const {
    constexpr int kEach = kMostChunkTokens / kRuns;
    const Rows& rows = job_.rows.rows;
    const int32_t first = chunk * plan_.chunk_tokens;
    const int32_t count = min(plan_.chunk_tokens, job_.buckets.size(1 - job_.tables.side) - first);
    const int64_t first_row = rows.offset(entry_, first + own_run());
    with_reader<T>(job_.rows, [&](const auto& read) {
      Quad<T> found[kEach]{};
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (own_run() + i * kRuns >= count) continue;
        found[i] =
            read(first_row + i * kRuns * rows.token_stride, slice_ * kSliceQuads + own_quad());
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (own_run() + i * kRuns >= count) continue;
        rows_[(own_run() + i * kRuns) * kSliceQuads] = found[i];
      }
    });
  }

  __device__ __forceinline__ void fill_tables(int32_t group) const {
    const bool has_hash =
        group * plan_.group_hashes + (own_run() & (plan_.group_hashes - 1)) < job_.buckets.hashes;
    for (int32_t chunk = 0; chunk < plan_.chunks; ++chunk) {
      const uint4* terms = terms_of(job_.tables, entry_, group, chunk) + own_run();
      const uint4 first = has_hash ? __ldg(terms) : uint4{};
      if (plan_.chunks > 1 || group == plane_) read_rows(chunk);
      if (chunk == 0) {
        if (group != plane_) __syncthreads();
        for (int index = own_run(); index < table_slots(plan_, job_.buckets); index += kRuns)
          slot(index) = {};
      }
      __syncthreads();
      if (!has_hash) {
        carries_.slots[threadIdx.x] = Term::kNoSlot;
      } else if (chunk == 0) {
        add_run<true>(terms, first);
      } else {
        add_run<false>(terms, first);
      }
      __syncthreads();
      add_carries();
    }
  }

  // Leaves what belongs to an unfinished bucket in the carries.
  template <bool kTablesAreEmpty>
  __device__ __forceinline__ void add_run(const uint4* terms, uint4 next) const {
    Sum sum{};
    Term term{};
#pragma unroll 2
    for (int left = plan_.run / 4; left > 0; --left) {
      const Term four[4]{{next.x}, {next.y}, {next.z}, {next.w}};
      if (left > 1) terms += kRuns;
      next = __ldg(terms);
      Quad<T> found[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) found[i] = read_whole(rows_ + four[i].token() * kSliceQuads);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        term = four[i];
        sum += widened<float>(found[i]);
        if (!term.is_last()) continue;
        if constexpr (!kTablesAreEmpty) sum += slot(term.slot());
        slot(term.slot()) = sum;
        sum = {};
      }
    }
    carries_.sums[threadIdx.x] = sum;
    carries_.slots[threadIdx.x] = term.is_last() ? Term::kNoSlot : term.slot();
  }

  // The first thread with a carry for a slot adds them all, in order.
  __device__ __forceinline__ void add_carries() const {
    const int thread = threadIdx.x;
    const int apart = plan_.group_hashes * kSliceQuads;
    const uint32_t index = carries_.slots[thread];
    if (index == Term::kNoSlot || (thread >= apart && carries_.slots[thread - apart] == index))
      return;
    Sum sum = slot(index);
    for (int other = thread; other < kTableThreads && carries_.slots[other] == index;
         other += apart) {
      sum += carries_.sums[other];
    }
    slot(index) = sum;
  }

  template <int kBundles>
  __device__ __forceinline__ void look_up(int32_t group) const {
    constexpr int kWords = sizeof(Lookup<kSliceQuads>) / sizeof(uint32_t);
    constexpr int kInFlight = 2 * kSliceQuads;
    const int32_t tokens = job_.buckets.size(job_.tables.side);
    const auto* lookups = lookups_of<kSliceQuads>(job_.tables, entry_, group, tokens);
    Sum* sums =
        reinterpret_cast<Sum*>(job_.tables.sums) + own_quad() +
        ((int64_t{plane_} * job_.entries + entry_) * plan_.slices + slice_) * tokens * kSliceQuads;
#pragma unroll 1
    for (int32_t first = own_run(); first < tokens; first += kInFlight * kRuns) {
      uint32_t words[kInFlight][kBundles * kWords];
      Sum earlier[kInFlight]{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t token = first + i * kRuns < tokens ? first + i * kRuns : first;
#pragma unroll
        for (int bundle = 0; bundle < kBundles; ++bundle) {
          const auto lookup = __ldg(lookups + bundle * tokens + token);
          memcpy(words[i] + bundle * kWords, &lookup, sizeof(lookup));
        }
        if (group != plane_) earlier[i] = sums[token * kSliceQuads];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kRuns >= tokens) break;
        Sum sum = earlier[i];
#pragma unroll
        for (const uint32_t two : words[i]) {
          sum += slot(two & 0xffff);
          sum += slot(two >> 16);
        }
        sums[(first + i * kRuns) * kSliceQuads] = sum;
      }
    }
  }

  const Job& job_;
  const TablePlan& plan_;
  Carries& carries_;
  Sum* table_;
  Quad<T>* rows_;
  const int32_t slice_ = blockIdx.x % plan_.slices;
  const int32_t plane_ = blockIdx.x / plan_.slices % plan_.planes;
  const int32_t entry_ = blockIdx.x / plan_.slices / plan_.planes;
};

template <class T, int kSliceQuads>
__global__ void __launch_bounds__(kTableThreads, 1) table_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) Carries shared[];
  TableWorker<T, kSliceQuads>(job, shared).run();
}

template <class T, int kSliceQuads>
void launch(const Job& job, unsigned blocks, cudaStream_t stream) {
  const int bytes = TableWorker<T, kSliceQuads>::shared_bytes(job);
  allow_shared_memory(table_kernel<T, kSliceQuads>, bytes);
  table_kernel<T, kSliceQuads><<<blocks, kTableThreads, bytes, stream>>>(job);
  check_launch();
}

}  // namespace

void launch_table_sums(const Problem& problem, const Buckets& buckets, const Tables& tables,
                       const Rows& rows, cudaStream_t stream) {
  const TablePlan& plan = tables.plan;
  const Job job{buckets, tables, quads_of(rows), problem.entries};
  const unsigned blocks =
      checked_grid(problem.check, int64_t{problem.entries} * plan.planes * plan.slices);
  dispatch_computed_in<float>(rows.dtype, [&]<class T>() {
    (plan.slice_quads == 1 ? launch<T, 1> : launch<T, 2>)(job, blocks, stream);
  });
}

}  // namespace warpgather::lsh
