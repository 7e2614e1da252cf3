// What an operator borrows from its caller: threads or a stream, and scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

struct CUstream_st;  // What cudaStream_t points to, so that this header needs no CUDA toolkit.

namespace warpgather {

/// Scratch memory on the inputs' device, aligned to 16 bytes. Its contents do not matter.
using Workspace = std::span<std::byte>;

/// Gets a number of bytes, which is never 0. The memory must last until the pass has finished.
using WorkspaceAllocator = std::function<Workspace(size_t bytes)>;

/// Gives a pass its memory, after the pass has checked its inputs. That saves the checks and the
/// planning of `output_shape` and `..._workspace_bytes`. Each function is called at most once, and
/// may throw.
template <class Results>
struct Allocator {
  /// Gets the shape of the first result, and returns where all of them are to be written.
  std::function<Results(std::span<const int64_t> shape)> results;
  WorkspaceAllocator workspace;
};

struct CpuContext {
  /// The most tasks that an operator asks to run at once. It never changes a result.
  int threads = 1;
  /// Calls `task(0)` to `task(count - 1)`, in any order or together, and returns when all are
  /// done. Left empty, tasks run on the calling thread.
  std::function<void(int count, const std::function<void(int)>& task)> parallel_for;
};

struct CudaOverrides;

struct CudaContext {
  /// Work is queued here and never waited for. The inputs' device must be the current one.
  CUstream_st* stream = nullptr;
  /// Asks for the same bits on every run, also where atomics would be faster.
  bool repeatable = false;
  /// For the library's own tests. Leave it null.
  const CudaOverrides* overrides = nullptr;
};

/// The instruction set that CPU kernels use: "baseline", "avx2" or "avx512". It is the widest
/// that the processor has, unless the environment variable WARPGATHER_CPU_ISA names another.
const char* cpu_isa();

/// The toolkit and architectures of the CUDA kernels, as in "CUDA 12.9, architectures 8.0 9.0+PTX".
std::string cuda_build();

/// Throws std::runtime_error, with the remedy, if the CUDA kernels cannot run on the current
/// device.
void check_cuda_build();

}  // namespace warpgather
