// out[i] = values[positions[i]], or zero for position -1: O(size of out).
// Entries move as the widest words that their size and alignment allow, whatever their dtype.

#include "lanes.cuh"
#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

template <class Word>
void gather_words(const Device& device, const Tensor& values, Indices positions, int64_t bytes,
                  const Tensor& result) {
  const int64_t words = bytes / sizeof(Word);
  const Word* in = data<Word>(values);
  Word* out = mutable_data<Word>(result);
  for_each(device, result.size(0) * words, [=] __device__(int64_t i) {
    const int64_t entry = words == 1 ? i : i / words, source = positions[entry];
    out[i] = source < 0 ? Word{} : in[source * words + (i - entry * words)];
  });
}

void require_in_bounds(const Device& device, const Tensor& array, int64_t bound) {
  const int64_t count = array.numel();
  const Indices positions = reader(array);
  const Tensor scratch = device.scratch<unsigned long long>(1);
  // The distance of the first wrong position from the end.
  unsigned long long* wrong = mutable_data<unsigned long long>(scratch);
  device.fill_bytes(wrong, 0, byte_size(scratch));
  for_each(device, count, [=] __device__(int64_t i) {
    if (positions[i] < -1 || positions[i] >= bound) {
      atomicMax(wrong, static_cast<unsigned long long>(count - i));
    }
  });
  const int64_t i = count - static_cast<int64_t>(device.read(wrong));
  if (i == count) return;
  const Tensor wide = widened(device, array);
  fail("positions[", i, "] is ", device.read(data<int64_t>(wide) + i), ", out of bounds for ",
       bound, " entries");
}

Tensor gather(Tensor values, Tensor positions) {
  require(values.dim() > 0 && positions.dim() == 1, "expected one position per entry");
  require(holds<int64_t>(positions) || holds<int32_t>(positions), "positions must be integers");
  require(values.device() == positions.device(), "positions and values must share a device");
  const Device device(values);
  positions = packed(positions);
  require_in_bounds(device, positions, values.size(0));
  return gather_values(device, packed(values), positions);
}

}  // namespace

Tensor gather_values(const Device& device, const Tensor& values, const Tensor& positions) {
  const Tensor out = device.array(with_tail({positions.numel()}, values), dtype_code(values));
  const int64_t bytes = entry_width(values) * values.element_size();
  const uintptr_t alignment = bytes | reinterpret_cast<uintptr_t>(data<void>(values));
  const auto move = alignment % 16 == 0  ? gather_words<Pack<uint32_t, 4>>
                    : alignment % 8 == 0 ? gather_words<uint64_t>
                    : alignment % 4 == 0 ? gather_words<uint32_t>
                    : alignment % 2 == 0 ? gather_words<uint16_t>
                                         : gather_words<uint8_t>;
  move(device, values, reader(positions), bytes, out);
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_gather", TORCH_BOX(&gather)); }

}  // namespace sparsefix::gpu
