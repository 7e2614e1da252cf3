// The sums within a bucket, as small matrix products. Compiled once per instruction set.
#include "cpu/slab.h"
#include "lsh/cpu/kernels.h"

namespace warpgather::WARPGATHER_ISA::lsh_sums {
namespace {

using namespace lsh;

// Some rows of a packed table.
template <class Real>
struct RowList {
  Real* table;
  int64_t width;
  const int32_t* tokens;
  int count;

  WARPGATHER_INLINE Real* operator[](int64_t index) const { return table + tokens[index] * width; }
};

struct Counting {
  int32_t numbers[kBlock];

  constexpr Counting() : numbers() {
    for (int i = 0; i < kBlock; ++i) numbers[i] = i;
  }
};
constexpr Counting kInOrder;

// Calls `body(block)` with each block of a run.
template <class Body>
WARPGATHER_INLINE void for_each_block(Run run, const Body& body) {
  for (int32_t done = 0; done < run.count; done += kBlock) {
    body(Run{run.first + done, smaller(kBlock, run.count - done)});
  }
}

// Calls `body.template operator()<kChannels>(first)` for slabs of up to `kParts` vectors.
template <class Real, int kParts, class Body>
WARPGATHER_INLINE void for_each_slab(int64_t width, const Body& body) {
  constexpr int kLanes = kVectorBytes / sizeof(Real);
  for_each_run<kParts>(width / kLanes, [&]<int kCount>(int64_t first) {
    body.template operator()<kCount * kLanes>(first * kLanes);
  });
}

// targets[i] += sum over j of factors(i, j) * sources[j], for a block of sources. Inlined, its
// loops would run out of registers for addresses.
template <class Real, class Factors>
__attribute__((noinline)) void add_product(RowList<Real> targets, Factors factors,
                                           RowList<Real> sources) {
  constexpr int kMostRows = kVectorBytes == 64 ? 4 : 2;  // For half of the vector registers.
  for_each_slab<Real, 4>(sources.width, [&]<int kChannels>(int64_t channel) {
    using Some = Slab<Real, kChannels>;
    const Real* slabs[kBlock];
    for (int64_t j = 0; j < sources.count; ++j) slabs[j] = sources[j] + channel;
    for_each_run<kMostRows>(targets.count, [&]<int kRows>(int64_t first_row) {
      Some sums[kRows]{};
      for (int64_t j = 0; j < sources.count; ++j) {
        const Some source = Some::read(slabs[j]);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) sums[row].add(source, factors(first_row + row, j));
      }
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) sums[row].add_to(targets[first_row + row] + channel);
    });
  });
}

