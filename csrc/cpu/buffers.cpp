// Allocation, with a request for huge pages where the system has them.
#include "buffers.h"

#ifdef __linux__
#include <sys/mman.h>
#include <sys/sysinfo.h>
#endif

namespace sparsefix {
namespace {

void advise_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(block);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

double total_memory() {
#ifdef __linux__
  struct sysinfo info;
  if (sysinfo(&info) == 0) return (1.0 * info.totalram + info.totalswap) * info.mem_unit;
#endif
  return 0x1p46;
}

}  // namespace

// A system that overcommits grants any allocation, and kills the process that fills it.
void require_room(int64_t count, int64_t size) {
  static const double known = total_memory();
  const double bytes = static_cast<double>(count) * size;
  require(bytes <= known || bytes <= total_memory(), "out of memory: cannot allocate ", count,
          " elements of ", size, " bytes");
}

Tensor new_tensor(const Tensor& like, const Shape& shape, int32_t dtype) {
  Tensor tensor = empty(like, shape, dtype);
  require_room(tensor.numel(), element_bytes(tensor));
  advise_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * element_bytes(tensor));
  return tensor;
}

void* allocate(int64_t count, size_t size) {
  require_room(count, size);
  const size_t bytes = count * size;
  void* block = std::malloc(bytes > 0 ? bytes : 1);
  require(block != nullptr, "out of memory: cannot allocate ", count, " elements of ", size,
          " bytes");
  advise_huge_pages(block, bytes);
  return block;
}

}  // namespace sparsefix
