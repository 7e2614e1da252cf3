// Copies rows from the inputs to the layouts that the sums read, and from the sums to the results.
// On the way it scales and masks them, and applies their Step: a normalisation, or its gradient.
// Eight lanes own a row. They reduce its norm by shuffles, so there is no shared memory.
#include <algorithm>
#include <cfloat>

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "lsh/cuda/split.cuh"
#include "lsh/cuda/vec4.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
constexpr int kBlockRows = kThreads / kRowLanes;
constexpr int kLaneVec4s = 2;
constexpr int kSegmentVec4s = kRowLanes * kLaneVec4s;

struct Target {
  DenseRows rows;
  bool is_aligned;
};

struct Job {
  int32_t tokens;
  uint32_t entry_blocks;
  Vec4Rows source;
  double scale;
  Step::Kind kind;
  Vec4Rows before;
  Rows mask;
  int32_t vec4s;
  // Each of these is optional.
  Target target;
  Target unstepped;
  SplitRows split;
};

// A lane's share of kSegmentVec4s Vec4s of a row. A row of one segment is read only once.
template <class Real>
struct Segment {
  Vec4<Real> vec4s[kLaneVec4s];

  __device__ __forceinline__ Real& operator[](int i) {
    return vec4s[i / kVec4Size].at[i % kVec4Size];
  }

  __device__ __forceinline__ void read(const Vec4Rows& source, int64_t row, int first) {
    read_vec4s<Real>(source, row, first, kRowLanes, vec4s);
  }

  __device__ __forceinline__ void write(const Target& target, int32_t entry, int32_t token,
                                        int first) const {
    const auto& [data, dtype, channels, entry_stride] = target.rows;
    if (data == nullptr) return;
    const int64_t offset = entry * entry_stride + int64_t{token} * channels;
    with_stored_type<Real>(dtype, [&]<class T>() {
#pragma unroll
      for (int i = 0; i < kLaneVec4s; ++i) {
        const int channel = (first + i * kRowLanes) * kVec4Size;
        if (channel >= target.rows.channels) continue;
        T* place = static_cast<T*>(target.rows.data) + offset + channel;
        if (!target.is_aligned) {
#pragma unroll
          for (int j = 0; j < kVec4Size; ++j) {
            if (channel + j < target.rows.channels) place[j] = narrow<T>(vec4s[i].at[j]);
          }
        } else if constexpr (sizeof(T) == 2) {
          Vec<T, kVec4Size>::write(place, vec4s[i].at);
        } else {
          *reinterpret_cast<Vec4<T>*>(place) = vec4s[i];
        }
      }
    });
  }

  // The first pairs of four Vec4s come before their second pairs, as a tensor core's results do.
  // Called by the whole warp.
  __device__ __forceinline__ void write_split(const SplitRows& target, int32_t entry, int32_t token,
                                              int first, float factor, bool writes) const {
    const bool is_odd = first % 2 != 0;
    auto* words = static_cast<uint32_t*>(target.rows.data) + entry * target.rows.entry_stride +
                  int64_t{token} * target.rows.channels;
#pragma unroll
    for (int i = 0; i < kLaneVec4s; ++i) {
      const float* own = vec4s[i].at;
      const auto pair = [&](int element) {
        const float got = exchange(is_odd ? own[element] : own[element + 2], 1);
        return float2{(is_odd ? got : own[element]) * factor,
                      (is_odd ? own[element + 2] : got) * factor};
      };
      const float2 x = pair(0);
      const float2 y = pair(1);
      const SplitWord two[2]{split(x.x, y.x), split(x.y, y.y)};
      const int vec4 = first + i * kRowLanes;
      const int channel = vec4 * kVec4Size;
      if (!writes || channel >= target.rows.channels) continue;
      const int within = channel & (target.width - 1);
      uint32_t* high = words + (channel - within) + within / 16 * 8 + vec4 % 2 * 4 + (vec4 & 2);
      *reinterpret_cast<uint2*>(high) = {two[0].high, two[1].high};
      if (target.has_lows)
        *reinterpret_cast<uint2*>(high + target.width / 2) = {two[0].low, two[1].low};
    }
  }
};

