#pragma once

#include <cstdint>

namespace warpgather {

// Ordered: a processor that has one has those before it.
enum class Isa : uint8_t { baseline, avx2, avx512 };

// See cpu_isa(). The environment is read at every call, so one process can test every build.
Isa active_isa();

// Calls `body.template operator()<isa>()` with the active instruction set.
template <class Body>
decltype(auto) dispatch_isa(const Body& body) {
  [[maybe_unused]] const Isa isa = active_isa();
#ifdef WARPGATHER_HAS_X86_KERNELS
  if (isa == Isa::avx512) return body.template operator()<Isa::avx512>();
  if (isa == Isa::avx2) return body.template operator()<Isa::avx2>();
#endif
  return body.template operator()<Isa::baseline>();
}

}  // namespace warpgather
