// Zeros that cost nothing until they are touched.
#pragma once

#include <cstddef>

namespace sparsefix {

struct ByteRange {
  char *begin, *end;
};

// Hands the whole pages of a very large block back to the system, which supplies zeros in their
// place. Returns the part of the block that is now zero, or an empty range at its end.
ByteRange zero_pages(void* block, size_t bytes);

}  // namespace sparsefix
