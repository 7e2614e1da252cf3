// libFuzzer's entry. The first byte chooses among the processor's instruction sets.
#include <array>
#include <cstdlib>
#include <string>

#include "operators.h"
#include "warpgather/context.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  static const std::string widest = warpgather::cpu_isa();
  const std::array names{"baseline", widest == "baseline" ? "baseline" : "avx2", widest.c_str()};
  setenv("WARPGATHER_CPU_ISA", names.at(data[0] % names.size()), 1);
  warpgather::fuzzing::try_operator({data + 1, size - 1});
  return 0;
}
