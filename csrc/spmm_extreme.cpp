// _spmm_extreme: the largest or smallest values[e] * dense[indices[e]] of each row, column by
// column, or the first entry e that attains it. Time is proportional to the entries times the
// width.
#include "dense.h"
#include "primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kColumns = 128;  // compared at a time
constexpr int64_t kAhead = 8;      // entries between a prefetch and its use

template <class T>
struct Operands {
  const T *values, *dense;
  int64_t stride, width;
  void* out;  // of T, or of int64_t for positions
};

// A row's entries [begin, end), at least one, whose indices are cols[0], cols[1] and so on.
struct Row {
  int64_t number, begin, end;
  const int64_t* cols;
  int64_t known;  // how many of `cols` may be read
};

template <bool Minimum, bool Positions, class T>
void reduce_row(const Operands<T> p, const Row row) {
  using C = Compute<T>;
  for (int64_t left = 0; left < p.width; left += kColumns) {
    const int64_t columns = std::min(kColumns, p.width - left);
    C best[kColumns];
    int64_t winners[Positions ? kColumns : 1];
    for (int64_t e = row.begin, k = 0; e < row.end; ++e, ++k) {
      const T* later = p.dense + row.cols[std::min(k + kAhead, row.known - 1)] * p.stride + left;
      for (int64_t c = 0; c < columns; c += 64 / sizeof(T)) __builtin_prefetch(later + c);
      const C scale = convert<C>(p.values[e]);
      const T* x = p.dense + row.cols[k] * p.stride + left;
      const bool first = k == 0;
      for (int64_t c = 0; c < columns; ++c) {
        const C term = mul(scale, convert<C>(x[c]));
        if (first) {
          best[c] = term;
          if constexpr (Positions) winners[c] = e;
          continue;
        }
        const bool wins = beats<Minimum>(term, best[c]);
        best[c] = wins ? term : best[c];
        if constexpr (Positions) winners[c] = wins ? e : winners[c];
      }
    }
    const int64_t at = row.number * p.width + left;
    for (int64_t c = 0; c < columns; ++c) {
      if constexpr (Positions) {
        static_cast<int64_t*>(p.out)[at + c] = winners[c];
      } else {
        static_cast<T*>(p.out)[at + c] = convert<T>(best[c]);
      }
    }
  }
}

template <bool Minimum, bool Positions, class T>
void reduce_rows(const Entries& pattern, const Operands<T>& p, int64_t first, int64_t last) {
  const auto start = [&](int64_t row) {
    return pattern.with_rows([&](const auto& matrix) -> int64_t { return matrix.pointers[row]; });
  };
  const int64_t begin = start(first), end = start(last);
  const Buffer<int64_t> scratch(end - begin);
  const int64_t* cols = pattern.coordinate(1, begin, end, scratch.get());
  for (int64_t number = first; number < last; ++number) {
    const int64_t from = start(number);
    const Row row{number, from, start(number + 1), cols + (from - begin), end - from};
    if (row.begin < row.end) {
      vectorized_if<is_real_float<T>>([&] { reduce_row<Minimum, Positions>(p, row); });
    } else if (Positions) {
      std::fill_n(static_cast<int64_t*>(p.out) + number * p.width, p.width, -1);
    } else {
      std::fill_n(static_cast<T*>(p.out) + number * p.width, p.width, T{});
    }
  }
}

Tensor spmm_extreme(Tensor pointers, Tensor indices, Shape shape, Tensor values_in, Tensor dense_in,
                    bool minimum, bool positions) {
  const Entries pattern(pointers, indices, std::move(shape));
  require_matrix(pattern, values_in);
  require_alike(values_in, dense_in);
  require_dense(dense_in, pattern.cols());
  const Tensor values = packed(values_in);
  const DenseRows dense(dense_in);
  Tensor out = new_tensor(values, {pattern.rows(), dense.width},
                          positions ? dtype_code<int64_t>() : dtype_code(values));
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    if constexpr (is_complex<T>) {
      fail("complex numbers have no maximum or minimum");
    } else {
      const Operands<T> operands{data<T>(values), data<T>(dense.tensor), dense.stride, dense.width,
                                 out.mutable_data_ptr()};
      const auto reduce =
          minimum ? (positions ? reduce_rows<true, true, T> : reduce_rows<true, false, T>)
                  : (positions ? reduce_rows<false, true, T> : reduce_rows<false, false, T>);
      pattern.with_rows([&](const auto& matrix) {
        parallel_rows(matrix, items_per_task(8 * kGrain, dense.width + 16),
                      [&](int64_t first, int64_t last) { reduce(pattern, operands, first, last); });
      });
    }
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spmm_extreme", TORCH_BOX(&spmm_extreme)); }

}  // namespace sparsefix