template <class Real, bool kSplits>
__global__ void __launch_bounds__(kThreads) row_kernel(const __grid_constant__ Job job) {
  constexpr int kOwn = kLaneVec4s * kVec4Size;
  const uint32_t block = block_from_the_end();
  const int32_t entry = block / job.entry_blocks;
  const int32_t place = (block - entry * job.entry_blocks) * kBlockRows + threadIdx.x / kRowLanes;
  const int32_t token = min(place, job.tokens - 1);  // Spare lanes stay for the shuffles.
  const int lane = threadIdx.x % kRowLanes;
  const int vec4s = job.vec4s;
  const int64_t source_row = job.source.rows.offset(entry, token);
  const bool pulls_back = job.kind == Step::pull_back;
  const int64_t before_row = pulls_back ? job.before.rows.offset(entry, token) : 0;
  const bool present = is_present(job.mask, entry, token);

  Segment<Real> row{};
  Segment<Real> before{};
  const auto read = [&](int first) {
    if (job.kind == Step::one) {
      row[0] = first + lane == 0 ? 1 : 0;
      return;
    }
    row.read(job.source, source_row, first + lane);
    if (pulls_back) before.read(job.before, before_row, first + lane);
#pragma unroll 1
    for (int plane = 1; plane < job.source.planes; ++plane) {
#pragma unroll
      for (int i = 0; i < kLaneVec4s; ++i) {
        row.vec4s[i] += read_stored<Real, true>(
            job.source, source_row + plane * job.source.plane_stride, first + lane + i * kRowLanes);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) row[i] *= static_cast<Real>(job.scale);
  };

  const bool is_scaled = pulls_back || job.kind == Step::normalize;
  const bool measures = is_scaled || kSplits;
  Real squares = 0;
  Real along = 0;
  float largest = 0;
  for (int first = 0; measures && first < vec4s; first += kSegmentVec4s) {
    read(first);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const Real element = pulls_back ? before[i] : row[i];
      squares += element * element;
      along += element * row[i];
      if constexpr (kSplits) largest = fmaxf(largest, finite_magnitude(row[i]));
    }
  }
  Real inverse = 1;
  if (is_scaled) {
    const Real norm = sqrt(warp_reduce<kRowLanes>(squares));
    const bool is_clamped = norm < static_cast<Real>(kLeastNorm);
    inverse = 1 / (is_clamped ? static_cast<Real>(kLeastNorm) : norm);
    along = warp_reduce<kRowLanes>(along) * inverse;
    if (is_clamped) along = 0;
  }
  const bool writes = place < job.tokens;
  int exponent = 0;
  if constexpr (kSplits) {
    largest = warp_reduce<kRowLanes>(largest, [](float a, float b) { return fmaxf(a, b); });
    const float bound = (largest + (pulls_back ? fabsf(along) : 0)) * inverse;
    exponent = split_exponent(fminf(bound, FLT_MAX));
    const int64_t index = int64_t{entry} * job.split.entry_tokens + token;
    if (writes && lane == 0) job.split.exponents[2 * index] = static_cast<int8_t>(exponent);
  }

  for (int first = 0; first < vec4s; first += kSegmentVec4s) {
    if (!measures || vec4s > kSegmentVec4s) read(first);
    if (writes) row.write(job.unstepped, entry, token, first + lane);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (pulls_back) row[i] -= along * (before[i] * inverse);
      row[i] = present ? row[i] * inverse : 0;
    }
    if (writes) row.write(job.target, entry, token, first + lane);
    if constexpr (kSplits)
      row.write_split(job.split, entry, token, first + lane, power_of_two(-exponent), writes);
  }
}

int64_t vec4_alignment(DType dtype) {
  return smaller<int64_t>(kVec4Size * size_of(dtype), kVecBytes);
}

Target target_of(const DenseRows& rows) {
  return {rows,
          rows.channels % kVec4Size == 0 && is_aligned(rows.data, vec4_alignment(rows.dtype))};
}

void launch(const Problem& problem, const Party& party, const Vec4Rows& source, double scale,
            const Step& step, const DenseRows& target, const DenseRows& unstepped,
            const SplitRows& split, cudaStream_t stream) {
  const Job job{.tokens = party.tokens,
                .entry_blocks = static_cast<uint32_t>(ceil_div(party.tokens, kBlockRows)),
                .source = source,
                .scale = scale,
                .kind = step.kind,
                .before = vec4s_of(step.before),
                .mask = party.mask,
                .vec4s = static_cast<int32_t>(
                    ceil_div(std::max(target.channels, split.rows.channels), kVec4Size)),
                .target = target_of(target),
                .unstepped = target_of(unstepped),
                .split = split};
  const auto kernel = problem.real == DType::float64 ? row_kernel<double, false>
                      : split.rows.data == nullptr   ? row_kernel<float, false>
                                                     : row_kernel<float, true>;
  launch_kernel(kernel,
                Grid(checked_grid(problem.check, int64_t{job.entry_blocks} * problem.entries),
                     kThreads, 0, stream),
                job);
}

}  // namespace

Vec4Rows vec4s_of(const Rows& rows) {
  const int64_t all = rows.channels | rows.batch_stride | rows.head_stride | rows.token_stride;
  return {.rows = rows,
          .slice_stride = kVec4Size * rows.channel_stride,
          .is_aligned = rows.channel_stride == 1 && all % kVec4Size == 0 &&
                        is_aligned(rows.data, vec4_alignment(rows.dtype))};
}

void launch_pack(const Problem& problem, const Party& party, const Operand& operand,
                 const DenseRows& dense, const SplitRows& split, cudaStream_t stream) {
  launch(problem, party, vec4s_of(operand.rows), 1, operand.step, dense, {}, split, stream);
}

void launch_finish(const Problem& problem, const Party& party, const Vec4Rows& sums,
                   const Output& output, cudaStream_t stream) {
  const int64_t entry_stride = int64_t{party.tokens} * output.channels;
  launch(problem, party, sums, output.scale, output.step,
         {output.data, output.dtype, output.channels, entry_stride},
         {output.sums, problem.real, output.channels, entry_stride}, {}, stream);
}

}  // namespace warpgather::lsh
