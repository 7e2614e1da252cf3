// The weighted sums, bucket by bucket, on tensor cores.
//
// A block copies a stage's rows to shared memory, and its warps take tiles of 16 receivers. A row
// is read once and added to once for each hash, however skewed the buckets are. A bucket that is
// too large for a stage goes by A (B^T C) instead of (A B^T) C, which is linear in its size.
#include "common/cuda/exchange.cuh"
#include "lsh/cuda_row_tile.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kMostThreads = 256;
constexpr int32_t kNoToken = -1;

struct Job {
  Buckets buckets;
  Pairs pairs;
  int32_t entries;
  int32_t first_hash;
  int32_t hashes;
  uint32_t high_bits;
};

// Rows of a stage.
struct alignas(4) TileRows {
  uint8_t first;
  uint8_t last;
  uint8_t first_other;
  uint8_t last_other;
};

// A width of the weights' channels and one of the values'.
struct Pass {
  int32_t weight_channel;
  int32_t value_channel;
};

template <class Real, int kWidth>
class StageWorker {
  using Rows = SharedRows<Real, kWidth>;
  using Sums = RowTile<Real, kWidth>;

 public:
  static int shared_bytes(int rows) {
    return rows * (2 * Rows::kRowBytes + sizeof(int32_t) + sizeof(TileRows)) + sizeof(int32_t);
  }

  __device__ __forceinline__ StageWorker(const Job& job, std::byte* shared)
      : job_(job), pairs_(job.pairs), shared_(shared) {
    const uint32_t local_task = blockIdx.x / pairs_.plan.blocks;
    entry_ = local_task / job.hashes;
    const int32_t hash = local_task % job.hashes;
    task_ = entry_ * job.buckets.hashes + job.first_hash + hash;
    const int64_t plane = pairs_.plan.planes > 1 ? hash : 0;
    sums_ = reinterpret_cast<Real*>(pairs_.sums) +
            ((plane * job.entries + entry_) * pairs_.receivers - pairs_.first_receiver) *
                pairs_.value_width;
  }

  // The next stage and its tokens are fetched while this one's rows are on their way.
  __device__ __forceinline__ void run() const {
    const int32_t count = pairs_.stage_counts[task_];
    const int32_t step = pairs_.plan.blocks;
    const auto stage_at = [&](int32_t index) {
      return index < count ? pairs_.stages[int64_t{task_} * pairs_.plan.most_stages + index]
                           : Stage{};
    };
    int32_t index = blockIdx.x % step;
    Stage stage = stage_at(index);
    int32_t token = token_of(stage.first, stage.rows);
    for (; index < count; index += step) {
      const Stage next = stage_at(index + step);
      const auto fetch_next = [&] { token = token_of(next.first, next.rows); };
      if (stage.rows <= capacity()) {
        add_small(stage, token, fetch_next);
      } else {
        add_large(stage);
        fetch_next();
      }
      stage = next;
    }
  }

 private:
  __device__ __forceinline__ int capacity() const { return pairs_.plan.stage_rows; }
  __device__ __forceinline__ Rows weights() const { return Rows(shared_); }
  __device__ __forceinline__ Rows values() const {
    return Rows(shared_ + capacity() * Rows::kRowBytes);
  }
  __device__ __forceinline__ int32_t* tokens() const {
    return reinterpret_cast<int32_t*>(shared_ + 2 * capacity() * Rows::kRowBytes);
  }
  __device__ __forceinline__ TileRows* tiles() const {
    return reinterpret_cast<TileRows*>(tokens() + capacity());
  }
  __device__ __forceinline__ int32_t& tile_count() const { return tokens()[2 * capacity()]; }
  __device__ __forceinline__ int warps() const { return blockDim.x / kWarpSize; }

  __device__ __forceinline__ bool receives(int side) const {
    return side == kQueries ? pairs_.first_receiver == 0
                            : pairs_.first_receiver + pairs_.receivers > job_.buckets.queries;
  }

  __device__ __forceinline__ const Match* matches(const Stage& stage) const {
    return pairs_.matches + int64_t{task_} * (pairs_.plan.most_matches + 1) + stage.first_match;
  }

  // For this thread's row, of those from `first` in the task's order.
  __device__ __forceinline__ int32_t token_of(int32_t first, int32_t count) const {
    return threadIdx.x < count
               ? pairs_.order[int64_t{task_} * job_.buckets.tokens + first + threadIdx.x]
               : kNoToken;
  }

