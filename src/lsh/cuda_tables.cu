// The plain sum, through hash tables that never leave shared memory.
//
// A block has kQuad channels of one entry: so few that a chunk of rows fits beside the tables of a
// group of hashes. It fills the tables from the sorted terms, of which every thread has as many
// however skewed the buckets are, and then adds up each receiver's slots.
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
  int32_t entries_ahead;
};

// Leaves what belongs to an unfinished bucket in the carries.
template <bool kTableIsEmpty, class T>
__device__ __forceinline__ void add_run(const uint4* terms, uint4 next, int run,
                                        const Quad<T>* rows, Sum* table, Carries& carries) {
  Sum sum{};
  Term term{};
#pragma unroll 2
  for (int left = run / 4; left > 0; --left) {
    const Term four[4]{{next.x}, {next.y}, {next.z}, {next.w}};
    terms += kTableThreads;
    if (left > 1) next = __ldg(terms);
    Quad<T> found[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) found[i] = read_whole(rows + four[i].token());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      term = four[i];
      sum += widened<float>(found[i]);
      if (!term.is_last()) continue;
      if constexpr (!kTableIsEmpty) sum += table[term.slot()];
      table[term.slot()] = sum;
      sum = {};
    }
  }
  carries.sums[threadIdx.x] = sum;
  carries.slots[threadIdx.x] = term.is_last() ? Term::kNoSlot : term.slot();
}

// The first thread with a carry for a slot adds them all, in order.
__device__ __forceinline__ void add_carries(const Carries& carries, int group_hashes, Sum* table) {
  const int thread = threadIdx.x;
  const uint32_t slot = carries.slots[thread];
  if (slot == Term::kNoSlot) return;
  if (thread >= group_hashes && carries.slots[thread - group_hashes] == slot) return;
  Sum sum = table[slot];
  for (int other = thread; other < kTableThreads && carries.slots[other] == slot;
       other += group_hashes) {
    sum += carries.sums[other];
  }
  table[slot] = sum;
}

template <int kOctets>
__device__ __forceinline__ void look_up(const uint4* lookups, int32_t tokens, const Sum* table,
                                        bool has_sums, Sum* sums) {
#pragma unroll 2
  for (int32_t token = threadIdx.x; token < tokens; token += kTableThreads) {
    uint4 octets[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) octets[i] = __ldg(lookups + i * tokens + token);
    Sum earlier{};
    if (has_sums) earlier = sums[token];
    Sum sum{};
#pragma unroll
    for (const uint4& octet : octets) {
#pragma unroll
      for (const uint32_t two : {octet.x, octet.y, octet.z, octet.w}) {
        sum += table[two & 0xffff];
        sum += table[two >> 16];
      }
    }
    sums[token] = sum += earlier;
  }
}

// Asks for this block's share of `count` things.
template <class AddressOf>
__device__ __forceinline__ void prefetch_share(int32_t count, int32_t slice, int32_t slices,
                                               const AddressOf& address_of) {
  const int32_t each = (count + slices - 1) / slices;
  const int32_t end = min((slice + 1) * each, count);
  for (int32_t i = slice * each + threadIdx.x; i < end; i += kTableThreads) prefetch(address_of(i));
}

// With one block to a multiprocessor, nothing hides the wait for its first rows and terms.
template <class T>
__device__ __forceinline__ void prefetch_chunk(const Job& job, int32_t entry, int32_t group,
                                               int32_t chunk, int32_t slice) {
  constexpr int kLineBytes = 128;
  const TablePlan& plan = job.tables.plan;
  const auto* terms = reinterpret_cast<const std::byte*>(terms_of(job.tables, entry, group, chunk));
  prefetch_share(plan.run * kTableThreads * sizeof(Term) / kLineBytes, slice, plan.slices,
                 [&](int32_t line) { return terms + line * kLineBytes; });
  if (!job.rows.is_aligned) return;
  const Rows& rows = job.rows.rows;
  const int32_t first = chunk * plan.chunk_tokens;
  const T* data = static_cast<const T*>(rows.data) + rows.offset(entry, first);
  const int32_t count = min(plan.chunk_tokens, job.buckets.size(1 - job.tables.side) - first);
  for (int32_t channel = 0; channel < rows.channels; channel += kLineBytes / 2 / sizeof(T)) {
    prefetch_share(count, slice, plan.slices,
                   [&](int32_t token) { return data + token * rows.token_stride + channel; });
  }
}

