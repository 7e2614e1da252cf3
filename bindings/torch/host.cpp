#include "host.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "../c/call.h"
#include "cuda/overrides.h"

namespace {

// The runtimes of GNU, LLVM and Intel all have it.
using GompParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

struct Job {
  int32_t count;
  warpgather_task task;
  void* closure;
  std::atomic<int32_t> next = 0;
};

void work_on(void* data) {
  Job& job = *static_cast<Job*>(data);
  for (int32_t index = job.next++; index < job.count; index = job.next++) {
    job.task(job.closure, index);
  }
}

}  // namespace

void warpgather_host_parallel_for(void* pool, int32_t count, warpgather_task task, void* closure) {
  Job job{count, task, closure};
  if (count <= 1) return work_on(&job);
  // The whole team, as in PyTorch: for a smaller one, GNU's runtime ends threads.
  reinterpret_cast<GompParallel>(pool)(work_on, &job, 0, 0);
}

void warpgather_host_ask_for_huge_pages([[maybe_unused]] void* data,
                                        [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<std::byte*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

void warpgather_host_override_cuda(int32_t scatter, int32_t lsh_shared_bytes) {
  static warpgather::CudaOverrides overrides;
  static warpgather::ScatterWork work;
  work = {};
  overrides = {static_cast<warpgather::ScatterKind>(scatter), lsh_shared_bytes, &work};
  warpgather::c::cuda_overrides = &overrides;
}

void warpgather_host_cuda_work(double* terms) {
  std::ranges::copy(*warpgather::c::cuda_overrides->work, terms);
}

const warpgather::CudaOverrides* warpgather_host_cuda_overrides() {
  return warpgather::c::cuda_overrides;
}
