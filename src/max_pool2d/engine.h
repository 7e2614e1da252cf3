// What each device gives the public functions. No problem that comes here is empty.
#pragma once

#include <cstddef>

#include "max_pool2d/problem.h"

namespace warpgather::max_pool2d {

struct ForwardData {
  const void* input;
  void* output;
  void* positions;  // May be null.
};

struct BackwardData {
  const void* grad_output;
  const void* positions;
  void* grad_input;
};

// It serves either pass.
size_t workspace_bytes(const Problem& problem, const CpuContext& context);
size_t workspace_bytes(const Problem& problem, const CudaContext& context);

void find_maxima(const Problem& problem, const ForwardData& data, const Launch& launch,
                 Workspace workspace, const CpuContext& context);
void find_maxima(const Problem& problem, const ForwardData& data, const Launch& launch,
                 Workspace workspace, const CudaContext& context);

void write_indices(const Problem& problem, const void* positions, int64_t* indices,
                   const CpuContext& context);
void write_indices(const Problem& problem, const void* positions, int64_t* indices,
                   const CudaContext& context);

void sum_gradients(const Problem& problem, const BackwardData& data, Workspace workspace,
                   const CpuContext& context);
void sum_gradients(const Problem& problem, const BackwardData& data, Workspace workspace,
                   const CudaContext& context);

}  // namespace warpgather::max_pool2d
