// _check: whether the keys of a pattern increase strictly. One vectorised pass over the indices.
// _copy: the same, and a matrix's indices are stored in new arrays as they pass.
#include <atomic>

#include "../support/primitives.h"

namespace sparsefix {
namespace {

// Whether the entries [begin, end) of a coordinate matrix are in bounds and in strict order.
// If there is a `copy` of the pattern's size, they are written to it on the way.
bool matrix_in_order(const Entries& pattern, int64_t begin, int64_t end, int64_t* copy) {
  const int64_t height = pattern.rows(), width = pattern.cols(), count = pattern.count;
  return vectorized([=, row = pattern.axis(0), col = pattern.axis(1)] {
    const int64_t start = std::max<int64_t>(begin, 1);
    int64_t wrong = !below(row[start - 1], height) || !below(col[start - 1], width);
    const auto look = [&](int64_t e) {
      const int64_t descends = col[e] <= col[e - 1];
      wrong |= !below(row[e], height);
      wrong |= !below(col[e], width);
      wrong |= static_cast<uint64_t>(row[e]) < static_cast<uint64_t>(row[e - 1]) + descends;
    };
    if (copy) {
      copy[begin] = row[begin], copy[count + begin] = col[begin];
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (int64_t e = start; e < end; ++e) look(e), copy[e] = row[e], copy[count + e] = col[e];
    } else {
      for (int64_t e = start; e < end; ++e) look(e);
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

bool coordinates_in_order(const Entries& pattern, int64_t begin, int64_t end, int64_t* copy) {
  if (pattern.dims() == 2) return matrix_in_order(pattern, begin, end, copy);
  for (int64_t dim = 0; copy && dim < pattern.dims(); ++dim) {
    std::copy_n(pattern.axis(dim) + begin, end - begin, copy + dim * pattern.count + begin);
  }
  return keys_in_order(pattern, std::max<int64_t>(begin - 1, 0), end);
}

void require_bounds(const Entries& pattern, int64_t begin, int64_t end) {
  if (pattern.compressed()) {
    require_in_bounds(pattern.with_rows([&](const auto& matrix) {
      return all_below(matrix.indices + begin, end - begin, matrix.cols);
    }));
    return;
  }
  for (int64_t dim = 0; dim < pattern.dims(); ++dim) {
    require_in_bounds(all_below(pattern.axis(dim) + begin, end - begin, pattern.shape[dim]));
  }
}

// Whether a pattern is canonical. Each task calls otherwise(begin, end) on its entries, which are
// still in the cache, unless it has seen that they are. The indices go to `copy`, if there is one.
template <class F>
bool scan(const Entries& pattern, void* copy, F otherwise) {
  std::atomic<bool> in_order{true};
  const auto task = [&](int64_t begin, int64_t end, auto test) {
    if ((copy || in_order) && test()) return;
    in_order = false;
    otherwise(begin, end);
  };
  if (pattern.compressed()) {
    pattern.with_rows([&](const auto& matrix) {
      auto* const to = static_cast<IndexOf<std::decay_t<decltype(matrix)>>*>(copy);
      parallel_rows(matrix, 2 * kGrain, [&](int64_t first, int64_t last) {
        task(matrix.pointers[first], matrix.pointers[last],
             [&] { return matrix.canonical(first, last, to); });
      });
    });
  } else {
    parallel_ranges(pattern.count, kGrain, [&](int64_t begin, int64_t end) {
      task(begin, end,
           [&] { return coordinates_in_order(pattern, begin, end, static_cast<int64_t*>(copy)); });
    });
  }
  return in_order;
}

int64_t examine(const Entries& pattern, void* copy) {
  const auto bounds = [&](int64_t begin, int64_t end) { require_bounds(pattern, begin, end); };
  return Facts::found(scan(pattern, copy, bounds)).bits;
}

int64_t check(OptionalTensor pointers, Tensor indices, Shape shape, bool /*wait*/) {
  return examine(Entries(pointers, indices, std::move(shape)), nullptr);
}

}  // namespace

std::tuple<Tensor, Tensor, int64_t> copy(OptionalTensor pointers, Tensor indices, Shape shape) {
  const Entries pattern(pointers, indices, std::move(shape));
  Tensor starts = pointers ? duplicate(*pattern.pointers) : pattern.new_pointers();
  Tensor copied = pattern.new_indices(pattern.count);
  const int64_t facts = examine(pattern, copied.mutable_data_ptr());
  return {std::move(starts), std::move(copied), facts};
}

bool is_canonical(const Entries& pattern) {
  if (pattern.facts.canonical()) return true;
  if (pattern.facts.has(Facts::kDisordered)) return false;
  return scan(pattern, nullptr, [](int64_t, int64_t) {});
}

void require_bounds(const Entries& pattern) {
  if (pattern.facts.valid()) return;
  parallel_ranges(pattern.count, 4 * kGrain,
                  [&](int64_t begin, int64_t end) { require_bounds(pattern, begin, end); });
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
