// Queues the sorted scatter (see plan.h) for an operator, which describes its samples by a Sampler:
//
//   read(table, levels, level, indices, samples)  fills an array with some of a level's Samples
//   source(index)                                 the row of the source that one of them adds
//
// `beside_the_sort` may queue a kernel of the operator's with PDL (see cuda/launch.cuh). `sum`
// queues the kernel that writes a partition's tables, such as that of row_sums.cuh.
#pragma once

#include <functional>
#include <type_traits>

#include "sampling/cuda/sorted_scatter/chunk_sort.cuh"
#include "sampling/cuda/sorted_scatter/global_sort.cuh"

namespace warpgather::sorted_scatter {

template <class Real, class Sampler>
void launch(const Plan& plan, const Buffers& buffers, const LevelSource& levels,
            const Sampler& sampler, cudaStream_t stream,
            const std::function<void()>& beside_the_sort,
            const std::function<void(const Partition&)>& sum) {
  const int32_t heads = plan.sizes.heads;
  const int64_t tables = int64_t{plan.sizes.images} * heads;
  for (int64_t first = 0; first < tables; first += plan.tables_at_once) {
    Partition partition{
        .plan = plan,
        .levels = levels,
        .level_count = Divisor(plan.sizes.levels),
        .heads = Divisor(heads),
        .first_image = first / heads,
        .first_head = static_cast<int32_t>(first % heads),
        .tables = static_cast<int32_t>(smaller<int64_t>(plan.tables_at_once, tables - first)),
        .offsets = buffers.offsets,
        .records = buffers.records[0],
        .keys = buffers.pairs[0].keys};
    if (plan.sort == Sort::global) {
      sort_globally<Real>(partition, sampler, buffers, stream);
    } else if constexpr (std::is_same_v<Real, float>) {
      sort_chunks(partition, sampler, stream);
    }
    if (first == 0) beside_the_sort();
    sum(partition);
  }
}

}  // namespace warpgather::sorted_scatter
