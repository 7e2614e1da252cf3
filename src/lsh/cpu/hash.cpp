// The hash, with a token in each lane, so that no butterfly needs a shuffle. Compiled once per
// instruction set.
#include "cpu/slab.h"
#include "lsh/cpu/kernels.h"

namespace warpgather::WARPGATHER_ISA::lsh_hash {
namespace {

using namespace lsh;

constexpr int kLanes = kVectorBytes / sizeof(float);
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;

// The stages that pair channels `step * kRadix / 2` apart, down to `step` apart, in registers.
template <int kRadix, bool kSigned>
WARPGATHER_INLINE void stages(const float* source, const float* signs, float* target, int64_t width,
                              int64_t step) {
  for (int64_t group = 0; group < width; group += kRadix * step) {
    for (int64_t first = group; first < group + step; ++first) {
      Floats z[kRadix];
#pragma GCC unroll 8
      for (int i = 0; i < kRadix; ++i) {
        z[i] = load<kLanes>(source + (first + i * step) * kLanes);
        if constexpr (kSigned) z[i] *= signs[first + i * step];
      }
#pragma GCC unroll 3
      for (int stage = 1; stage <= __builtin_ctz(kRadix); ++stage) {
        const int apart = kRadix >> stage;
#pragma GCC unroll 8
        for (int i = 0; i < kRadix; ++i) {
          if ((i & apart) != 0) continue;
          const Floats sum = z[i] + z[i + apart];
          z[i + apart] = z[i] - z[i + apart];
          z[i] = sum;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRadix; ++i) store<kLanes>(target + (first + i * step) * kLanes, z[i]);
    }
  }
}

// Up to three stages, of those within `span` channels. Returns the span that is left.
template <bool kSigned>
int64_t next_stages(const float* source, const float* signs, float* target, int64_t width,
                    int64_t span) {
  const int64_t step = span > 8 ? span / 8 : 1;
  switch (span / step) {
    case 1: stages<1, kSigned>(source, signs, target, width, step); break;
    case 2: stages<2, kSigned>(source, signs, target, width, step); break;
    case 4: stages<4, kSigned>(source, signs, target, width, step); break;
    default: stages<8, kSigned>(source, signs, target, width, step);
  }
  return step;
}

void signed_transform(const float* source, const float* signs, float* target, int64_t width) {
  int64_t span = next_stages<true>(source, signs, target, width, width);
  while (span > 1) span = next_stages<false>(target, nullptr, target, width, span);
}

void read_tokens(const Rows& rows, int32_t entry, Run tokens, float* by_channel) {
  dispatch_float(rows.dtype, [&]<class T>() {
    for (int lane = 0; lane < tokens.count; ++lane) {
      const int64_t offset = rows.offset(entry, tokens.first + lane);
      const auto read = [&]<int kCount>(int64_t first) {
        const auto some =
            load<kCount>(static_cast<const T*>(rows.data) + offset + first * rows.channel_stride);
        for (int i = 0; i < kCount; ++i) {
          by_channel[(first + i) * kLanes + lane] = static_cast<float>(some[i]);
        }
      };
      if (rows.channel_stride == 1) {
        for_each_run<kVectorBytes / sizeof(RealFor<T>)>(rows.channels, read);
      } else {
        for_each_run<1>(rows.channels, read);
      }
    }
  });
}

WARPGATHER_INLINE Ints codes_of(const float* z, int64_t bits) {
  Ints codes{};
  for (int64_t bit = bits; bit-- > 0;) codes += codes - (load<kLanes>(z + bit * kLanes) > 0);
  return codes;
}

WARPGATHER_INLINE void write_codes(Ints codes, const CodeTarget& target, Run tokens, int64_t hash) {
  int32_t* first = target.data + hash * target.hash_stride + tokens.first * target.token_stride;
  if (tokens.count == kLanes && target.token_stride == 1) return store_bytes(first, codes);
  for (int lane = 0; lane < tokens.count; ++lane) first[lane * target.token_stride] = codes[lane];
}

void hash(const Problem& problem, const Party& party, int32_t entry, Run tokens,
          const CodeTarget& target, float* scratch) {
  const Hasher& hasher = problem.hasher;
  const int64_t width = hasher.width;
  float* vectors = scratch;
  float* z = vectors + width * kLanes;
  float* signs = z + width * kLanes;
  std::memset(vectors, 0, width * kVectorBytes);
  const int32_t* given = hasher.signs + entry * hasher.entry_signs();
  for (int64_t i = 0; i < hasher.entry_signs(); ++i) signs[i] = given[i] > 0 ? 1.0F : -1.0F;

  for (int32_t done = 0; done < tokens.count; done += kLanes) {
    const Run some{tokens.first + done, smaller(kLanes, tokens.count - done)};
    read_tokens(party.source, entry, some, vectors);
    Ints present{};
    for (int lane = 0; lane < some.count; ++lane) {
      present[lane] = is_present(party.mask, entry, some.first + lane) ? 1 : 0;
    }
    for (int64_t part = 0, index = 0; part < hasher.parts; ++part) {
      for (int64_t round = 0; round < kRounds; ++round) {
        signed_transform(round == 0 ? vectors : z, signs + (round * hasher.parts + part) * width, z,
                         width);
      }
      for (int64_t slot = 0; slot < hasher.codes_per_part && index < problem.hashes; ++slot) {
        const Ints codes = codes_of(z + slot * hasher.code_bits * kLanes, hasher.code_bits);
        write_codes(present != 0 ? codes : Ints{} + target.absent, target, some, index++);
      }
    }
  }
}

constexpr CpuHashKernel kKernel{hash};

}  // namespace
}  // namespace warpgather::WARPGATHER_ISA::lsh_hash

namespace warpgather::lsh {

template <>
const CpuHashKernel& cpu_kernels<CpuHashKernel, Isa::WARPGATHER_ISA>() {
  return WARPGATHER_ISA::lsh_hash::kKernel;
}

}  // namespace warpgather::lsh
