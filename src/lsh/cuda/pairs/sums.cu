// The weighted sums, bucket by bucket. A row is read once and added to once for each hash, however
// skewed the buckets are.
//
// Work:     a block takes some stages of one hash of one entry. A stage is a few buckets. A warp
//           takes a tile of 16 receivers, whose sums are mma fragments.
// Shared:   the stage's weights and values, swizzled; its tokens, exponents and list of tiles.
// Schedule: copy the rows asynchronously, and fetch the next stage's members meanwhile. Then find
//           (A B^T) C for each tile, and add it with vector atomics. A bucket that is too large for
//           a stage goes by A (B^T C), which is linear in its size.
// Limit:    the L2 cache's atomics, or memory once a head outgrows that cache.
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "lsh/cuda/pairs/double_tile.cuh"
#include "lsh/cuda/pairs/split_tile.cuh"

namespace warpgather::lsh {
namespace {

constexpr int32_t kNoToken = -1;

struct Job {
  Buckets buckets;
  Pairs pairs;
  int32_t entries;
  int32_t first_hash;
  int32_t hashes;
};

// Rows of a stage.
struct alignas(4) TileRows {
  uint8_t first;
  uint8_t last;
  uint8_t first_other;
  uint8_t last_other;
};

// What a block knows of the rows that follow this in its shared memory.
struct alignas(128) Lists {
  int32_t tokens[kPairThreads];
  int32_t weight_exponents[kPairThreads];
  int32_t term_exponents[kPairThreads];
  TileRows tiles[kPairThreads];
  int32_t tile_count;
};

// A width of the weights' channels and one of the values'.
struct Pass {
  int32_t weight_channel;
  int32_t value_channel;
};

template <class Tile>
class StageWorker {
  using Real = typename Tile::Real;
  static constexpr int kWidth = Tile::kWidth;
  static constexpr int kRowBytes = kWidth * sizeof(Real);
  static_assert(kWidth <= kPairWarps * kTileRows);

 public:
  static int shared_bytes(int rows) { return sizeof(Lists) + 2 * rows * kRowBytes; }

  __device__ __forceinline__ StageWorker(const Job& job, std::byte* shared)
      : job_(job),
        pairs_(job.pairs),
        lists_(*reinterpret_cast<Lists*>(shared)),
        rows_{{shared + sizeof(Lists)},
              {shared + sizeof(Lists) + capacity() * kRowBytes},
              lists_.weight_exponents,
              lists_.term_exponents} {
    const uint32_t local_task = blockIdx.x / pairs_.plan.blocks;
    entry_ = local_task / job.hashes;
    const int32_t hash = local_task % job.hashes;
    task_ = entry_ * job.buckets.hashes + job.first_hash + hash;
    const int64_t plane = pairs_.plan.planes > 1 ? hash : 0;
    sums_ = reinterpret_cast<Real*>(pairs_.sums) +
            ((plane * job.entries + entry_) * pairs_.receivers - pairs_.first_receiver) *
                pairs_.value_width;
  }

  // The next stage and its members are fetched while this one's rows are on their way.
  __device__ __forceinline__ void run() const {
    const int32_t count = pairs_.stage_counts[task_];
    const int32_t step = pairs_.plan.blocks;
    const auto stage_at = [&](int32_t index) {
      return index < count ? pairs_.stages[int64_t{task_} * pairs_.plan.most_stages + index]
                           : Stage{};
    };
    int32_t index = blockIdx.x % step;
    Stage stage = stage_at(index);
    Member member = member_of(stage.first, stage.rows);
    for (; index < count; index += step) {
      const Stage next = stage_at(index + step);
      const auto fetch_next = [&] { member = member_of(next.first, next.rows); };
      if (stage.rows <= capacity()) {
        add_small(stage, member, fetch_next);
      } else {
        add_large(stage);
        fetch_next();
      }
      stage = next;
    }
  }

 private:
  __device__ __forceinline__ int capacity() const { return pairs_.plan.stage_rows; }

  __device__ __forceinline__ bool receives(int side) const {
    return side == kQueries ? pairs_.first_receiver == 0
                            : pairs_.first_receiver + pairs_.receivers > job_.buckets.queries;
  }

  __device__ __forceinline__ const Match* matches(const Stage& stage) const {
    return pairs_.matches + int64_t{task_} * (pairs_.plan.most_matches + 1) + stage.first_match;
  }

