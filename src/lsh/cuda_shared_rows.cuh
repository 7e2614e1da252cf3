// Rows in shared memory, in a layout that tensor cores' factors are read from without conflicts.
#pragma once

#include "lsh/cuda_mma.cuh"
#include "lsh/cuda_quads.cuh"

namespace warpgather::lsh {

// The packets of a row are shuffled by its number. Eight lanes then find different banks in one
// packet of eight rows, and in packets p and p + 4 of every other row. Gaps between rows would do
// that too, but an asynchronous copy that moves half a sector fetches the sector twice.
template <class Real, int kWidth>
class SharedRows {
 public:
  static constexpr int kRowBytes = kWidth * sizeof(Real);
  static constexpr int kRowPackets = kRowBytes / kPacketBytes;

  // `first` is aligned to 128 bytes.
  __device__ __forceinline__ explicit SharedRows(std::byte* first) : first_(first) {}

  [[nodiscard]] __device__ __forceinline__ std::byte* packet(int row, int packet) const {
    const int shuffle = (row >> 1 & 3) | (row & 1) << 2;
    return first_ + row * kRowBytes + ((packet & 7) ^ shuffle) * kPacketBytes +
           (packet & ~7) * kPacketBytes;
  }

  [[nodiscard]] __device__ __forceinline__ Real& at(int row, int channel) const {
    return reinterpret_cast<Real*>(packet(row, channel / kPacketSize))[channel % kPacketSize];
  }

  // Quad `quad` of the eight from `8 * octet`.
  [[nodiscard]] __device__ __forceinline__ Quad<Real> read(int row, int octet, int quad) const {
    if constexpr (kPacketSize == kQuad) {
      return reinterpret_cast<const Quad<Real>*>(packet(row, quad))[8 * octet];
    } else {
      const int first = (8 * octet + quad) * kQuad;
      return {at(row, first), at(row, first + 1), at(row, first + 2), at(row, first + 3)};
    }
  }

  __device__ __forceinline__ void write(int row, int octet, int quad,
                                        const Quad<Real>& found) const {
    if constexpr (kPacketSize == kQuad) {
      reinterpret_cast<Quad<Real>*>(packet(row, quad))[8 * octet] = found;
    } else {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) at(row, (8 * octet + quad) * kQuad + i) = found.at[i];
    }
  }

  // Eight channels from `8 * step` of the 16 rows from `first`. In this and the next, rows past
  // `last` read as `last`, so that nothing from another bucket is ever multiplied.
  [[nodiscard]] __device__ __forceinline__ Left<Real> left(int first, int last, int step) const {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (kPacketSize == kQuad) {
      return __builtin_bit_cast(Left<Real>,
                                read_matrices(min(first + lane % 16, last), lane / 16, 2 * step));
    } else {
      Left<Real> found;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        found.at[i / 2][i % 2] =
            at(min(first + lane / 4 + i % 2 * 8, last), 8 * step + i / 2 * 4 + lane % 4);
      }
      return found;
    }
  }

  struct TwoRights {
    Right<Real> at[2];
  };

  // Two steps from the even `step`, of eight rows, as the columns of right factors.
  [[nodiscard]] __device__ __forceinline__ TwoRights rights(int first, int last, int step) const {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (kPacketSize == kQuad) {
      return __builtin_bit_cast(TwoRights,
                                read_matrices(min(first + lane % 8, last), lane / 8, 2 * step));
    } else {
      TwoRights found;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        found.at[i / 2].at[i % 2] = at(min(first + lane / 4, last), 8 * step + 4 * i + lane % 4);
      }
      return found;
    }
  }

 private:
  static constexpr int kPacketSize = kPacketBytes / sizeof(Real);

  // Every eight lanes name eight packets, of which lane 4g + t gets word t of packet g. The
  // packets are `own_packet + first_packet`, which have no bit in common.
  [[nodiscard]] __device__ __forceinline__ uint4 read_matrices(int row, int own_packet,
                                                               int first_packet) const {
    const auto own = static_cast<uint32_t>(__cvta_generic_to_shared(packet(row, own_packet)));
    uint4 words;
    asm volatile(
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "r"((own ^ (first_packet & 7) * kPacketBytes) + (first_packet & ~7) * kPacketBytes));
    return words;
  }

  std::byte* first_;
};

// Starts to copy a packet to shared memory, if it is wanted, with no branch.
__device__ __forceinline__ void start_copy(void* target, const void* source, bool is_wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred wanted;\n"
      "setp.ne.u32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16;}"
      :
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(target))),
        "l"(__cvta_generic_to_global(source)), "r"(static_cast<uint32_t>(is_wanted)));
#else
  if (is_wanted) *static_cast<uint4*>(target) = __ldg(static_cast<const uint4*>(source));
#endif
}

// Of the whole block.
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
  __syncthreads();
}

}  // namespace warpgather::lsh
