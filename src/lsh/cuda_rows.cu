// Takes rows into the sums and out of them, through their steps.
#include "lsh/cuda_quads.cuh"

namespace warpgather::lsh {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
constexpr int kBlockRows = kThreads / kRowLanes;
constexpr int kLaneQuads = 2;
constexpr int kPieceQuads = kRowLanes * kLaneQuads;

struct Target {
  DenseRows rows;
  bool is_aligned;
};

struct Job {
  int32_t tokens;
  uint32_t entry_blocks;
  QuadRows source;
  double scale;
  Step::Kind kind;
  QuadRows before;
  Rows mask;
  Target target;
  Target unstepped;  // Optional.
};

template <class Real>
__device__ __forceinline__ Real sum_over_row(Real part) {
#pragma unroll
  for (int apart = 1; apart < kRowLanes; apart *= 2)
    part += __shfl_xor_sync(kWholeWarp, part, apart);
  return part;
}

// A lane's share of kPieceQuads quads of a row. A row of one piece is read only once.
template <class Real>
struct Piece {
  Quad<Real> quads[kLaneQuads];

  __device__ __forceinline__ Real& operator[](int i) { return quads[i / kQuad].at[i % kQuad]; }

  __device__ __forceinline__ void read(const QuadRows& source, int64_t row, int first) {
    read_quads<Real>(source, row, first, kRowLanes, quads);
  }

  __device__ __forceinline__ void write(const Target& target, int32_t entry, int32_t token,
                                        int first) const {
    const auto& [data, dtype, channels, entry_stride] = target.rows;
    const int64_t offset = entry * entry_stride + int64_t{token} * channels;
    with_stored_type<Real>(dtype, [&]<class T>() {
#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i) {
        const int channel = (first + i * kRowLanes) * kQuad;
        if (channel >= target.rows.channels) continue;
        T* place = static_cast<T*>(target.rows.data) + offset + channel;
        if (!target.is_aligned) {
#pragma unroll
          for (int j = 0; j < kQuad; ++j) {
            if (channel + j < target.rows.channels) place[j] = narrow<T>(quads[i].at[j]);
          }
        } else if constexpr (sizeof(T) == 2) {
          Packet<T, kQuad>::write(place, quads[i].at);
        } else {
          *reinterpret_cast<Quad<T>*>(place) = quads[i];
        }
      }
    });
  }
};

template <class Real>
__global__ void __launch_bounds__(kThreads) row_kernel(const __grid_constant__ Job job) {
  constexpr int kOwn = kLaneQuads * kQuad;
  const int32_t entry = blockIdx.x / job.entry_blocks;
  const int32_t place =
      (blockIdx.x - entry * job.entry_blocks) * kBlockRows + threadIdx.x / kRowLanes;
  const int32_t token = min(place, job.tokens - 1);  // Spare lanes stay for the shuffles.
  const int lane = threadIdx.x % kRowLanes;
  const int quads = (job.target.rows.channels + kQuad - 1) / kQuad;
  const int64_t source_row = job.source.rows.offset(entry, token);
  const bool pulls_back = job.kind == Step::pull_back;
  const int64_t before_row = pulls_back ? job.before.rows.offset(entry, token) : 0;
  const bool present = is_present(job.mask, entry, token);

  Piece<Real> row{};
  Piece<Real> before{};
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
      for (int i = 0; i < kLaneQuads; ++i) {
        row.quads[i] += read_stored<Real, true>(
            job.source, source_row + plane * job.source.plane_stride, first + lane + i * kRowLanes);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) row[i] *= static_cast<Real>(job.scale);
  };

  Real inverse = 1;
  Real along = 0;
  const bool measures = pulls_back || job.kind == Step::normalize;
  if (measures) {
    Real squares = 0;
    for (int first = 0; first < quads; first += kPieceQuads) {
      read(first);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const Real element = pulls_back ? before[i] : row[i];
        squares += element * element;
        along += element * row[i];
      }
    }
    const Real norm = sqrt(sum_over_row(squares));
    const bool is_clamped = norm < static_cast<Real>(kLeastNorm);
    inverse = 1 / (is_clamped ? static_cast<Real>(kLeastNorm) : norm);
    along = sum_over_row(along) * inverse;
    if (is_clamped) along = 0;
  }
  if (place >= job.tokens) return;

  for (int first = 0; first < quads; first += kPieceQuads) {
    if (!measures || quads > kPieceQuads) read(first);
    if (job.unstepped.rows.data != nullptr) row.write(job.unstepped, entry, token, first + lane);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (pulls_back) row[i] -= along * (before[i] * inverse);
      row[i] = present ? row[i] * inverse : 0;
    }
    row.write(job.target, entry, token, first + lane);
  }
}

int64_t quad_alignment(DType dtype) {
  return smaller<int64_t>(kQuad * size_of(dtype), kPacketBytes);
}

Target target_of(const DenseRows& rows) {
  return {rows, rows.channels % kQuad == 0 && is_aligned(rows.data, quad_alignment(rows.dtype))};
}

void launch(const Problem& problem, const Party& party, const QuadRows& source, double scale,
            const Step& step, const DenseRows& target, const DenseRows& unstepped,
            cudaStream_t stream) {
  const Job job{.tokens = party.tokens,
                .entry_blocks = static_cast<uint32_t>(ceil_div(party.tokens, kBlockRows)),
                .source = source,
                .scale = scale,
                .kind = step.kind,
                .before = quads_of(step.before),
                .mask = party.mask,
                .target = target_of(target),
                .unstepped = target_of(unstepped)};
  const auto kernel = problem.real == DType::float64 ? row_kernel<double> : row_kernel<float>;
  kernel<<<checked_grid(problem.check, int64_t{job.entry_blocks} * problem.entries), kThreads, 0,
           stream>>>(job);
  check_launch();
}

}  // namespace

QuadRows quads_of(const Rows& rows) {
  const int64_t all = rows.channels | rows.batch_stride | rows.head_stride | rows.token_stride;
  return {.rows = rows,
          .quad_stride = kQuad * rows.channel_stride,
          .is_aligned = rows.channel_stride == 1 && all % kQuad == 0 &&
                        is_aligned(rows.data, quad_alignment(rows.dtype))};
}

void launch_pack(const Problem& problem, const Party& party, const Operand& operand,
                 const DenseRows& target, cudaStream_t stream) {
  launch(problem, party, quads_of(operand.rows), 1, operand.step, target, {}, stream);
}

void launch_finish(const Problem& problem, const Party& party, const QuadRows& sums,
                   const Output& output, cudaStream_t stream) {
  const int64_t entry_stride = int64_t{party.tokens} * output.channels;
  launch(problem, party, sums, output.scale, output.step,
         {output.data, output.dtype, output.channels, entry_stride},
         {output.sums, problem.real, output.channels, entry_stride}, stream);
}

}  // namespace warpgather::lsh
