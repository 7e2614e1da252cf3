// What must hold for every call, whatever its arguments. A breach throws std::logic_error.
#pragma once

#include <functional>
#include <vector>

#include "arguments.h"

namespace warpgather::fuzzing {

template <class Struct>
Struct blank() {
  Struct result{};
  result.struct_size = sizeof(Struct);
  return result;
}

using Pass = std::function<warpgather_status(const warpgather_context*, size_t* needed_bytes)>;

template <class Function, class Args>
Pass bound(Function function, const Args& args) {
  return [function, &args](auto... rest) { return function(&args, rest...); };
}

struct Result {
  void** field;  // Of the pass's struct.
  Sizes sizes;   // They need to be right only if the inputs are valid.
  int64_t element_bytes;
};

// Returns whether the pass ran, and was neither refused nor too large. Each field is then null or
// points to its result, for a later pass to read; otherwise `arguments` may no longer be run.
bool try_pass(Arguments& arguments, const Pass& pass, const std::vector<Result>& results);

}  // namespace warpgather::fuzzing
