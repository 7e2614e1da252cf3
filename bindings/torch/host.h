// What the Python package needs of the host beside the kernels. These functions are private to it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "warpgather/c_api.h"
#include "warpgather/context.h"

extern "C" {

// A context's `parallel_for`, whose `pool` is the `GOMP_parallel` of PyTorch's OpenMP runtime.
// Threads of our own would compete with that runtime's, which spin while they wait for work.
void warpgather_host_parallel_for(void* pool, int32_t count, warpgather_task task, void* closure);

// Touching fresh memory 4 KB at a time can take longer than the kernel that fills it.
void warpgather_host_ask_for_huge_pages(void* data, size_t bytes);

// For the tests: sets the fields of CudaOverrides for all later calls, by either route.
void warpgather_host_override_cuda(int32_t scatter, int32_t lsh_shared_bytes);
const warpgather::CudaOverrides* warpgather_host_cuda_overrides();

// For the sweep: copies the ScatterWork of the last call since then.
void warpgather_host_cuda_work(double* terms);
}