// dots[i * kBlock + j] = dot(a[i], b[j])
template <class Real>
__attribute__((noinline)) void dot_products(RowList<Real> a, RowList<Real> b, Real* dots) {
  constexpr int kLanes = kVectorBytes / sizeof(Real);
  constexpr int kMostRows = kVectorBytes == 64 ? 4 : 2;
  for (int first = 0; first < b.count; first += 4) {
    const Real* columns[4];
    for (int j = 0; j < 4; ++j) columns[j] = b[smaller(first + j, b.count - 1)];
    for_each_run<kMostRows>(a.count, [&]<int kRows>(int64_t first_row) {
      Vector<Real, kLanes> sums[kRows][4]{};
      for (int64_t channel = 0; channel < a.width; channel += kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          const auto own = load<kLanes>(a[first_row + i] + channel);
#pragma GCC unroll 4
          for (int j = 0; j < 4; ++j) sums[i][j] += own * load<kLanes>(columns[j] + channel);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        Real four[4]{};
        add_lane_sums<kLanes>(four, sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
        std::memcpy(dots + (first_row + i) * kBlock + first, four, sizeof(four));
      }
    });
  }
}

template <class Real>
class BucketSums {
 public:
  BucketSums(const Problem& problem, const MatchTask& task)
      : task_(task),
        weight_width_(padded(problem.weight_channels())),
        value_width_(padded(problem.value_channels())),
        scratch_(static_cast<Real*>(task.scratch)) {}

  void add_all() const {
    for (int32_t index = 0; index < task_.count; ++index) add(task_.matches[index]);
  }

 private:
  void add(const Match& match) const {
    int sides = 0;
    for (int side = 0; side < 2; ++side) {
      if (task_.packed[side].plain != nullptr) add_plain(match, side);
      if (task_.packed[side].weighted != nullptr) ++sides;
    }
    if (sides == 0) return;
    const double queries = match.runs[kQueries].count;
    const double keys = match.runs[kKeys].count;
    if (queries * keys * static_cast<double>(weight_width_ + sides * value_width_) <=
        (queries + keys) * static_cast<double>(sides * weight_width_ * value_width_)) {
      return add_by_pairs(match);
    }
    for (int side = 0; side < 2; ++side) {
      if (task_.packed[side].weighted != nullptr) add_by_matrix(match, side);
    }
  }

  [[nodiscard]] WARPGATHER_INLINE RowList<Real> rows(void* table, int64_t width, int side,
                                                     Run run) const {
    return {static_cast<Real*>(table), width, task_.order[side] + run.first, run.count};
  }
  [[nodiscard]] WARPGATHER_INLINE RowList<Real> weights(int side, Run run) const {
    return rows(task_.packed[side].weights, weight_width_, side, run);
  }
  [[nodiscard]] WARPGATHER_INLINE RowList<Real> values(int side, Run run) const {
    return rows(task_.packed[side].values, value_width_, side, run);
  }
  [[nodiscard]] WARPGATHER_INLINE RowList<Real> weighted(int side, Run run) const {
    return rows(task_.packed[side].weighted, value_width_, side, run);
  }

  void add_plain(const Match& match, int side) const {
    const auto targets = rows(task_.packed[side].plain, weight_width_, side, match.runs[side]);
    for_each_slab<Real, 8>(weight_width_, [&]<int kChannels>(int64_t channel) {
      using Some = Slab<Real, kChannels>;
      Some total{};
      // In blocks, or a long run would lose the digits of its last terms.
      for_each_block(match.runs[1 - side], [&](Run block) {
        const auto sources = weights(1 - side, block);
        Some sum{};
        for (int64_t j = 0; j < sources.count; ++j) sum.add(Some::read(sources[j] + channel), 1);
        total.add(sum, 1);
      });
      for (int64_t i = 0; i < targets.count; ++i) total.add_to(targets[i] + channel);
    });
  }

  // (A B^T) C, for which both parties share the dot products.
  void add_by_pairs(const Match& match) const {
    Real* dots = scratch_;
    for_each_block(match.runs[kQueries], [&](Run queries) {
      for_each_block(match.runs[kKeys], [&](Run keys) {
        dot_products(weights(kQueries, queries), weights(kKeys, keys), dots);
        if (task_.packed[kQueries].weighted != nullptr) {
          const auto dot = [dots](int64_t i, int64_t j) { return dots[i * kBlock + j]; };
          add_product(weighted(kQueries, queries), dot, values(kKeys, keys));
        }
        if (task_.packed[kKeys].weighted != nullptr) {
          const auto dot = [dots](int64_t j, int64_t i) { return dots[i * kBlock + j]; };
          add_product(weighted(kKeys, keys), dot, values(kQueries, queries));
        }
      });
    });
  }

  // A (B^T C), whose cost is linear in the bucket's size.
  void add_by_matrix(const Match& match, int side) const {
    for_each_block({0, static_cast<int32_t>(weight_width_)}, [&](Run channels) {
      const RowList<Real> matrix{scratch_, value_width_, kInOrder.numbers, channels.count};
      std::memset(scratch_, 0, channels.count * value_width_ * sizeof(Real));
      for_each_block(match.runs[1 - side], [&](Run block) {
        const auto others = weights(1 - side, block);
        const auto weight = [=](int64_t c, int64_t j) { return others[j][channels.first + c]; };
        add_product(matrix, weight, values(1 - side, block));
      });
      const auto own = weights(side, match.runs[side]);
      const auto weight = [=](int64_t i, int64_t c) { return own[i][channels.first + c]; };
      add_product(weighted(side, match.runs[side]), weight, matrix);
    });
  }

  const MatchTask& task_;
  int64_t weight_width_;
  int64_t value_width_;
  Real* scratch_;
};

void add_matches(const Problem& problem, const MatchTask& task) {
  if (problem.real == DType::float64) return BucketSums<double>(problem, task).add_all();
  BucketSums<float>(problem, task).add_all();
}

constexpr CpuSumKernel kKernel{add_matches};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA::lsh_sums

namespace warpgather::lsh {

template <>
const CpuSumKernel& cpu_kernels<CpuSumKernel, Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::lsh_sums::kKernel;
}

}  // namespace warpgather::lsh
