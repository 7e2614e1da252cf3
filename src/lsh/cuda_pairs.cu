// The weighted sums, bucket by bucket, on tensor cores.
//
// A block copies a stage's rows to shared memory, and its warps take tiles of 16 receivers. A row
// is read once and added to once for each hash, however skewed the buckets are. A bucket that is
// too large for a stage goes by A (B^T C) instead of (A B^T) C, which is linear in its size.
#include <cuda_pipeline.h>

#include "common/cuda/exchange.cuh"
#include "lsh/cuda_row_tile.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kMostThreads = 256;

struct Job {
  Buckets buckets;
  Pairs pairs;
  int32_t entries;
  int32_t first_hash;
  int32_t hashes;
  int32_t lines;
};

// Rows of a stage.
struct alignas(4) TileRows {
  uint8_t first;
  uint8_t count;
  uint8_t first_other;
  uint8_t others;
};

// A width of the weights' channels and one of the values'.
struct Pass {
  int32_t weight_channel;
  int32_t value_channel;
};

template <class Real, int kWidth>
class StageWorker {
  using Row = SharedRow<Real, kWidth>;
  using Sums = RowTile<Real, kWidth>;

 public:
  static int shared_bytes(int rows) {
    return rows * (2 * sizeof(Row) + sizeof(int32_t) + sizeof(TileRows)) + sizeof(int32_t);
  }

  __device__ __forceinline__ StageWorker(const Job& job, void* shared)
      : job_(job), pairs_(job.pairs), weights_(static_cast<Row*>(shared)) {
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
  __device__ __forceinline__ Row* values() const { return weights_ + capacity(); }
  __device__ __forceinline__ int32_t* tokens() const {
    return reinterpret_cast<int32_t*>(values() + capacity());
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
               : 0;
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

  // Only those tokens have values whose partners receive sums.
  __device__ __forceinline__ void start_copies(const Pass& pass, int count,
                                               bool with_values) const {
    constexpr int kRowPackets = kWidth * sizeof(Real) / kPacketBytes;
    constexpr int kQuadPackets = sizeof(Quad<Real>) / kPacketBytes;
    const int packet = threadIdx.x % kRowPackets;
    const bool is_value = threadIdx.x / kRowPackets % 2 != 0;
    const int32_t row_bytes = (is_value ? pairs_.value_width : pairs_.weight_width) * sizeof(Real);
    const std::byte* source = (is_value ? pairs_.values : pairs_.weights) +
                              int64_t{entry_} * job_.buckets.tokens * row_bytes +
                              (is_value ? pass.value_channel : pass.weight_channel) * sizeof(Real) +
                              packet * kPacketBytes;
    const int place =
        is_value ? value_place(packet / kQuadPackets) * kQuadPackets + packet % kQuadPackets
                 : packet;
    std::byte* target =
        reinterpret_cast<std::byte*>(is_value ? values() : weights_) + place * kPacketBytes;
    const int32_t queries = job_.buckets.queries;
    const int32_t first = !is_value || receives(kKeys) ? 0 : queries;
    const int32_t end = is_value && !with_values          ? 0
                        : !is_value || receives(kQueries) ? INT32_MAX
                                                          : queries;
#pragma unroll 4
    for (int row = threadIdx.x / (2 * kRowPackets); row < count;
         row += blockDim.x / (2 * kRowPackets)) {
      const int32_t token = tokens()[row];
      if (token < first || token >= end) continue;
      __pipeline_memcpy_async(target + row * sizeof(Row), offset_by(source, token, row_bytes),
                              kPacketBytes);
    }
    __pipeline_commit();
  }

  __device__ __forceinline__ static void await_copies() {
    __pipeline_wait_prior(0);
    __syncthreads();
  }

  __device__ __forceinline__ void add_to_sums(const Sums& sums, const Pass& pass, int first,
                                              int count) const {
    sums.add_to(count, job_.lines, [&](int row) {
      return offset_by(sums_ + pass.value_channel, tokens()[first + row],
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
                   static_cast<uint8_t>(min(counts[side] - done, kTileRows)),
                   static_cast<uint8_t>(firsts[1 - side]), static_cast<uint8_t>(counts[1 - side])};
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
        Sums sums;
        sums.add_pairs(weights_ + tile.first, tile.count, weights_ + tile.first_other,
                       values() + tile.first_other, tile.others);
        add_to_sums(sums, pass, tile.first, tile.count);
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
    Sums total;
    for_each_piece(pass, first, count, true, [&](int rows) {
      Sums sums;
#pragma unroll 1
      for (int row = share * kTileColumns; row < rows; row += shares * kTileColumns) {
        sums.add_outer_products(weights_, channel, values(), row, rows);
      }
      total.add(sums);
    });
    for (int turn = 0; turn < shares; ++turn) {
      __syncthreads();
      if (turn == share) total.store(values() + channel, turn > 0);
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
            const int count = min(rows - first, kTileRows);
            Sums sums;
            sums.add_matrix_product(weights_ + first, count, values());
            add_to_sums(sums, pass, first, count);
          }
        });
      });
    }
  }

  const Job& job_;
  const Pairs& pairs_;
  Row* weights_;
  Real* sums_;
  int32_t entry_;
  int32_t task_;
};

template <class Real, int kWidth>
__global__ void __launch_bounds__(kMostThreads, 2) pair_kernel(const __grid_constant__ Job job) {
  extern __shared__ uint4 shared[];
  StageWorker<Real, kWidth>(job, shared).run();
}

template <class Real, int kWidth>
void launch(const Problem& problem, Job job, cudaStream_t stream) {
  const PairPlan& plan = job.pairs.plan;
  const int bytes = StageWorker<Real, kWidth>::shared_bytes(plan.stage_rows);
  allow_shared_memory(pair_kernel<Real, kWidth>, bytes);
  for (; job.first_hash < problem.hashes; job.first_hash += plan.launch_hashes) {
    job.hashes = smaller(plan.launch_hashes, problem.hashes - job.first_hash);
    const unsigned blocks =
        checked_grid(problem.check, int64_t{problem.entries} * job.hashes * plan.blocks);
    pair_kernel<Real, kWidth><<<blocks, plan.threads, bytes, stream>>>(job);
    check_launch();
  }
}

}  // namespace

void launch_pair_sums(const Problem& problem, const Buckets& buckets, const Pairs& pairs,
                      cudaStream_t stream) {
  const Job job{
      .buckets = buckets, .pairs = pairs, .entries = problem.entries, .lines = knob("LINES", 1)};
  if (problem.real == DType::float64) return launch<double, 32>(problem, job, stream);
  if (pairs.plan.width == 32) return launch<float, 32>(problem, job, stream);
  launch<float, 64>(problem, job, stream);
}

}  // namespace warpgather::lsh
