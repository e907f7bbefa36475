// Allocation, with a request for huge pages where the system has them.
#include "buffers.h"

#include "../../common/arguments.h"

#ifdef __linux__
#include <sys/mman.h>
#include <sys/sysinfo.h>
#endif

namespace sparsefix {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

void advise_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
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

Tensor new_tensor(const Tensor& like, Sizes shape, int32_t dtype) {
  Tensor tensor = empty(like, shape.data(), shape.size(), dtype);
  const int64_t count = tensor.numel();
  if (count < static_cast<int64_t>(kHugePage / sizeof(Complex<double>))) return tensor;
  require_room(count, element_bytes(tensor));
  advise_huge_pages(tensor.mutable_data_ptr(), count * element_bytes(tensor));
  return tensor;
}

Tensor new_values(const Tensor& values, int64_t count) {
  const Sizes sizes = values.sizes();
  if (sizes.size() == 1) return new_tensor(values, {count});
  if (sizes.size() == 2) return new_tensor(values, {count, sizes[1]});
  return new_tensor(values, with_tail({count}, values));
}

Tensor restrided(const Tensor& tensor, Sizes shape, Sizes strides) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), shape.size(), shape.data(),
                                                        strides.data(), 0, &handle));
  return Tensor(handle);
}

void* allocate(int64_t count, size_t size) {
  require_room(count, size);
  const size_t bytes = count * size;
  // No vector straddles two cache lines in a block that is large enough for that to matter.
  void* block = bytes < 4096 ? std::malloc(bytes + 1) : std::aligned_alloc(64, (bytes + 63) & -64);
  require(block != nullptr, "out of memory: cannot allocate ", count, " elements of ", size,
          " bytes");
  advise_huge_pages(block, bytes);
  return block;
}

}  // namespace sparsefix
