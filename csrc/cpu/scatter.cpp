// _to_dense and _scatter_add: out[key] = value over zeros, and out[key] += alpha * value.
//
// Both start from a canonical pattern, so every index is checked before the first write, and no two
// threads meet at one position. _to_dense is linear in its result, _scatter_add in the values.
#include "pages.h"
#include "primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kSpanBytes = 256 << 10;  // cleared, then filled while it is in the cache

// The first entry of a canonical pattern whose key is at least `key`, which is inside its shape.
int64_t first_entry_from(const Entries& pattern, int64_t key) {
  if (pattern.compressed()) {
    return pattern.with_rows([&](const auto& matrix) {
      const auto* row = matrix.pointers + key / matrix.cols;
      return std::lower_bound(matrix.indices + row[0], matrix.indices + row[1], key % matrix.cols) -
             matrix.indices;
    });
  }
  int64_t low = 0, high = pattern.count;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (pattern.key(middle) < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Plain stores, since memset turns to string instructions, which are slower within the cache.
void clear(char* begin, char* end) {
  vectorized([=] {
    using Line = char __attribute__((vector_size(64), aligned(1), may_alias));
    Line zeros{};
    asm("" : "+m"(zeros));  // or the compiler would make a memset of the loop
    const Line line = zeros;
    char* at = begin;
    for (; end - at >= 64; at += 64) *reinterpret_cast<Line*>(at) = line;
    std::fill(at, end, char{});
  });
}

// Clears what lies in [begin, end) and outside `zero`.
void clear(void* begin, void* end, ByteRange zero) {
  char *const first = static_cast<char*>(begin), *const last = static_cast<char*>(end);
  clear(first, std::clamp(zero.begin, first, last));
  clear(std::clamp(zero.end, first, last), last);
}

// Calls body(to, from) on the offsets of every element of the entries [begin, end).
template <class F>
void for_each_element(const Entries& pattern, int64_t begin, int64_t end, int64_t width, F body) {
  int64_t keys[kBlock];
  for (; begin < end; begin += kBlock) {
    const int64_t length = std::min(kBlock, end - begin);
    pattern.keys(begin, begin + length, keys);
    if (width == 1) {
      for (int64_t k = 0; k < length; ++k) body(keys[k], begin + k);
      continue;
    }
    for (int64_t k = 0; k < length; ++k) {
      const int64_t to = keys[k] * width, from = (begin + k) * width;
      for (int64_t column = 0; column < width; ++column) body(to + column, from + column);
    }
  }
}

Tensor to_dense(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                int64_t facts) {
  const Entries given(pointers, indices, std::move(shape), facts);
  require_values(given, values);
  Tensor out = new_tensor(values, with_tail(given.shape, values));
  const Sparse sparse = canonical(given, values);
  if (out.numel() == 0) return out;
  const Entries& pattern = sparse.pattern;
  const int64_t width = entry_width(values), positions = out.numel() / width;
  dispatch_size(values, [&](auto tag) {
    using T = decltype(tag);
    const T* source = data<T>(sparse.values);
    T* target = mutable_data<T>(out);
    const ByteRange zero = zero_pages(target, positions * width * sizeof(T));
    const int64_t grain = items_per_task(kSpanBytes / sizeof(T), width);
    parallel_ranges(positions, grain, [&](int64_t first, int64_t last) {
      const int64_t begin = first_entry_from(pattern, first);
      const int64_t end = last < positions ? first_entry_from(pattern, last) : pattern.count;
      clear(target + first * width, target + last * width, zero);
      for_each_element(pattern, begin, end, width,
                       [=](int64_t to, int64_t from) { target[to] = source[from]; });
    });
  });
  return out;
}

void scatter_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                 double alpha, int64_t facts) {
  const Entries given(pointers, indices, std::move(shape), facts);
  operands::scatter_add(out, given, values);
  Sparse sparse = canonical(given, values);
  if (overlap(out, sparse.values) || overlap(out, sparse.pattern.indices) ||
      (given.compressed() && overlap(out, *sparse.pattern.pointers))) {
    sparse = coalesced(sparse.pattern, sparse.values);  // into new arrays
  }
  const Entries& pattern = sparse.pattern;
  const int64_t width = entry_width(values);
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    require(is_real_float<T> || alpha == 1, "alpha must be 1 for this dtype");
    const T* source = data<T>(sparse.values);
    T* target = mutable_data<T>(out);
    const int64_t grain = items_per_task(4 * kGrain, width + 15);
    parallel_ranges(pattern.count, grain, [&](int64_t begin, int64_t end) {
      vectorized_if<is_real_float<T>>([=, &pattern] {
        for_each_element(pattern, begin, end, width, [=](int64_t to, int64_t from) {
          target[to] = add_scaled(target[to], source[from], alpha);
        });
      });
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_to_dense", TORCH_BOX(&to_dense));
  m.impl("_scatter_add", TORCH_BOX(&scatter_add));
}

}  // namespace sparsefix
