// Finds the samples of an anchor that are in view, a block at a time.
#pragma once

#include <cstdint>

#include "sampling/aggregation/cpu/kernels.h"
#include "sampling/samplers/bilinear.h"

namespace warpgather::WARPGATHER_ISA::aggregation {

using deformable_aggregation::Problem;

template <class Real>
struct VisibleSample {
  int32_t rows[kCorners];  // Negative off the map.
  CornerValues<Real> shares;
  Real fx;
  Real fy;
  int32_t number;  // Within the anchor, as is the next.
  int32_t weight_row;
  int32_t pair;
  const Level* level;
};

template <class Real>
class VisibleSamples {
 public:
  static constexpr int kCapacity = 64;

  // `anchor` is counted through the batch.
  VisibleSamples(const Problem& problem, const Level* levels, int64_t anchor)
      : problem_(problem), levels_(levels), anchor_(anchor), scale_(problem.scales) {}

  // Fills the next block, or returns false after the last.
  bool advance();

  [[nodiscard]] const VisibleSample<Real>* begin() const { return block_; }
  [[nodiscard]] const VisibleSample<Real>* end() const { return block_ + count_; }

 private:
  template <class T>
  void fill(const T* locations);

  const Problem& problem_;
  const Level* levels_;
  int64_t anchor_;
  int32_t pair_ = -1;
  int32_t point_ = -1;
  int32_t camera_ = -1;
  int32_t scale_;  // The next of that pair.
  Real u_ = 0;
  Real v_ = 0;
  int count_ = 0;
  VisibleSample<Real> block_[kCapacity];
};

}  // namespace warpgather::WARPGATHER_ISA::aggregation
