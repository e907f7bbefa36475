// The system clears a fresh page before anyone writes to it, so clearing it again doubles the work.
#include "pages.h"

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace sparsefix {

ByteRange zero_pages(void* block, size_t bytes) {
  char* const first = static_cast<char*>(block);
#if defined(__linux__) && defined(MADV_FREE)
  constexpr size_t kFreshBytes = 32 << 20;  // smaller blocks are often recycled, pages and all
  if (bytes >= kFreshBytes) {
    const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    const size_t skipped = -reinterpret_cast<uintptr_t>(first) & (page - 1);
    const size_t length = (bytes - skipped) & ~(page - 1);
    char* const begin = first + skipped;
    unsigned char state = 0;
    const bool recycled = mincore(begin + (length / 2 & ~(page - 1)), page, &state) || (state & 1);
    if (recycled) return {first + bytes, first + bytes};  // clearing beats faulting pages in again
    // MADV_DONTNEED gives zeros in private anonymous memory, and MADV_FREE refuses any other kind.
    // The witness exposes an emulator that reports success and does nothing.
    volatile char* const witness = begin;
    *witness = 1;
    if (madvise(begin, length, MADV_FREE) == 0 && madvise(begin, length, MADV_DONTNEED) == 0 &&
        *witness == 0) {
      return {begin, begin + length};
    }
  }
#endif
  return {first + bytes, first + bytes};
}

}  // namespace sparsefix
