// Compiled once per instruction set, without fused multiply-add (see rounded_product).
#include "sampling/aggregation/cpu/samples.h"

#include "cpu/slab.h"

namespace warpgather::WARPGATHER_ISA::aggregation {

template <class Real>
template <class T>
void VisibleSamples<Real>::fill(const T* locations) {
  const int32_t scales = problem_.scales;
  while (count_ < kCapacity) {
    if (scale_ == scales) {
      if (pair_ + 1 == problem_.pairs()) return;
      ++pair_;
      camera_ = camera_ + 1 == problem_.cameras ? 0 : camera_ + 1;
      point_ += camera_ == 0 ? 1 : 0;
      const auto location = load<2>(locations + 2 * int64_t{pair_});
      u_ = location[0];
      v_ = location[1];
      if (!deformable_aggregation::is_in_view(u_, v_)) continue;
      scale_ = 0;
    }
    const Level& level = levels_[camera_ * scales + scale_];
    const Cell<Real> cell = BilinearSampler::locate(u_, v_, level);
    VisibleSample<Real>& sample = block_[count_++];
    for (int corner = 0; corner < kCorners; ++corner) {
      sample.rows[corner] = corner_row_or_none(cell, level.width, corner);
    }
    sample.shares = corner_coefficients(line_weights(cell.fx, cell.fy, Real{1}));
    sample.fx = cell.fx;
    sample.fy = cell.fy;
    sample.weight_row = problem_.weight_row(point_, camera_ * scales + scale_);
    sample.number = pair_ * scales + scale_++;
    sample.pair = pair_;
    sample.level = &level;
  }
}

template <class Real>
bool VisibleSamples<Real>::advance() {
  count_ = 0;
  dispatch_computed_in<Real>(problem_.locations_dtype, [&]<class T>() {
    fill(static_cast<const T*>(problem_.locations) + anchor_ * problem_.pairs() * 2);
  });
  return count_ > 0;
}

template class VisibleSamples<float>;
template class VisibleSamples<double>;

}  // namespace warpgather::WARPGATHER_ISA::aggregation
