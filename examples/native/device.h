// Memory and a stream, on the CPU or the GPU, for both programs. Any failure ends the program.
#ifndef EXAMPLE_DEVICE_H
#define EXAMPLE_DEVICE_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

typedef struct device {
  bool is_gpu;
  struct CUstream_st* stream;
} device;

static inline void require(bool holds, const char* complaint) {
  if (holds) return;
  fprintf(stderr, "%s\n", complaint);
  exit(1);
}

#ifdef WITH_CUDA
static inline void check_cuda(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}
#endif

// Says whether there is one. With the argument --require-gpu there must be.
static inline bool open_gpu(device* gpu, int argc, char** argv) {
  gpu->is_gpu = false;
#ifdef WITH_CUDA
  int count = 0;
  gpu->is_gpu = cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  if (gpu->is_gpu) check_cuda(cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking));
#endif
  if (!gpu->is_gpu) puts("cuda: skipped, for lack of a GPU or of a package with CUDA");
  require(gpu->is_gpu || argc < 2 || strcmp(argv[1], "--require-gpu") != 0, "a GPU is required");
  return gpu->is_gpu;
}

static inline void* allocate(device where, size_t bytes) {
  void* memory = where.is_gpu ? NULL : malloc(bytes);
#ifdef WITH_CUDA
  if (where.is_gpu) check_cuda(cudaMalloc(&memory, bytes));
#endif
  require(memory != NULL || bytes == 0, "out of memory");
  return memory;
}

// Waits for the work that may still use it.
static inline void release(device where, void* memory) {
#ifdef WITH_CUDA
  if (where.is_gpu) {
    check_cuda(cudaStreamSynchronize(where.stream));
    check_cuda(cudaFree(memory));
  }
#endif
  if (!where.is_gpu) free(memory);
}

// To the device or from it, after the work that is queued there.
static inline void transfer(device where, void* target, const void* source, size_t bytes) {
#ifdef WITH_CUDA
  if (where.is_gpu) {
    check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, where.stream));
    check_cuda(cudaStreamSynchronize(where.stream));
  }
#endif
  if (!where.is_gpu) memcpy(target, source, bytes);
}

#endif
