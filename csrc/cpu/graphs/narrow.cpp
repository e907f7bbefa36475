// Moving a few numbers for each edge, such as attention scores, from nodes to edges and back.
//
// PyTorch's kernels spend most of their time between such short rows. These are one pass over the
// edges, in order, with the width known to the compiler. The nodes' table mostly fits the cache.
#include "../support/dense.h"
#include "../support/entries.h"
#include "spans.h"

namespace sparsefix {
namespace {

Tensor checked_index(const Tensor& index, int64_t nodes) {
  require(index.dim() == 1 && holds<int64_t>(index), "the index must be a vector of int64");
  const Tensor adjacent = compact(index);
  require_in_bounds(all_below(data<int64_t>(adjacent), index.numel(), nodes));
  return adjacent;
}

// out[e] = rows[index[e]]
Tensor take(Tensor rows_in, Tensor index_in) {
  require(rows_in.dim() == 2, "expected a row for each node");
  const Tensor rows = compact(rows_in), index = checked_index(index_in, rows.size(0));
  Tensor out = new_values(rows, index.numel());
  dispatch_over<float, double>(rows, [&](auto tag) {
    using T = decltype(tag);
    with_width(rows.size(1), [&](auto width) {
      const int64_t* const node = data<int64_t>(index);
      const T* const from = data<T>(rows);
      T* const to = mutable_data<T>(out);
      parallel_ranges(index.numel(), 2 * kGrain, [=](int64_t begin, int64_t end) {
        for (int64_t e = begin; e < end; ++e) {
          std::memcpy(to + e * width, from + node[e] * width, width * sizeof(T));
        }
      });
    });
  });
  return out;
}

// out[n] = the sum, or the maximum, of the rows[e] with index[e] == n. NaN wins a maximum.
Tensor reduce(Tensor rows_in, Tensor index_in, int64_t nodes, bool maximum) {
  require_dense(rows_in, index_in.numel());
  const Tensor rows = compact(rows_in), index = checked_index(index_in, nodes);
  Tensor out = new_values(rows, nodes);
  dispatch_over<float, double>(rows, [&](auto tag) {
    using T = decltype(tag);
    const int64_t *const node = data<int64_t>(index), edges = index.numel();
    const T* const from = data<T>(rows);
    T* const to = mutable_data<T>(out);
    std::fill_n(to, out.numel(), maximum ? -std::numeric_limits<T>::infinity() : 0);
    const auto fold = [&](auto combine) {
      with_width(rows.size(1), [&](auto width) {
        vectorized([=] {
          for (int64_t e = 0; e < edges; ++e) {
            T* __restrict total = to + node[e] * width;
            const T* __restrict row = from + e * width;
            for (int64_t c = 0; c < width; ++c) total[c] = combine(total[c], row[c]);
          }
        });
      });
    };
    if (!maximum) return fold([](T a, T b) { return a + b; });
    fold([](T a, T b) { return b != b ? b : std::max(a, b); });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_narrow_take", TORCH_BOX(&take));
  m.impl("_narrow_reduce", TORCH_BOX(&reduce));
}

}  // namespace sparsefix
