// Vector atomics on global memory.
#pragma once

#include "cuda/vec.cuh"

namespace warpgather {

// One instruction from architecture 9.0 on, and four before it. `target` is aligned to 16 bytes.
__device__ __forceinline__ void atomic_add(float* target, const Vec4<float>& vec4) {
  __builtin_assume(__isGlobal(target));
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(target),
            float4{vec4.at[0], vec4.at[1], vec4.at[2], vec4.at[3]});
#else
#pragma unroll
  for (int i = 0; i < kVec4Size; ++i) atomicAdd(target + i, vec4.at[i]);
#endif
}

// Two or four numbers, aligned to their size, with no branch around the address. It needs
// architecture 9.0.
template <int kCount>
__device__ __forceinline__ void atomic_add_if(bool is_wanted, float* target,
                                              const float (&reals)[kCount]) {
#define WARPGATHER_RED(instruction)                                                                \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add." instruction "}"           \
               :                                                                                   \
               : "r"(static_cast<uint32_t>(is_wanted)), "l"(target), "f"(reals[0]), "f"(reals[1]), \
                 "f"(reals[kCount - 2]), "f"(reals[kCount - 1]))
  if constexpr (kCount == 2) {
    WARPGATHER_RED("v2.f32 [%1], {%2, %3};");
  } else {
    WARPGATHER_RED("v4.f32 [%1], {%2, %3, %4, %5};");
  }
#undef WARPGATHER_RED
}

}  // namespace warpgather
