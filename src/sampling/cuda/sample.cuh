#pragma once

#include "sampling/cell.h"

namespace warpgather {

// A sample that has been read and located. One that takes a single pixel has only corner 0 inside.
template <class Real>
struct Sample {
  Cell<Real> cell;
  Real weight;
};

}  // namespace warpgather
