// _check: whether the keys of a pattern increase strictly. One vectorised pass over the indices.
#include <atomic>

#include "primitives.h"

namespace sparsefix {
namespace {

// Whether the entries [begin, end) of a coordinate matrix are in bounds and in strict order.
bool matrix_in_order(const Entries& pattern, int64_t begin, int64_t end) {
  const int64_t height = pattern.rows(), width = pattern.cols();
  return vectorized([=, row = pattern.axis(0), col = pattern.axis(1)] {
    int64_t wrong = !below(row[begin], height) | !below(col[begin], width);
    for (int64_t e = begin + 1; e < end; ++e) {
      const int64_t descends = col[e] <= col[e - 1];
      wrong |= !below(row[e], height) | !below(col[e], width);
      wrong |= static_cast<uint64_t>(row[e]) < static_cast<uint64_t>(row[e - 1]) + descends;
    }
    return wrong == 0;
  });
}

bool keys_in_order(const Entries& pattern, int64_t begin, int64_t end) {
  int64_t keys[kBlock];
  for (; begin + 1 < end || begin == 0; begin += kBlock - 1) {
    const int64_t length = std::min(kBlock, end - begin);
    pattern.keys(begin, begin + length, keys);
    if (!increase_strictly(keys, length)) return false;
  }
  return true;
}

Facts examine(const Entries& pattern) {
  const bool in_order = is_canonical(pattern);
  if (!in_order) require_bounds(pattern);
  return Facts::found(in_order);
}

int64_t check(OptionalTensor pointers, Tensor indices, Shape shape, bool /*wait*/) {
  return examine(Entries(pointers, indices, std::move(shape))).bits;
}

std::tuple<Tensor, Tensor, int64_t> copy(OptionalTensor pointers, Tensor indices, Shape shape) {
  const Entries pattern(pointers, indices, std::move(shape));
  const auto clone = [](const Tensor& from, const Shape& sizes) {
    Tensor to = new_tensor(from, sizes);
    std::copy_n(data<char>(from), to.numel() * element_bytes(to), mutable_data<char>(to));
    return to;
  };
  return {pattern.compressed() ? clone(*pattern.pointers, {pattern.rows() + 1})
                               : new_tensor(indices, {0}),
          clone(pattern.indices, pattern.index_shape(pattern.count)), examine(pattern).bits};
}

}  // namespace

bool is_canonical(const Entries& pattern) {
  if (pattern.facts.canonical()) return true;
  if (pattern.facts.has(Facts::kDisordered)) return false;
  std::atomic<bool> in_order{true};
  if (pattern.compressed()) {
    pattern.with_rows([&](const auto& matrix) {
      parallel_rows(matrix, 2 * kGrain, [&](int64_t first, int64_t last) {
        if (in_order && !matrix.canonical(first, last)) in_order = false;
      });
    });
  } else {
    const auto test = pattern.dims() == 2 ? matrix_in_order : keys_in_order;
    parallel_ranges(pattern.count, kGrain, [&](int64_t begin, int64_t end) {
      if (in_order && !test(pattern, std::max<int64_t>(begin - 1, 0), end)) in_order = false;
    });
  }
  return in_order;
}

void require_bounds(const Entries& pattern) {
  if (pattern.facts.valid()) return;
  parallel_ranges(pattern.count, 4 * kGrain, [&](int64_t begin, int64_t end) {
    if (pattern.compressed()) {
      require_in_bounds(pattern.with_rows([&](const auto& matrix) {
        return all_below(matrix.indices + begin, end - begin, matrix.cols);
      }));
      return;
    }
    for (int64_t dim = 0; dim < pattern.dims(); ++dim) {
      require_in_bounds(all_below(pattern.axis(dim) + begin, end - begin, pattern.shape[dim]));
    }
  });
}

void require_canonical(const Entries& pattern) {
  if (is_canonical(pattern)) return;
  require_bounds(pattern);
  fail("the pattern must be canonical: sorted, and without repeats");
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_check", TORCH_BOX(&check));
  m.impl("_copy", TORCH_BOX(&copy));
}

}  // namespace sparsefix