  // Ends all use of the rows in shared memory, and names the next.
  __device__ __forceinline__ void set_tokens(int32_t token) const {
    __syncthreads();
    if (threadIdx.x < capacity()) tokens()[threadIdx.x] = token;
    if (threadIdx.x == 0) tile_count() = 0;
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pass(const Body& body) const {
    for (int32_t value = 0; value < pairs_.value_width; value += kWidth) {
      for (int32_t weight = 0; weight < pairs_.weight_width; weight += kWidth)
        body(Pass{weight, value});
    }
  }

  // A thread copies the same packet of eight rows at a time. Only those tokens have values whose
  // partners receive sums.
  __device__ __forceinline__ void start_copies(const Pass& pass, int count,
                                               bool with_values) const {
    constexpr int kRowThreads = 2 * Rows::kRowPackets;
    struct alignas(16) Eight {
      int32_t at[8];
    };
    const int packet = threadIdx.x % Rows::kRowPackets;
    const bool is_value = threadIdx.x % kRowThreads >= Rows::kRowPackets;
    const int32_t row_bytes = (is_value ? pairs_.value_width : pairs_.weight_width) * sizeof(Real);
    const std::byte* source = (is_value ? pairs_.values : pairs_.weights) +
                              int64_t{entry_} * job_.buckets.tokens * row_bytes +
                              (is_value ? pass.value_channel : pass.weight_channel) * sizeof(Real) +
                              packet * kPacketBytes;
    const Rows target = is_value ? values() : weights();
    const uint32_t queries = job_.buckets.queries;
    const uint32_t first = !is_value || receives(kKeys) ? 0 : queries;
    const uint32_t end = !is_value || receives(kQueries) ? job_.buckets.tokens : queries;
    const uint32_t wanted = is_value && !with_values ? 0 : end - first;
#pragma unroll 1
    for (int row = threadIdx.x / kRowThreads * 8; row < count;
         row += blockDim.x / kRowThreads * 8) {
      const Eight eight = *reinterpret_cast<const Eight*>(tokens() + row);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        start_copy(target.packet(i, packet) + row * Rows::kRowBytes,
                   offset_by(source, eight.at[i], row_bytes), eight.at[i] - first < wanted);
      }
    }
  }

  __device__ __forceinline__ void add_to_sums(const Sums& sums, const Pass& pass,
                                              RowRange own) const {
    sums.add_to(own, [&](int row) {
      return offset_by(sums_ + pass.value_channel, tokens()[row],
                       pairs_.value_width * sizeof(Real));
    });
  }

