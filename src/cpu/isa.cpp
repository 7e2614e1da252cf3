#include "cpu/isa.h"

#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "warpgather/context.h"

namespace warpgather {
namespace {

constexpr std::array kIsaNames{"baseline", "avx2", "avx512"};

Isa widest_isa() {
#ifdef WARPGATHER_HAS_X86_KERNELS
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

}  // namespace

Isa active_isa() {
  const Isa widest = widest_isa();
  const char* forced = std::getenv("WARPGATHER_CPU_ISA");
  if (forced == nullptr || *forced == '\0') return widest;

  std::string available;
  for (size_t index = 0; index <= static_cast<size_t>(widest); ++index) {
    if (std::string_view(forced) == kIsaNames.at(index)) return static_cast<Isa>(index);
    available.append(index == 0 ? "" : ", ").append(kIsaNames.at(index));
  }
  throw std::invalid_argument(
      "WARPGATHER_CPU_ISA must be unset or name an instruction set of this processor (" +
      available + "), but is '" + forced + "'");
}

const char* cpu_isa() {
  return kIsaNames.at(static_cast<size_t>(active_isa()));
}

}  // namespace warpgather
