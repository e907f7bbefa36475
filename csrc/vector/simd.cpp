// Finds the best instruction set of this processor, and lets tests choose a lesser one.
#include "simd.h"

#include <algorithm>
#include <atomic>

#include "../common/torch_api.h"

namespace sparsefix {
namespace {

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {  // every such processor has F16C, BMI and POPCNT too
    return InstructionSet::portable;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
#else
  return InstructionSet::portable;
#endif
}

std::atomic<InstructionSet> chosen{best_instruction_set()};

// Chooses the best instruction set up to `limit`, unless that is negative. Returns the one in use.
int64_t choose(int64_t limit) {
  const auto best = static_cast<int64_t>(best_instruction_set());
  if (limit >= 0) chosen = static_cast<InstructionSet>(std::min(limit, best));
  return static_cast<int64_t>(chosen.load());
}

}  // namespace

InstructionSet instruction_set() { return chosen.load(std::memory_order_relaxed); }

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_instruction_set", TORCH_BOX(&choose));
}

}  // namespace sparsefix
