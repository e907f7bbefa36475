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
  const int64_t bound = values.size(0), per_entry = std::max<int64_t>(words, 1);
  for_each(device, result.size(0) * per_entry, [=] __device__(int64_t i) {
    const int64_t entry = per_entry == 1 ? i : i / per_entry, source = positions[entry];
    device_assert(source >= -1 && source < bound, "a position is out of bounds");
    if (words > 0) out[i] = source < 0 ? Word{} : in[source * words + (i - entry * words)];
  });
}

Tensor gather(Tensor values, Tensor positions) {
  operands::gather(values, positions);
  const Device device(values);
  return gather_values(device, packed(values), packed(positions));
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
