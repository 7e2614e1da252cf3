// Reads the locations and weights of a task's queries, a block at a time, and writes their
// gradients.
#pragma once

#include <cstdint>

#include "cpu/slab.h"
#include "sampling/attention/cpu/kernels.h"

namespace warpgather::WARPGATHER_ISA {

template <class Real>
class SampleIterator {
 public:
  // The gradients are those that will be written.
  SampleIterator(const ms_deform_attn::Problem& problem, const ms_deform_attn::CpuTask& task,
                 const ms_deform_attn::Gradients& gradients = {});

  // Fills `block` for the next few queries, or returns false after the last.
  bool advance();

  // Turns `block.dots` into gradients, and writes the wanted ones.
  void write_gradients(const ms_deform_attn::Gradients& gradients);

  // A block's entries are its query heads, query by query.
  [[nodiscard]] WARPGATHER_INLINE int64_t query_head(int64_t entry) const {
    return first_query_head_ + query_of(entry) * problem_.heads + head_of(entry);
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t heads() const { return int64_t{1} << heads_log2_; }

  // Of a later block. Asked for a query at a time, they arrive while the channels are worked on;
  // all at once, they would stall the processor.
  WARPGATHER_INLINE void prefetch_samples_after(int64_t entry) const {
    for (int i = 0; i < field_count_; ++i) {
      const Field& field = fields_[i];
      prefetch(field.first, (first_query_ + query_of(entry)) * field.stride + field.ahead,
               field.bytes);
    }
  }

  ms_deform_attn::SampleBlock<Real> block;
  int64_t quad_slots;             // 1 for bilinear samples, and 4 for single pixels.
  int64_t slots = 0;              // For each entry: its samples, padded to whole quads.
  int64_t entries = 0;            // In this block.
  int64_t query_heads_ahead = 0;  // Of prefetches.

 private:
  // The task's part of a tensor that has numbers for each sample.
  struct Field {
    const std::byte* first;
    int64_t stride;  // From query to query.
    int64_t ahead;
    int64_t bytes;
  };

  using Strides = ms_deform_attn::SampleStrides;

  // Counted from the block's first query, and from the task's first head.
  [[nodiscard]] WARPGATHER_INLINE int64_t query_of(int64_t entry) const {
    return entry >> heads_log2_;
  }
  [[nodiscard]] WARPGATHER_INLINE int64_t head_of(int64_t entry) const {
    return entry & (heads() - 1);
  }

  // Of the first sample of the task's first head, in elements.
  [[nodiscard]] int64_t offset_of(int64_t query, Strides strides) const {
    return (task_.image * problem_.queries + query) * strides.query +
           task_.first_head * strides.head;
  }

  // Between the queries of a packed gradient, whose samples have `width` numbers.
  [[nodiscard]] int64_t gradient_gap(int64_t width) const {
    return (3 - width) * problem_.references.packed_weights;
  }

  // A sample has `width` numbers.
  void add_field(const void* data, DType dtype, int64_t width, Strides strides,
                 bool takes_all_levels = false);
  // Calls `body(source, target, count)` for each run of adjacent numbers.
  template <class From, class To, class Body>
  void read_field(const From* source, int64_t width, Strides strides, To* target,
                  const Body& body) const;
  void read_reals(const void* source, DType dtype, int64_t width, Strides strides,
                  Real* target) const;
  void write_reals(const Real* source, int64_t width, void* target, DType dtype) const;
  void read_weights();
  void read_locations();
  void read_coordinates();
  void find_centers();
  template <class Sampler, class Number>
  void locate(Sampler sampler, const Number* locations);
  void find_coefficients();
  template <int kTaps>
  void find_addresses();
  void prefetch_rows() const;
  template <class Sampler>
  void corner_gradients(Sampler sampler);
  void offset_gradients(Real* reference_terms);

  const ms_deform_attn::Problem& problem_;
  const ms_deform_attn::CpuTask& task_;
  int heads_log2_;
  int64_t first_query_head_ = 0;
  int64_t first_sample_;  // Of the task, within a query.
  int64_t samples_;
  int64_t first_query_;
  int64_t most_queries_ = 0;  // In a block.
  Field fields_[4];
  int field_count_ = 0;
};

}  // namespace warpgather::WARPGATHER_ISA
