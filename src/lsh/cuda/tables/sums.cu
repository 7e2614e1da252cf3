// The plain sum, through hash tables that never leave shared memory.
//
// Work:     a block owns a slice of 4 or 8 channels of one entry. Threads get equal shares of the
//           sorted terms, however skewed the buckets are, and then of the receivers.
// Shared:   a chunk of the rows, the tables of a group of hashes, and each thread's carry.
// Schedule: for each group, add the terms to the tables, add the carries of buckets that span
//           threads, and look up each receiver's slots. Its sums stay in registers between groups.
// Limit:    shared-memory bandwidth.
#include "cuda/launch.cuh"
#include "lsh/cuda/tables/terms.cuh"
#include "lsh/cuda/vec4.cuh"

namespace warpgather::lsh {
namespace {

using Sum = Vec4<float>;

// What a thread had summed when its run ended within a bucket.
struct Carries {
  Sum sums[kTableThreads];
  uint32_t slots[kTableThreads];
};

struct Job {
  Buckets buckets;
  Tables tables;
  Vec4Rows rows;
  int32_t entries;
};

// A thread has one Vec4 of the slice.
template <class T, int kSliceVec4s>
class TableWorker {
  static constexpr int kRuns = kTableThreads / kSliceVec4s;

 public:
  static int shared_bytes(const Job& job) {
    const TablePlan& plan = job.tables.plan;
    return sizeof(Carries) + kSliceVec4s * (table_slots(plan, job.buckets) * sizeof(Sum) +
                                            plan.chunk_tokens * sizeof(Vec4<T>));
  }

  __device__ __forceinline__ TableWorker(const Job& job, Carries* shared)
      : job_(job),
        plan_(job.tables.plan),
        carries_(*shared),
        table_(reinterpret_cast<Sum*>(shared + 1) + own_vec4()),
        rows_(reinterpret_cast<Vec4<T>*>(table_ - own_vec4() +
                                         table_slots(plan_, job.buckets) * kSliceVec4s) +
              own_vec4()) {}

  // The sums of a thread's first receivers stay in its registers from one group to the next.
  __device__ __forceinline__ void run() const {
    const int32_t tokens = job_.buckets.size(job_.tables.side);
    Sum* sums =
        reinterpret_cast<Sum*>(job_.tables.sums) + threadIdx.x +
        ((int64_t{plane_} * job_.entries + entry_) * plan_.slices + slice_) * tokens * kSliceVec4s;
    const int32_t own_tokens = (tokens - own_run() + kRuns - 1) / kRuns;
    if (plan_.chunks == 1) read_rows(0);
    Sum held[kHeld]{};
    for (int32_t group = plane_; group < plan_.groups; group += plan_.planes) {
      add_chunks(group);
      const auto* lookups = lookups_of<kSliceVec4s>(job_.tables, entry_, group, tokens);
      look_up(lookups, tokens, 0, held, [&] {
        add_carries();
        __syncthreads();
      });
#pragma unroll 1
      for (int32_t done = kHeld; done * kRuns < tokens; done += kBatch) {
        Sum batch[kBatch]{};
        Sum* first = sums + done * kTableThreads;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (group != plane_ && done + i < own_tokens) batch[i] = first[i * kTableThreads];
        }
        look_up(lookups, tokens, done, batch, [] {});
        write(batch, own_tokens - done, first);
      }
    }
    write(held, own_tokens, sums);
  }

 private:
  static constexpr int kHeld = kMostChunkTokens / kRuns;
  static constexpr int kBatch = 4;
  static constexpr int kAhead = 2;  // Loads of terms in flight.

  __device__ __forceinline__ static int own_vec4() { return threadIdx.x % kSliceVec4s; }
  __device__ __forceinline__ static int own_run() { return threadIdx.x / kSliceVec4s; }
  __device__ __forceinline__ Sum& slot(uint32_t index) const { return table_[index * kSliceVec4s]; }

  __device__ __forceinline__ void read_rows(int32_t chunk) const {
    constexpr int kInFlight = 8;
    const Rows& rows = job_.rows.rows;
    const int32_t first = chunk * plan_.chunk_tokens;
    const int32_t count = min(plan_.chunk_tokens, job_.buckets.size(1 - job_.tables.side) - first);
    const int64_t first_row = rows.offset(entry_, first);
    with_reader<T>(job_.rows, [&](const auto& read) {
#pragma unroll 1
      for (int token = own_run(); token < count; token += kInFlight * kRuns) {
        Vec4<T> found[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          found[i] = read(first_row + min(token + i * kRuns, count - 1) * rows.token_stride,
                          slice_ * kSliceVec4s + own_vec4());
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (token + i * kRuns < count) rows_[(token + i * kRuns) * kSliceVec4s] = found[i];
        }
      }
    });
  }

  // Fills the tables, but for the last chunk's carries.
  __device__ __forceinline__ void add_chunks(int32_t group) const {
    for (int32_t chunk = 0; chunk < plan_.chunks; ++chunk) {
      const uint4* terms = terms_of(job_.tables, entry_, group, chunk) + own_run();
      uint4 ahead[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) ahead[i] = read_terms(terms, i);
      if (chunk > 0) {
        add_carries();
      } else {
        if (group != plane_) __syncthreads();
        for (int index = own_run(); index < table_slots(plan_, job_.buckets); index += kRuns)
          slot(index) = {};
      }
      if (plan_.chunks > 1) read_rows(chunk);
      __syncthreads();
      if (chunk == 0) {
        add_run<true>(terms, ahead);
      } else {
        add_run<false>(terms, ahead);
      }
    }
  }