  // For this thread's row, of those from `first` in the task's order.
  __device__ __forceinline__ Member member_of(int32_t first, int32_t count) const {
    if (threadIdx.x >= count) return {kNoToken};
    return pairs_.order[int64_t{task_} * job_.buckets.tokens + first + threadIdx.x];
  }

  // Ends all use of the rows in shared memory, and names the next.
  __device__ __forceinline__ void set_members(Member member) const {
    __syncthreads();
    lists_.tokens[threadIdx.x] = member.token;
    const int32_t weights = static_cast<int8_t>(member.exponents);
    lists_.weight_exponents[threadIdx.x] = weights;
    lists_.term_exponents[threadIdx.x] = weights + static_cast<int8_t>(member.exponents >> 8);
    if (threadIdx.x == 0) lists_.tile_count = 0;
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pass(const Body& body) const {
    for (int32_t value = 0; value < pairs_.value_width; value += kWidth) {
      for (int32_t weight = 0; weight < pairs_.weight_width; weight += kWidth)
        body(Pass{weight, value});
    }
  }

  // A thread copies the same vector of eight rows at a time. Only those tokens have values whose
  // partners receive sums.
  __device__ __forceinline__ void start_copies(const Pass& pass, int count,
                                               bool with_values) const {
    constexpr int kRowVecs = kRowBytes / kVecBytes;
    constexpr int kRowThreads = 2 * kRowVecs;
    struct alignas(16) Eight {
      int32_t at[8];
    };
    const int vec = threadIdx.x % kRowVecs;
    const bool is_value = threadIdx.x % kRowThreads >= kRowVecs;
    const int32_t row_bytes = (is_value ? pairs_.value_width : pairs_.weight_width) * sizeof(Real);
    const std::byte* source = (is_value ? pairs_.values : pairs_.weights) +
                              int64_t{entry_} * job_.buckets.tokens * row_bytes +
                              (is_value ? pass.value_channel : pass.weight_channel) * sizeof(Real) +
                              vec * kVecBytes;
    const auto target = is_value ? rows_.values : rows_.weights;
    const uint32_t queries = job_.buckets.queries;
    const uint32_t first = !is_value || receives(kKeys) ? 0 : queries;
    const uint32_t end = !is_value || receives(kQueries) ? job_.buckets.tokens : queries;
    const uint32_t wanted = is_value && !with_values ? 0 : end - first;
    const int32_t stored = !is_value && vec >= kRowVecs / 2 ? queries : INT32_MAX;
#pragma unroll 1
    for (int row = threadIdx.x / kRowThreads * 8; row < count;
         row += kPairThreads / kRowThreads * 8) {
      const Eight eight = *reinterpret_cast<const Eight*>(lists_.tokens + row);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        copy_async_if(target.vec(i, vec) + row * kRowBytes,
                      offset_by(source, eight.at[i], row_bytes), eight.at[i] - first < wanted,
                      !Tile::kHasShortKeys || eight.at[i] < stored);
      }
    }
  }

  __device__ __forceinline__ void add_to_sums(const Tile& tile, const Pass& pass,
                                              RowRange own) const {
    tile.add_to(rows_, own, [&](int row) {
      return offset_by(sums_ + pass.value_channel, lists_.tokens[row],
                       pairs_.value_width * sizeof(Real));
    });
  }

  // Of the match that begins and ends there.
  __device__ __forceinline__ void list_tiles(int first, int queries, int end) const {
    const int bounds[3]{first, first + queries, end};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!receives(side)) continue;
      const int tiles = (bounds[side + 1] - bounds[side] + kTileRows - 1) / kTileRows;
      TileRows* tile = lists_.tiles + atomicAdd(&lists_.tile_count, tiles);
#pragma unroll 1
      for (int row = bounds[side]; row < bounds[side + 1]; row += kTileRows) {
        *tile++ = {static_cast<uint8_t>(row),
                   static_cast<uint8_t>(min(row + kTileRows, bounds[side + 1]) - 1),
                   static_cast<uint8_t>(bounds[1 - side]),
                   static_cast<uint8_t>(bounds[2 - side] - 1)};
      }
    }
  }

