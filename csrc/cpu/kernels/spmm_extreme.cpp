// _spmm_extreme: the largest or smallest values[e] * dense[indices[e]] of each row, column by
// column, or the first entry e that attains it. Time is proportional to the entries times the
// width.
#include "../support/dense.h"
#include "../support/primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kColumns = 64;  // compared at a time
constexpr int64_t kAhead = 8;     // entries between a prefetch and its use

template <int64_t N>
using Constant = std::integral_constant<int64_t, N>;

// A loop that the compiler unrolls whole before it vectorises stays scalar, with branches.
template <class Count, class F>
void for_each_column(Count columns, F body) {
  const int64_t stop = columns;
  if constexpr (std::is_same_v<Count, Constant<4>>) {
#pragma GCC unroll 1
    for (int64_t c = 0; c < stop; ++c) body(c);
  } else {
#pragma GCC unroll 4
    for (int64_t c = 0; c < stop; ++c) body(c);
  }
}

// Consecutive rows, with their entries numbered from 0 and their indices checked.
template <class T>
struct Stretch {
  int64_t rows, first_entry;
  const int64_t *starts, *cols;
  const T *values, *dense;
  int64_t stride, width;
  void* out;  // the first row's results: of T, or of int64_t for positions
  bool prefetch;
};

// The columns from `left` on. When their number is a Constant, the best terms stay in registers.
template <bool Minimum, bool Positions, class T, class Count>
void reduce_columns(const Stretch<T> p, int64_t left, Count columns) {
  using C = Compute<T>;
  using Out = std::conditional_t<Positions, int64_t, T>;
  const int64_t count = p.starts[p.rows];
  for (int64_t row = 0; row < p.rows; ++row) {
    const int64_t begin = p.starts[row], end = p.starts[row + 1];
    Out* const out = static_cast<Out*>(p.out) + row * p.width + left;
    if (begin == end) {
      std::fill_n(out, int64_t{columns}, Positions ? Out(-1) : Out(0));
      continue;
    }
    C best[kColumns];
    int64_t winners[kColumns];
    const C first_scale = convert<C>(p.values[begin]);
    const T* const first = p.dense + p.cols[begin] * p.stride + left;
    for_each_column(columns, [&](int64_t c) {
      best[c] = mul(first_scale, convert<C>(first[c]));
      if constexpr (Positions) winners[c] = begin;
    });
    for (int64_t e = begin + 1; e < end; ++e) {
      if (p.prefetch && e + kAhead < count) {
        const T* later = p.dense + p.cols[e + kAhead] * p.stride + left;
        for (int64_t c = 0; c < columns; c += 64 / sizeof(T)) __builtin_prefetch(later + c);
      }
      const C scale = convert<C>(p.values[e]);
      const T* x = p.dense + p.cols[e] * p.stride + left;
      for_each_column(columns, [&](int64_t c) {
        const C term = mul(scale, convert<C>(x[c]));
        const bool wins = beats<Minimum>(term, best[c]);
        best[c] = wins ? term : best[c];
        if constexpr (Positions) winners[c] = wins ? e : winners[c];
      });
    }
    for (int64_t c = 0; c < columns; ++c) {
      if constexpr (Positions) {
        out[c] = p.first_entry + winners[c];
      } else {
        out[c] = convert<T>(best[c]);
      }
    }
  }
}

// Covers the columns from `left` on with spans of Columns, the last overlapping the one before it.
// What is left of a wide row takes spans a quarter as long instead.
template <bool Minimum, bool Positions, class T, int64_t Columns = kColumns>
void reduce_rows(const Stretch<T>& p, int64_t left) {
  const auto reduce = [&](int64_t from, auto columns) {
    vectorized_if<is_real_float<T> && (Columns > 1)>(
        [=] { reduce_columns<Minimum, Positions>(p, from, columns); });
  };
  if constexpr (std::is_floating_point_v<T>) {
    for (; p.width >= Columns && p.width - left > Columns / 4; left += Columns) {
      reduce(std::min(left, p.width - Columns), Constant<Columns>{});
    }
    if constexpr (Columns > 1) reduce_rows<Minimum, Positions, T, Columns / 4>(p, left);
  } else {
    for (; left < p.width; left += kColumns) reduce(left, std::min(kColumns, p.width - left));
  }
}

}  // namespace

Tensor spmm_extreme(Tensor pointers, Tensor indices, Shape shape, Tensor values_in, Tensor dense_in,
                    bool minimum, bool positions, int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  operands::spmm(pattern, values_in, dense_in, false);
  const Tensor values = compact(values_in);
  const bool picked = worth_picking(dense_in, pattern.count);
  const DenseRows dense(picked ? pattern.pick(1, dense_in) : dense_in);
  Tensor out = new_tensor(values, {pattern.rows(), dense.width},
                          positions ? dtype_code<int64_t>() : dtype_code(values));
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    if constexpr (is_complex<T>) {
      fail("complex numbers have no maximum or minimum");
    } else {
      const auto reduce =
          minimum ? (positions ? reduce_rows<true, true, T> : reduce_rows<true, false, T>)
                  : (positions ? reduce_rows<false, true, T> : reduce_rows<false, false, T>);
      const T *scales = data<T>(values), *rows = data<T>(dense.tensor);
      char* const results = mutable_data<char>(out);
      const int64_t row_bytes = dense.width * element_bytes(out);
      const bool prefetch = !picked && worth_prefetching(pattern.cols(), dense.stride, sizeof(T));
      const int64_t grain = items_per_task(16 * kGrain, dense.width + 32);
      pattern.with_rows([&](const auto& matrix) {
        parallel_rows(matrix, grain, [&](int64_t first, int64_t last) {
          const int64_t begin = matrix.pointers[first], end = matrix.pointers[last];
          const Buffer<int64_t> starts(last - first + 1), scratch(end - begin);
          for (int64_t row = first; row <= last; ++row)
            starts[row - first] = matrix.pointers[row] - begin;
          if (picked) std::iota(scratch.get(), scratch.get() + (end - begin), begin);
          const int64_t* cols =
              picked ? scratch.get() : pattern.coordinate(1, begin, end, scratch.get());
          reduce({last - first, begin, starts.get(), cols, scales + begin, rows, dense.stride,
                  dense.width, results + first * row_bytes, prefetch},
                 0);
        });
      });
    }
  });
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spmm_extreme", TORCH_BOX(&spmm_extreme)); }

}  // namespace sparsefix