  // Past the end, the last again: a load with a condition is followed by moves that wait for it.
  __device__ __forceinline__ uint4 read_terms(const uint4* terms, int step) const {
    return Vec<uint32_t, 4>::read_now(terms + min(step, plan_.run / 4 - 1) * kRuns).words;
  }

  // Leaves what belongs to an unfinished bucket in the carries.
  template <bool kTablesAreEmpty>
  __device__ __forceinline__ void add_run(const uint4* terms, uint4 (&ahead)[kAhead]) const {
    Sum sum{};
    Term term{Term::kLast};
    const auto add_four = [&](const uint4& words) {
      const Term four[4]{{words.x}, {words.y}, {words.z}, {words.w}};
      Vec4<T> found[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) found[i] = read_whole(rows_ + four[i].token() * kSliceVec4s);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Into the new row's registers: the old sum's may still be waiting to be stored.
        Sum row = widened<float>(found[i]);
        if (!term.is_last()) row += sum;
        sum = row;
        term = four[i];
        if (!term.is_last()) continue;
        if constexpr (!kTablesAreEmpty) sum += slot(term.slot());
        slot(term.slot()) = sum;
      }
    };
    const int steps = plan_.run / 4;
    int step = 0;
#pragma unroll 1
    for (; step + kAhead <= steps; step += kAhead) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        add_four(ahead[i]);
        ahead[i] = read_terms(terms, step + kAhead + i);
        __syncwarp();
      }
    }
#pragma unroll
    for (int i = 0; i < kAhead - 1; ++i) {
      if (step + i < steps) add_four(ahead[i]);
    }
    carries_.sums[threadIdx.x] = sum;
    carries_.slots[threadIdx.x] = term.is_last() ? Term::kNoSlot : term.slot();
  }

  // The first thread with a carry for a slot adds them all, in order.
  __device__ __forceinline__ void add_carries() const {
    __syncthreads();
    const int thread = threadIdx.x;
    const int apart = plan_.group_hashes * kSliceVec4s;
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

  // For this thread's receivers after the first `done`. `finish_tables` is called while their
  // first slots are on the way.
  template <int kCount, class Finish>
  __device__ __forceinline__ void look_up(const Lookup<kSliceVec4s>* lookups, int32_t tokens,
                                          int32_t done, Sum (&sums)[kCount],
                                          const Finish& finish_tables) const {
    using Slots = Vec<uint32_t, sizeof(*lookups) / sizeof(uint32_t)>;
#pragma unroll 1
    for (int bundle = 0; bundle < plan_.bundles(); ++bundle, lookups += tokens) {
      const auto read = [&](int i) {
        return Slots::read_now(lookups + min((done + i) * kRuns + own_run(), tokens - 1));
      };
      constexpr int kInFlight = smaller(kCount, 4 * kSliceVec4s);
      Slots ahead[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) ahead[i] = read(i);
      if (bundle == 0) finish_tables();
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i % kBatch == 0 && (done + i) * kRuns >= tokens) break;
        uint32_t words[Slots::kBytes / sizeof(uint32_t)];
        memcpy(words, ahead + i % kInFlight, sizeof(words));
#pragma unroll
        for (const uint32_t two : words) {
          sums[i] += slot(two & 0xffff);
          sums[i] += slot(two >> 16);
        }
        if (i + kInFlight < kCount) ahead[i % kInFlight] = read(i + kInFlight);
        if (i % 2 == 1) __syncwarp();
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void write(const Sum (&sums)[kCount], int32_t count,
                                               Sum* target) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) target[i * kTableThreads] = sums[i];
    }
  }

  const Job& job_;
  const TablePlan& plan_;
  Carries& carries_;
  Sum* table_;
  Vec4<T>* rows_;
  const int32_t slice_ = blockIdx.x % plan_.slices;
  const int32_t plane_ = blockIdx.x / plan_.slices % plan_.planes;
  const int32_t entry_ = blockIdx.x / plan_.slices / plan_.planes;
};

template <class T, int kSliceVec4s>
__global__ void __launch_bounds__(kTableThreads, 1) table_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) Carries shared[];
  TableWorker<T, kSliceVec4s>(job, shared).run();
}

template <class T, int kSliceVec4s>
void launch(const Job& job, unsigned blocks, cudaStream_t stream) {
  const int bytes = TableWorker<T, kSliceVec4s>::shared_bytes(job);
  launch_kernel(table_kernel<T, kSliceVec4s>, Grid(blocks, kTableThreads, bytes, stream), job);
}

}  // namespace

void launch_table_sums(const Problem& problem, const Buckets& buckets, const Tables& tables,
                       const Rows& rows, cudaStream_t stream) {
  const TablePlan& plan = tables.plan;
  const Job job{buckets, tables, vec4s_of(rows), problem.entries};
  const unsigned blocks =
      checked_grid(problem.check, int64_t{problem.entries} * plan.planes * plan.slices);
  dispatch_computed_in<float>(rows.dtype, [&]<class T>() {
    (plan.slice_vec4s == 1 ? launch<T, 1> : launch<T, 2>)(job, blocks, stream);
  });
}

}  // namespace warpgather::lsh
