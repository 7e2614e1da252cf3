// What each device gives the public functions.
#pragma once

#include <cstddef>

#include "lsh/problem.h"

namespace warpgather::lsh {

size_t hash_workspace_bytes(const Problem& problem, const CpuContext& context);
size_t hash_workspace_bytes(const Problem& problem, const CudaContext& context);

void hash(const Problem& problem, const Codes& codes, Workspace workspace,
          const CpuContext& context);
void hash(const Problem& problem, const Codes& codes, Workspace workspace,
          const CudaContext& context);

size_t sum_workspace_bytes(const Problem& problem, const CpuContext& context);
size_t sum_workspace_bytes(const Problem& problem, const CudaContext& context);

void sum(const Problem& problem, const WorkspaceAllocator& allocate, const CpuContext& context);
void sum(const Problem& problem, const WorkspaceAllocator& allocate, const CudaContext& context);

}  // namespace warpgather::lsh
