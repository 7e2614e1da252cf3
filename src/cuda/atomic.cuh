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

}  // namespace warpgather
