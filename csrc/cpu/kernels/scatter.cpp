// _to_dense and _scatter_add: out[key] = value over zeros, and out[key] += alpha * value.
//
// Both start from a canonical pattern or from sorted runs, whose repeats are summed on their way to
// `out`. So every index is checked before the first write, and no two threads meet at one position.
// _to_dense is linear in its result, _scatter_add in the values.
#include "../support/pages.h"
#include "../support/primitives.h"
#include "../support/runs.h"

namespace sparsefix {
namespace {

constexpr int64_t kSpanBytes = 256 << 10;  // cleared, then filled while it is in the cache
constexpr int64_t kAhead = 4;              // rows between a prefetch and its use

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

// Calls put(element of target, its sum) for every element of the runs [first, last).
template <class T, class Put>
void put_sums(const Runs& runs, int64_t first, int64_t last, const T* values, int64_t stride,
              int64_t width, T* target, Put put) {
  vectorized_if<is_real_float<T>>([=, keys = runs.keys, rows = runs.as_rows()] {
    for (int64_t run = first; run < last; ++run) {
      const int64_t begin = rows.pointers[run], end = rows.pointers[run + 1];
      if (width == 1) {
        put(target[keys[run]], end - begin == 1 ? values[rows.indices[begin] * stride]
                                                : sum_run(rows, run, values, stride));
        continue;
      }
      for (int64_t left = 0; left < width; left += kRunColumns) {
        const int64_t columns = std::min(kRunColumns, width - left);
        const T* later = target + keys[std::min(run + kAhead, last - 1)] * width + left;
        for (int64_t k = 0; k < columns; k += 64 / sizeof(T)) __builtin_prefetch(later + k);
        T* __restrict to = target + keys[run] * width + left;
        sum_run<T>(
            begin, end, columns,
            [=](int64_t e) { return values + rows.indices[e] * stride + left; },
            [=](int64_t k, T sum) { put(to[k], sum); });
      }
    }
  });
}

// Many narrow entries are coalesced faster than they are summed run by run, with a branch for each.
bool worth_runs(const Entries& pattern, int64_t width) {
  return pattern.count <= kFewEntries || width >= 8;
}

// Clears `out`, calling fill(first, last) on each range of its positions just after.
template <class F>
void clear_and_fill(const Tensor& out, int64_t positions, const F& fill) {
  if (out.numel() == 0) return;
  const int64_t bytes = out.numel() / positions * element_bytes(out);
  char* const target = mutable_data<char>(out);
  const ByteRange zero = zero_pages(target, positions * bytes);
  parallel_ranges(positions, items_per_task(kSpanBytes, bytes), [&](int64_t first, int64_t last) {
    clear(target + first * bytes, target + last * bytes, zero);
    fill(first, last);
  });
}

void fill_sums(const Entries& pattern, const Tensor& values, const Tensor& out) {
  const Runs runs(pattern);
  const DenseRows rows(values);
  const auto run_from = [&](int64_t key) {
    return std::lower_bound(runs.keys, runs.keys + runs.count, key) - runs.keys;
  };
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    const T* source = data<T>(rows.tensor);
    T* target = mutable_data<T>(out);
    clear_and_fill(out, pattern.positions(), [&](int64_t first, int64_t last) {
      put_sums(runs, run_from(first), run_from(last), source, rows.stride, rows.width, target,
               [](T& to, T sum) { to = sum; });
    });
  });
}

int64_t entries_per_task(int64_t width) { return items_per_task(4 * kGrain, width + 15); }

template <class T>
void add_sums(const Entries& pattern, const Tensor& values, double alpha, T* target) {
  const Runs runs(pattern);
  const DenseRows rows(values);
  const T* source = data<T>(rows.tensor);
  parallel_ranges(runs.count, entries_per_task(rows.width), [&](int64_t first, int64_t last) {
    put_sums(runs, first, last, source, rows.stride, rows.width, target,
             [=](T& to, T sum) { to = add_scaled(to, sum, alpha); });
  });
}

template <class T>
void add_canonical(const Sparse& sparse, double alpha, T* target) {
  const Entries& pattern = sparse.pattern;
  const int64_t width = entry_width(sparse.values);
  const T* source = data<T>(sparse.values);
  parallel_ranges(pattern.count, entries_per_task(width), [&](int64_t begin, int64_t end) {
    vectorized_if<is_real_float<T>>([=, &pattern] {
      for_each_element(pattern, begin, end, width, [=](int64_t to, int64_t from) {
        target[to] = add_scaled(target[to], source[from], alpha);
      });
    });
  });
}

}  // namespace

Tensor to_dense(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                int64_t facts) {
  Entries given(pointers, indices, std::move(shape), facts);
  require_values(given, values);
  Tensor out = values.dim() == 1 ? new_tensor(values, given.shape)
                                 : new_tensor(values, with_tail(given.shape, values));
  if (is_canonical(given)) {
    fill_dense({std::move(given), compact(values)}, out);
  } else if (worth_runs(given, entry_width(values))) {
    fill_sums(given, values, out);
  } else {
    fill_dense(coalesced(given, values), out);
  }
  return out;
}

void scatter_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                 double alpha, int64_t facts) {
  Entries given(pointers, indices, std::move(shape), facts);
  operands::scatter_add(out, given, values);
  const bool shared = overlap(out, values) || given.overlaps(out);
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    require(is_real_float<T> || alpha == 1, "alpha must be 1 for this dtype");
    T* target = mutable_data<T>(out);
    if (!shared && is_canonical(given)) {
      add_canonical({std::move(given), compact(values)}, alpha, target);
    } else if (!shared && worth_runs(given, entry_width(values))) {
      add_sums(given, values, alpha, target);
    } else {
      add_canonical(coalesced(given, values), alpha, target);
    }
  });
}

void fill_dense(const Sparse& sparse, const Tensor& out) {
  const Entries& pattern = sparse.pattern;
  const int64_t width = entry_width(sparse.values), positions = pattern.positions();
  dispatch_size(out, [&](auto tag) {
    using T = decltype(tag);
    const T* source = data<T>(sparse.values);
    T* target = mutable_data<T>(out);
    clear_and_fill(out, positions, [&](int64_t first, int64_t last) {
      const int64_t begin = first > 0 ? first_entry_from(pattern, first) : 0;
      const int64_t end = last < positions ? first_entry_from(pattern, last) : pattern.count;
      for_each_element(pattern, begin, end, width,
                       [=](int64_t to, int64_t from) { target[to] = source[from]; });
    });
  });
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_to_dense", TORCH_BOX(&to_dense));
  m.impl("_scatter_add", TORCH_BOX(&scatter_add));
}

}  // namespace sparsefix