template <class T>
__global__ void __launch_bounds__(kTableThreads, 1) table_kernel(const __grid_constant__ Job job) {
  extern __shared__ Sum table[];
  const Buckets& buckets = job.buckets;
  const Tables& tables = job.tables;
  const TablePlan& plan = tables.plan;
  const int slots = table_slots(plan, buckets);
  Carries& carries = *reinterpret_cast<Carries*>(table + slots);
  auto* rows = reinterpret_cast<Quad<T>*>(&carries + 1);

  const int32_t slice = blockIdx.x % plan.slices;
  const int32_t plane = blockIdx.x / plan.slices % plan.planes;
  const int32_t entry = blockIdx.x / plan.slices / plan.planes;
  const int32_t receivers = buckets.size(tables.side);
  const int32_t givers = buckets.size(1 - tables.side);
  Sum* sums = reinterpret_cast<Sum*>(tables.sums) +
              ((int64_t{plane} * job.entries + entry) * plan.slices + slice) * receivers;

  const auto read_rows = [&](int32_t first) {
    constexpr int kEach = kMostChunkTokens / kTableThreads;
    const int32_t count = min(job.tables.plan.chunk_tokens, givers - first);
    const int64_t first_row = job.rows.rows.offset(entry, first);
    with_reader<T>(job.rows, [&](const auto& read) {
      Quad<T> found[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int token = threadIdx.x + i * kTableThreads;
        if (token < count) found[i] = read(first_row + token * job.rows.rows.token_stride, slice);
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int token = threadIdx.x + i * kTableThreads;
        if (token < count) rows[token] = found[i];
      }
    });
  };

  for (int32_t group = plane; group < plan.groups; group += plan.planes) {
    const bool has_hash =
        group * plan.group_hashes + (threadIdx.x & (plan.group_hashes - 1)) < buckets.hashes;
    for (int32_t chunk = 0; chunk < plan.chunks; ++chunk) {
      const uint4* terms = terms_of(tables, entry, group, chunk) + threadIdx.x;
      const uint4 first = has_hash ? __ldg(terms) : uint4{};
      if (plan.chunks > 1 || group == plane) read_rows(chunk * plan.chunk_tokens);
      if (chunk == 0) {
        if (group != plane) __syncthreads();
        for (int slot = threadIdx.x; slot < slots; slot += kTableThreads) table[slot] = {};
      }
      __syncthreads();
      if (job.entries_ahead == 0) {
      } else if (chunk + 1 < plan.chunks) {
        prefetch_chunk<T>(job, entry, group, chunk + 1, slice);
      } else {
        const uint4* lookups = lookups_of(tables, entry, group, receivers);
        prefetch_share(plan.octets() * receivers / 8, slice, plan.slices,
                       [&](int32_t line) { return lookups + 8 * line; });
        if (group + plan.planes < plan.groups) {
          prefetch_chunk<T>(job, entry, group + plan.planes, 0, slice);
        } else if (entry + job.entries_ahead < job.entries) {
          prefetch_chunk<T>(job, entry + job.entries_ahead, plane, 0, slice);
        }
      }
      if (!has_hash) {
        carries.slots[threadIdx.x] = Term::kNoSlot;
      } else if (chunk == 0) {
        add_run<true>(terms, first, plan.run, rows, table, carries);
      } else {
        add_run<false>(terms, first, plan.run, rows, table, carries);
      }
      __syncthreads();
      add_carries(carries, plan.group_hashes, table);
    }
    __syncthreads();
    const uint4* lookups = lookups_of(tables, entry, group, receivers);
    if (plan.octets() == 1) {
      look_up<1>(lookups, receivers, table, group != plane, sums);
    } else {
      look_up<2>(lookups, receivers, table, group != plane, sums);
    }
  }
}

}  // namespace

void launch_table_sums(const Problem& problem, const Buckets& buckets, const Tables& tables,
                       const Rows& rows, cudaStream_t stream) {
  const TablePlan& plan = tables.plan;
  dispatch_computed_in<float>(rows.dtype, [&]<class T>() {
    const int bytes = table_slots(plan, buckets) * sizeof(Sum) + sizeof(Carries) +
                      plan.chunk_tokens * sizeof(Quad<T>);
    allow_shared_memory(table_kernel<T>, bytes);
    table_kernel<T>
        <<<checked_grid(problem.check, int64_t{problem.entries} * plan.planes * plan.slices),
           kTableThreads, bytes, stream>>>(
            {buckets, tables, quads_of(rows), problem.entries,
             knob("AHEAD",
                  static_cast<int32_t>(ceil_div(multiprocessors(), plan.planes * plan.slices)))});
  });
  check_launch();
}

}  // namespace warpgather::lsh
