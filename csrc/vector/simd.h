// The instruction set that the hot loops use, chosen at run time.
#pragma once

#define SPARSEFIX_AVX2 "avx2,fma,f16c,bmi,bmi2,popcnt"
#define SPARSEFIX_AVX512 "avx2,fma,f16c,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl"

namespace sparsefix {

// In the order of INSTRUCTION_SETS in torchsparsefix/_primitives/backends.py.
enum class InstructionSet { portable, avx2, avx512 };

InstructionSet instruction_set();

#ifdef __x86_64__
template <class F>
__attribute__((target(SPARSEFIX_AVX2), flatten)) auto with_avx2(F body) {
  return body();
}

template <class F>
__attribute__((target(SPARSEFIX_AVX512), flatten)) auto with_avx512(F body) {
  return body();
}
#endif

// Runs a copy of `body` that the compiler vectorised for the instruction set in use. Capture by
// value: a store may alias whatever is captured by reference, and that stops vectorisation.
template <class F>
auto vectorized(F body) {
#ifdef __x86_64__
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::avx512) return with_avx512(body);
  if (set == InstructionSet::avx2) return with_avx2(body);
#endif
  return body();
}

// As `vectorized`, where the type at hand is worth the two further copies.
template <bool Worthwhile, class F>
auto vectorized_if(F body) {
  if constexpr (Worthwhile) {
    return vectorized(body);
  } else {
    return body();
  }
}

}  // namespace sparsefix
