#pragma once

#include "warpgather/context.h"

namespace warpgather {

// For a caller that has allocated in advance. It borrows both.
template <class Results>
Allocator<Results> allocator_of(const Results& results, const Workspace& workspace) {
  return {.results = [&](std::span<const int64_t> /*shape*/) { return results; },
          .workspace = [&](size_t /*bytes*/) { return workspace; }};
}

}  // namespace warpgather
