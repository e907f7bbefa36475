// From marked bytes to their positions. A part of body.h.
#pragma once

#include "pack.h"

namespace sparsefix {
namespace {

// A bit for each of a line's bytes, which are 0 or 1.
SPARSEFIX_INLINE uint64_t marks_of(const uint8_t* line) {
  uint64_t bits = 0;
#if SPARSEFIX_VECTOR_BYTES == 64
  bits = _mm512_test_epi8_mask(read<__m512i>(line), read<__m512i>(line));
#elif SPARSEFIX_VECTOR_BYTES == 32
  for (int k = 0; k < kMarkLine; k += 32) {
    const uint32_t half = _mm256_movemask_epi8(_mm256_slli_epi64(read<__m256i>(line + k), 7));
    bits |= uint64_t{half} << k;
  }
#else
  for (int k = 0; k < kMarkLine; k += 8) {
    bits |= (read<uint64_t>(line + k) * 0x0102040810204080 >> 56) << k;
  }
#endif
  return bits;
}

// The number of a line's marks cannot be predicted, so it writes several positions at a time.
int64_t take_marks(uint8_t* marks, const uint32_t* lines, int64_t count, uint32_t* out) {
  constexpr uint64_t kLast = uint64_t{1} << 63;
  uint32_t* next = out;
  for (int64_t k = 0; k < count; ++k) {
    const uint32_t first = lines[k] * kMarkLine;
    uint64_t bits = marks_of(marks + first);
    std::memset(marks + first, 0, kMarkLine);
    uint32_t* const end = next + __builtin_popcountll(bits);
    for (int step = 0; step < 2; ++step, bits &= bits - 1) {
      *next++ = first + __builtin_ctzll(bits | kLast);
    }
#pragma GCC unroll 1
    while (next < end) {
      SPARSEFIX_UNROLL
      for (int step = 0; step < 8; ++step, bits &= bits - 1) {
        *next++ = first + __builtin_ctzll(bits | kLast);
      }
    }
    next = end;
  }
  return next - out;
}

}  // namespace
}  // namespace sparsefix
