// `dense.sparse_mask(mask)` for a coalesced COO mask, as one gather.
//
// torch.optim's Adagrad and SparseAdam read their moments this way at every step. PyTorch's kernel
// multiplies by a sparse tensor of ones instead.
#include "../fast_paths/sparse_tensors.h"
#include "../support/dense.h"
#include "../support/primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kAhead = 8, kLine = 64, kMostPrefetched = 8 * kLine;

OptionalTensor masked(Tensor dense, Tensor mask) {
  if (layout_of(dense) != Layout::dense || layout_of(mask) != Layout::coo || !is_flagged(mask) ||
      !holds_real_float(dense) || !dense.is_contiguous()) {
    return std::nullopt;
  }
  const auto a = taken_apart(mask);
  if (!a || !has_shape(dense, a->sizes) || dtype_code(dense) != dtype_code(a->values)) {
    return std::nullopt;
  }
  const auto [pointers, indices, facts] = copy(a->pointers, a->indices, a->grid);
  if (!Facts{facts}.canonical()) return std::nullopt;
  const Entries pattern = a->pattern();
  const Tensor values = new_tensor(dense, with_tail({pattern.count}, a->values));
  if (values.numel() == 0 || !has_shape(dense, with_tail(a->grid, values))) return std::nullopt;
  const int64_t bytes = entry_width(values) * element_bytes(values);
  const char* const from = data<char>(dense);
  char* const to = mutable_data<char>(values);
  const int64_t grain = std::min(kBlock, items_per_task(16 * kGrain, bytes + kLine));
  parallel_ranges(pattern.count, grain, [&](int64_t begin, int64_t end) {
    int64_t keys[kBlock];
    pattern.keys(begin, end, keys);
    for (int64_t k = 0, count = end - begin; k < count; ++k) {
      const char* later = from + keys[std::min(k + kAhead, count - 1)] * bytes;
      for (int64_t b = 0; b < std::min(bytes, kMostPrefetched); b += kLine) {
        __builtin_prefetch(later + b);
      }
      std::memcpy(to + (begin + k) * bytes, from + keys[k] * bytes, bytes);
    }
  });
  return put_together(Layout::coo, a->sizes, pointers, indices, values, true);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_fast_mask", TORCH_BOX(&masked));
}

}  // namespace sparsefix
