// The dot products of a round's rows with the output's gradient. Each lane gets those of its own
// sample.
#pragma once

#include "ms_deform_attn/cuda_gather.cuh"

namespace warpgather::ms_deform_attn {

template <class G>
struct PostedRows {
  TapRows<G::kTaps> rows;
};

template <class G>
using RowBoard = Board<PostedRows<G>, G::kLanes>;

// Unguarded dots of taps off the map are dropped afterwards.
template <class G>
inline constexpr bool kGuardsDots = G::kForm == Form::general;

template <class G>
using DotReader = RowReader<G, kGuardsDots<G>>;

template <class G>
struct Dots {
  typename G::Real at[G::kTaps];
};

// One lane's channels of a slice of the output's gradient.
template <class G>
struct GradientSlice {
  typename G::Piece at[G::kPackets];

  __device__ __forceinline__ void read(const typename G::T* row, int slice, int channels) {
#pragma unroll
    for (int packet = 0; packet < G::kPackets; ++packet) {
      const int channel = slice + G::channel(packet);
      at[packet] = {};
      if (channel < channels) at[packet] = G::Piece::read_now(row + channel);
    }
  }
};

// At each step of the sum over the group a lane keeps half of the samples and sends the others to
// its partner, so it takes one shuffle per product.
template <class G>
__device__ __forceinline__ Dots<G> shuffled_dots(const DotReader<G>& reader,
                                                 const GradientSlice<G>& gradient,
                                                 const RowBoard<G>& board) {
  Dots<G> dots[G::kLanes] = {};
  for_each_turn(reader, board, [&](int turn, const auto& /*posted*/, const auto& pieces) {
#pragma unroll
    for (int tap = 0; tap < G::kTaps; ++tap) {
      auto& dot = dots[turn].at[tap];
#pragma unroll
      for (int packet = 0; packet < G::kPackets; ++packet) {
#pragma unroll
        for (int i = 0; i < G::kWidth; ++i) dot += gradient.at[packet][i] * pieces.at[tap][packet][i];
      }
#pragma unroll
      for (int apart = 1; apart < G::kLanes; apart *= 2) {
        if ((turn + 1) % (2 * apart) == 0) dot = keep_one_sum(dots[turn - apart].at[tap], dot, apart);
      }
    }
  });
  return dots[G::kLanes - 1];
}

#if __CUDA_ARCH__ >= 800
// Adds a 16x16 matrix times a 16x8 one, with exact products and float32 sums. Group g of four lanes
// gives line g of the first (and, unused here, line g + 8), and column g of the second. Its lane
// g / 2 has their product in `sums[g % 2]`.
template <class T>
__device__ __forceinline__ void add_matrix_product(float (&sums)[4], uint2 line, uint2 column) {
#define WARPGATHER_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %4, %5, %5}, {%6, %7}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(line.x), "r"(line.y), "r"(column.x), "r"(column.y))
  if constexpr (std::is_same_v<T, BFloat16>) {
    WARPGATHER_MMA("bf16");
  } else {
    WARPGATHER_MMA("f16");
  }
#undef WARPGATHER_MMA
}

// On the tensor cores, where three instructions do the work of eighteen.
template <class G>
__device__ __forceinline__ Dots<G> matrix_dots(const DotReader<G>& reader,
                                               const GradientSlice<G>& gradient,
                                               const RowBoard<G>& board) {
  const uint32_t group = threadIdx.x % kWarpSize / G::kLanes;
  const uint4 line = gradient.at[0].words;
  // A turn's dots take the place of its rows.
  const Board<Dots<G>, G::kLanes> results(board);
  for_each_turn(reader, board, [&](int turn, const auto& /*posted*/, const auto& pieces) {
    Dots<G> dots;
#pragma unroll
    for (int tap = 0; tap < G::kTaps; ++tap) {
      const uint4 column = pieces.at[tap][0].words;
      float sums[4] = {};
      add_matrix_product<typename G::T>(sums, {line.x, line.y}, {column.x, column.y});
      add_matrix_product<typename G::T>(sums, {line.z, line.w}, {column.z, column.w});
      dots.at[tap] = group % 2 == 0 ? sums[0] : sums[1];
    }
    if (threadIdx.x % G::kLanes == group / 2) results.write(turn, dots);
  });
  __syncwarp();
  return results.read(threadIdx.x % G::kLanes);
}
#endif

template <class G>
__device__ __forceinline__ Dots<G> tap_dots(const DotReader<G>& reader,
                                            const GradientSlice<G>& gradient,
                                            const RowBoard<G>& board) {
#if __CUDA_ARCH__ >= 800
  if constexpr (G::kForm != Form::general && sizeof(typename G::T) == 2 && G::kLanes == 4) {
    return matrix_dots(reader, gradient, board);
  } else
#endif
  {
    return shuffled_dots(reader, gradient, board);
  }
}

}  // namespace warpgather::ms_deform_attn
