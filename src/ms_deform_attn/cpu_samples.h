// Walks a task's queries a block at a time: locations and weights in, their gradients out.
#pragma once

#include <cstdint>

#include "ms_deform_attn/cpu_kernels.h"

namespace warpgather::WARPGATHER_ISA {

template <class Real>
class SampleWalk {
 public:
  SampleWalk(const ms_deform_attn::Problem& problem, const ms_deform_attn::CpuTask& task);

  // Fills `block` for the next few queries, or returns false after the last.
  bool advance();

  // Turns `block.dots` into gradients, and writes the wanted ones.
  void write_gradients(const ms_deform_attn::Gradients& gradients);

  // The row of the output that belongs to a query of this block.
  [[nodiscard]] int64_t row(int64_t query) const {
    return problem_.row(task_.image, first_query_ + query, task_.head);
  }

  ms_deform_attn::SampleBlock<Real> block;
  int64_t samples;      // For each query.
  int64_t queries = 0;  // In this block.

 private:
  void read_field(const void* source, DType dtype, int64_t width, Real* target) const;
  void write_field(const Real* source, int64_t width, void* target, DType dtype) const;
  void locate_corners();
  void prefetch_corners() const;

  const ms_deform_attn::Problem& problem_;
  const ms_deform_attn::CpuTask& task_;
  int64_t first_query_;
  int64_t most_queries_;
};

}  // namespace warpgather::WARPGATHER_ISA
