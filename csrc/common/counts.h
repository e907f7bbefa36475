// Arithmetic on counts and sizes.
#pragma once

#include "scalar.h"

namespace sparsefix {

SPARSEFIX_SHARED int64_t ceil_div(int64_t count, int64_t size) {
  return count / size + (count % size != 0);
}

// The number of bits that the values below `size` need.
inline int bits_for(int64_t size) { return size <= 1 ? 0 : 64 - __builtin_clzll(size - 1); }

}  // namespace sparsefix