  // A thread adds to the same sums in every pass, so passes add in order.
  template <class Meanwhile>
  __device__ __forceinline__ void add_small(const Stage& stage, Member member,
                                            const Meanwhile& meanwhile) const {
    const Match* own_match = matches(stage) + min(threadIdx.x, stage.matches - 1);
    const Match match = own_match[0];
    const int32_t match_end = own_match[1].first;
    set_members(member);
    for_each_pass([&](const Pass& pass) {
      const bool is_first = pass.weight_channel == 0 && pass.value_channel == 0;
      if (!is_first) __syncthreads();
      start_copies(pass, stage.rows, true);
      if (is_first) {
        meanwhile();
        if (threadIdx.x < stage.matches)
          list_tiles(match.first - stage.first, match.queries, match_end - stage.first);
      }
      wait_for_copies();
      __syncthreads();
      const int count = lists_.tile_count;
      for (int index = warp_in_block(); index < count; index += kPairWarps) {
        const TileRows found = lists_.tiles[index];
        const RowRange own{found.first, found.last};
        Tile tile;
        tile.set_pairs(rows_, own, {found.first_other, found.last_other},
                       /*is_key=*/found.first > found.first_other);
        add_to_sums(tile, pass, own);
      }
    });
  }

  // Calls `body(rows)` with each chunk of a long list of members in shared memory.
  template <class Body>
  __device__ __forceinline__ void for_each_chunk(const Pass& pass, int32_t first, int32_t count,
                                                 bool with_values, const Body& body) const {
    const int most = capacity() / kTileRows * kTileRows;
    Member member = member_of(first, min(count, most));
    for (int32_t done = 0; done < count; done += most) {
      const int rows = min(count - done, most);
      set_members(member);
      start_copies(pass, rows, with_values);
      member = member_of(first + done + rows, min(count - done - rows, most));
      wait_for_copies();
      __syncthreads();
      body(RowRange{0, rows - 1});
    }
  }

  __device__ __forceinline__ void add_large(const Stage& stage) const {
    const int32_t queries = matches(stage)->queries;
    const auto first_of = [&](int side) { return stage.first + (side == kQueries ? 0 : queries); };
    const auto count_of = [&](int side) {
      return side == kQueries ? queries : stage.rows - queries;
    };
    const int own_first = warp_in_block() * kTileRows;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      if (!receives(side)) continue;
      for_each_pass([&](const Pass& pass) {
        Tile matrix;
        for_each_chunk(pass, first_of(1 - side), count_of(1 - side), true, [&](RowRange chunk) {
          if (own_first < kWidth) matrix.add_to_matrix(rows_, own_first, chunk);
        });
        const int exponent = matrix.store_matrix(rows_, own_first);
        for_each_chunk(pass, first_of(side), count_of(side), false, [&](RowRange chunk) {
          for (int first = own_first; chunk.has(first); first += kPairWarps * kTileRows) {
            const RowRange own{first, chunk[first + kTileRows - 1]};
            Tile tile;
            tile.set_matrix_product(rows_, own, exponent);
            add_to_sums(tile, pass, own);
          }
        });
      });
    }
  }

  const Job& job_;
  const Pairs& pairs_;
  Lists& lists_;
  const typename Tile::Rows rows_;
  Real* sums_;
  int32_t entry_;
  int32_t task_;
};

// With registers for a fourth block, the compiler puts dependent products next to each other.
template <class Tile>
__global__ void __launch_bounds__(kPairThreads, Tile::kWidth == 64 ? 3 : 4)
    pair_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) std::byte shared[];
  StageWorker<Tile>(job, shared).run();
}

template <class Tile>
void launch(const Problem& problem, Job job, cudaStream_t stream) {
  const PairPlan& plan = job.pairs.plan;
  const int bytes = StageWorker<Tile>::shared_bytes(plan.stage_rows);
  for (; job.first_hash < problem.hashes; job.first_hash += plan.launch_hashes) {
    job.hashes = smaller(plan.launch_hashes, problem.hashes - job.first_hash);
    const unsigned blocks =
        checked_grid(problem.check, int64_t{problem.entries} * job.hashes * plan.blocks);
    launch_kernel(pair_kernel<Tile>, Grid(blocks, kPairThreads, bytes, stream), job);
  }
}

}  // namespace

void launch_pair_sums(const Problem& problem, const Buckets& buckets, const Pairs& pairs,
                      cudaStream_t stream) {
  const Job job{.buckets = buckets, .pairs = pairs, .entries = problem.entries};
  if (problem.real == DType::float64) return launch<DoubleTile>(problem, job, stream);
  const auto launch_split = [&]<bool kHasShortKeys>() {
    if (pairs.plan.width == 32) return launch<SplitTile<32, kHasShortKeys>>(problem, job, stream);
    launch<SplitTile<64, kHasShortKeys>>(problem, job, stream);
  };
  pairs.plan.has_short_keys ? launch_split.template operator()<true>()
                            : launch_split.template operator()<false>();
}

}  // namespace warpgather::lsh
