// Copies rows from the inputs to dense tables, and from the sums to the results, and applies their
// Step: a normalisation, or its gradient. Compiled once per instruction set.
#include "cpu/slab.h"
#include "lsh/cpu/kernels.h"

namespace warpgather::WARPGATHER_ISA::lsh_rows {
namespace {

using namespace lsh;

template <class Real>
class RowWorker {
 public:
  RowWorker(int32_t entry, void* scratch) : entry_(entry), before_(static_cast<Real*>(scratch)) {}

  void pack(const Operand& operand, Run tokens, void* packed) const {
    if (packed == nullptr) return;
    const int64_t width = padded(operand.rows.channels);
    for (int32_t token = tokens.first; token < tokens.first + tokens.count; ++token) {
      Real* row = static_cast<Real*>(packed) + token * width;
      read(operand.rows, token, row);
      apply(operand.step, token, row, width);
    }
  }

  static void clear(const Output& output, Run tokens, void* packed) {
    if (packed == nullptr) return;
    const int64_t width = padded(output.channels);
    std::memset(static_cast<Real*>(packed) + tokens.first * width, 0,
                tokens.count * width * sizeof(Real));
  }

  void finish(const Party& party, const Output& output, Run tokens, void* packed) const {
    if (packed == nullptr) return;
    const int64_t width = padded(output.channels);
    const auto scale = static_cast<Real>(output.scale);
    for (int32_t token = tokens.first; token < tokens.first + tokens.count; ++token) {
      Real* row = static_cast<Real*>(packed) + token * width;
      const int64_t offset = (int64_t{entry_} * party.tokens + token) * output.channels;
      for (int64_t i = 0; i < width; ++i) row[i] *= scale;
      if (output.sums != nullptr) {
        convert(row, static_cast<Real*>(output.sums) + offset, output.channels);
      }
      if (is_present(party.mask, entry_, token)) apply(output.step, token, row, width);
      dispatch_computed_in<Real>(output.dtype, [&]<class T>() {
        convert(row, static_cast<T*>(output.data) + offset, output.channels);
      });
    }
  }

 private:
  static constexpr int kLanes = kVectorBytes / sizeof(Real);

  void read(const Rows& rows, int32_t token, Real* row) const {
    const int64_t offset = rows.offset(entry_, token);
    dispatch_computed_in<Real>(rows.dtype, [&]<class T>() {
      const T* data = static_cast<const T*>(rows.data);
      if (rows.channel_stride == 1 && rows.channels > 0) {
        return convert(data + offset, row, rows.channels);
      }
      for (int64_t i = 0; i < rows.channels; ++i) {
        row[i] = load<1>(data + offset + i * rows.channel_stride)[0];
      }
    });
    for (int64_t i = rows.channels; i < padded(rows.channels); ++i) row[i] = 0;
  }

  static Real dot(const Real* a, const Real* b, int64_t width) {
    Vector<Real, kLanes> sums{};
    for (int64_t i = 0; i < width; i += kLanes) sums += load<kLanes>(a + i) * load<kLanes>(b + i);
    Real sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    return sum;
  }

  void apply(const Step& step, int32_t token, Real* row, int64_t width) const {
    if (step.kind == Step::copy) return;
    if (step.kind == Step::pull_back) read(step.before, token, before_);
    Real* vector = step.kind == Step::pull_back ? before_ : row;
    const auto norm = static_cast<Real>(__builtin_sqrt(dot(vector, vector, width)));
    const bool is_clamped = norm < static_cast<Real>(kLeastNorm);
    const Real divisor = is_clamped ? static_cast<Real>(kLeastNorm) : norm;
    if (step.kind == Step::pull_back && !is_clamped) {
      for (int64_t i = 0; i < width; ++i) vector[i] /= divisor;
      const Real along = dot(vector, row, width);
      for (int64_t i = 0; i < width; ++i) row[i] -= along * vector[i];
    }
    for (int64_t i = 0; i < width; ++i) row[i] /= divisor;
  }

  int32_t entry_;
  Real* before_;
};

template <class Body>
WARPGATHER_INLINE void with_worker(const Problem& problem, int32_t entry, void* scratch,
                                   const Body& body) {
  if (problem.real == DType::float64) return body(RowWorker<double>(entry, scratch));
  body(RowWorker<float>(entry, scratch));
}

void pack(const Problem& problem, const Party& party, int32_t entry, Run tokens,
          const PackedParty& packed, void* scratch) {
  with_worker(problem, entry, scratch, [&](const auto& worker) {
    worker.pack(party.weights, tokens, packed.weights);
    worker.pack(party.values, tokens, packed.values);
    worker.clear(party.plain, tokens, packed.plain);
    worker.clear(party.weighted, tokens, packed.weighted);
  });
}

void finish(const Problem& problem, const Party& party, int32_t entry, Run tokens,
            const PackedParty& packed, void* scratch) {
  with_worker(problem, entry, scratch, [&](const auto& worker) {
    worker.finish(party, party.plain, tokens, packed.plain);
    worker.finish(party, party.weighted, tokens, packed.weighted);
  });
}

constexpr CpuRowKernels kKernels{.pack = pack, .finish = finish};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA::lsh_rows

namespace warpgather::lsh {

template <>
const CpuRowKernels& cpu_kernels<CpuRowKernels, Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::lsh_rows::kKernels;
}

}  // namespace warpgather::lsh
