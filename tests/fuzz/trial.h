// What must hold for every call, whatever its arguments. A breach throws std::logic_error.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "arguments.h"

namespace warpgather::fuzzing {

struct ResultShape {
  Sizes sizes;
  int64_t element_bytes;
};

using Results = std::vector<std::vector<std::byte>>;

struct Pass {
  // Asked only if the inputs are valid.
  std::function<std::vector<ResultShape>()> shapes;
  // Gets at least as many pointers as there are shapes.
  std::function<warpgather_status(std::span<void* const>, const warpgather_context*, size_t*)> call;
};

// The results, or none if the pass was refused or is too large to run.
Results try_pass(Arguments& arguments, const Pass& pass);

}  // namespace warpgather::fuzzing