  __device__ __forceinline__ void list_tiles(const Stage& stage) const {
    if (threadIdx.x >= stage.matches) return;
    const Match* match = matches(stage) + threadIdx.x;
    const int firsts[2]{match->first - stage.first, match->first - stage.first + match->queries};
    const int counts[2]{match->queries, match[1].first - match->first - match->queries};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!receives(side)) continue;
      TileRows* tile =
          tiles() + atomicAdd(&tile_count(), (counts[side] + kTileRows - 1) / kTileRows);
#pragma unroll 1
      for (int done = 0; done < counts[side]; done += kTileRows) {
        *tile++ = {static_cast<uint8_t>(firsts[side] + done),
                   static_cast<uint8_t>(firsts[side] + min(done + kTileRows, counts[side]) - 1),
                   static_cast<uint8_t>(firsts[1 - side]),
                   static_cast<uint8_t>(firsts[1 - side] + counts[1 - side] - 1)};
      }
    }
  }

  // A thread adds to the same sums in every pass, so passes add in order.
  template <class Meanwhile>
  __device__ __forceinline__ void add_small(const Stage& stage, int32_t token,
                                            const Meanwhile& meanwhile) const {
    set_tokens(token);
    for_each_pass([&](const Pass& pass) {
      const bool is_first = pass.weight_channel == 0 && pass.value_channel == 0;
      if (!is_first) __syncthreads();
      start_copies(pass, stage.rows, true);
      if (is_first) {
        meanwhile();
        list_tiles(stage);
      }
      await_copies();
      const int count = tile_count();
      for (int index = warp_in_block(); index < count; index += warps()) {
        const TileRows tile = tiles()[index];
        const RowRange own{tile.first, tile.last};
        Sums sums(job_.high_bits);
        sums.add_pairs(weights(), values(), own, {tile.first_other, tile.last_other});
        add_to_sums(sums, pass, own);
      }
    });
  }

  // Calls `body(rows)` with each piece of a long list of tokens in shared memory.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(const Pass& pass, int32_t first, int32_t count,
                                                 bool with_values, const Body& body) const {
    int32_t token = token_of(first, count);
    for (int32_t done = 0; done < count; done += capacity()) {
      const int rows = min(count - done, capacity());
      set_tokens(token);
      start_copies(pass, rows, with_values);
      token = token_of(first + done + rows, count - done - rows);
      await_copies();
      body(rows);
    }
  }

  // Leaves weights^T x values in the place of the values. A warp has 16 of its rows, and a share
  // of the tokens.
  __device__ __forceinline__ void make_matrix(const Pass& pass, int32_t first,
                                              int32_t count) const {
    constexpr int kMatrixTiles = kWidth / kTileRows;
    const int channel = warp_in_block() % kMatrixTiles * kTileRows;
    const int share = warp_in_block() / kMatrixTiles;
    const int shares = warps() / kMatrixTiles;
    Sums total(job_.high_bits);
    for_each_piece(pass, first, count, true, [&](int rows) {
      Sums sums(job_.high_bits);
#pragma unroll 1
      for (int row = share * kTileColumns; row < rows; row += shares * kTileColumns) {
        sums.add_outer_products(weights(), channel, values(), {row, rows - 1});
      }
      total.add(sums);
    });
    for (int turn = 0; turn < shares; ++turn) {
      __syncthreads();
      if (turn == share) total.store(values(), channel, turn > 0);
    }
  }

  __device__ __forceinline__ void add_large(const Stage& stage) const {
    const int32_t queries = matches(stage)->queries;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      if (!receives(side)) continue;
      const auto first_of = [&](int party) {
        return stage.first + (party == kQueries ? 0 : queries);
      };
      const auto count_of = [&](int party) {
        return party == kQueries ? queries : stage.rows - queries;
      };
      for_each_pass([&](const Pass& pass) {
        make_matrix(pass, first_of(1 - side), count_of(1 - side));
        for_each_piece(pass, first_of(side), count_of(side), false, [&](int rows) {
          for (int first = warp_in_block() * kTileRows; first < rows;
               first += warps() * kTileRows) {
            const RowRange own{first, min(first + kTileRows, rows) - 1};
            Sums sums(job_.high_bits);
            sums.add_matrix_product(weights(), own, values());
            add_to_sums(sums, pass, own);
          }
        });
      });
    }
  }

  const Job& job_;
  const Pairs& pairs_;
  std::byte* shared_;
  Real* sums_;
  int32_t entry_;
  int32_t task_;
};

template <class Real, int kWidth, int kB = 2>
__global__ void __launch_bounds__(kMostThreads, kB) pair_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) std::byte shared[];
  StageWorker<Real, kWidth>(job, shared).run();
}

template <class Real, int kWidth>
void launch(const Problem& problem, Job job, cudaStream_t stream) {
  const PairPlan& plan = job.pairs.plan;
  const int bytes = StageWorker<Real, kWidth>::shared_bytes(plan.stage_rows);
  auto kernel = pair_kernel<Real, kWidth>;
  if constexpr (kWidth == 64)
    if (knob("KB", 2) == 3) kernel = pair_kernel<Real, kWidth, 3>;
  allow_shared_memory(kernel, bytes);
  for (; job.first_hash < problem.hashes; job.first_hash += plan.launch_hashes) {
    job.hashes = smaller(plan.launch_hashes, problem.hashes - job.first_hash);
    const unsigned blocks =
        checked_grid(problem.check, int64_t{problem.entries} * job.hashes * plan.blocks);
    kernel<<<blocks, plan.threads, bytes, stream>>>(job);
    check_launch();
  }
}

}  // namespace

void launch_pair_sums(const Problem& problem, const Buckets& buckets, const Pairs& pairs,
                      cudaStream_t stream) {
  const Job job{
      .buckets = buckets, .pairs = pairs, .entries = problem.entries, .high_bits = kTensorCoreBits};
  if (problem.real == DType::float64) return launch<double, 32>(problem, job, stream);
  if (pairs.plan.width == 32) return launch<float, 32>(problem, job, stream);
  launch<float, 64>(problem, job, stream);
}

}  // namespace warpgather::lsh
