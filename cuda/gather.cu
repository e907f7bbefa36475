// out[i] = values[positions[i]], or zero for position -1: O(size of out).
// Entries move as the widest words that their size and alignment allow, whatever their dtype.
// Rows of a strided matrix are read where they are.

#include "lanes.cuh"
#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

// The bytes of an entry, and those from one entry and from one word to the next.
struct Spacing {
  int64_t size, stride, step;
};

template <class Word>
void gather_words(const Device& device, const Tensor& values, Indices positions, Spacing bytes,
                  const Tensor& result) {
  constexpr int64_t kWord = sizeof(Word);
  const int64_t words = bytes.size / kWord, stride = bytes.stride / kWord,
                step = bytes.step / kWord;
  const Word* in = data<Word>(values);
  Word* out = mutable_data<Word>(result);
  const int64_t bound = values.size(0), per_entry = std::max<int64_t>(words, 1);
  for_each(device, result.size(0) * per_entry, [=] __device__(int64_t i) {
    const int64_t entry = per_entry == 1 ? i : i / per_entry, source = positions[entry];
    device_assert(source >= -1 && source < bound, "a position is out of bounds");
    if (words > 0) out[i] = source < 0 ? Word{} : in[source * stride + (i - entry * words) * step];
  });
}

Tensor gather(Tensor values, Tensor positions) {
  operands::gather(values, positions);
  const Device device(values);
  return gather_values(device, values, packed(positions));
}

}  // namespace

Tensor gather_values(const Device& device, const Tensor& given, const Tensor& positions) {
  const auto address = [](const Tensor& t) { return reinterpret_cast<uintptr_t>(data<void>(t)); };
  const int64_t element = given.element_size(), size = entry_width(given) * element;
  const bool strided = !given.is_contiguous() && given.dim() <= 2 && address(given) % element == 0;
  const Tensor values = strided ? given : packed(given);
  const Tensor out = device.array(with_tail({positions.numel()}, values), dtype_code(values));
  const uintptr_t alignment = (strided ? element : size | address(values)) | 16;
  const int64_t word = alignment & -alignment;
  const Spacing bytes =
      strided ? Spacing{size, values.stride(0) * element, values.stride(values.dim() - 1) * element}
              : Spacing{size, size, word};
  const auto move = word == 16  ? gather_words<Pack<uint32_t, 4>>
                    : word == 8 ? gather_words<uint64_t>
                    : word == 4 ? gather_words<uint32_t>
                    : word == 2 ? gather_words<uint16_t>
                                : gather_words<uint8_t>;
  move(device, values, reader(positions), bytes, out);
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_gather", TORCH_BOX(&gather)); }

}  // namespace sparsefix::gpu
