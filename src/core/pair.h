#pragma once

namespace warpgather {

template <class Number>
struct Pair {
  Number x;
  Number y;
};

}  // namespace warpgather
