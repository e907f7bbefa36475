// _spmm: out = A @ dense, or A^T @ dense, in time proportional to the entries times the width.
//
// The operand is brought to compressed rows of the result: coordinates that are sorted by that row
// only need pointers, and anything else takes a counting sort. Then each result row is summed by
// one thread, in the order of its columns. Each task checks its own rows just before it multiplies
// them; if they are not canonical, the matrix is coalesced and the product starts again.
#include <atomic>

#include "../vector/kernels.h"
#include "dense.h"
#include "primitives.h"

namespace sparsefix {
namespace {

template <class T, class I>
void multiply_integers(const RowProduct<T, I>& product, int64_t first, int64_t last) {
  vectorized([=, p = product] {
    for (int64_t row = first; row < last; ++row) {
      const int64_t begin = p.pointers[row], end = p.pointers[row + 1];
      T* __restrict out = p.out + row * p.width;
      std::fill_n(out, p.width, T{});
      for (int64_t e = begin; e < end; ++e) {
        const T scale = p.values[e];
        const T* __restrict x = p.dense + p.indices[e] * p.stride;
        for (int64_t c = 0; c < p.width; ++c) out[c] = add_product(out[c], scale, x[c]);
      }
    }
  });
}

// Multiplies the rows [first, last) and returns true, if they are canonical.
template <class T, class I>
bool multiply_rows(const Rows<I>& matrix, RowProduct<T, I> product, int64_t first, int64_t last) {
  const VectorKernels& kernels = vector_kernels();
  if constexpr (is_real_float<T>) {
    const ColumnKernel<T, I>& column = kernels.columns;
    if (product.width == 1) return column.multiply(product, first, last);
  }
  if (!matrix.canonical(first, last)) return false;
  product.checked = matrix.pointers[last];
  if constexpr (has_vector_product<T>) {
    static_cast<const ProductKernel<T, I>&>(kernels.products).multiply(product, first, last);
  } else {
    multiply_integers(product, first, last);
  }
  return true;
}

// Fills `out` and returns true, unless the matrix is out of order or out of bounds.
template <class I>
bool multiply(const Rows<I>& matrix, const Tensor& values, const DenseRows& dense,
              const Tensor& out) {
  std::atomic<bool> in_order{true};
  dispatch_value(values, [&](auto tag) {
    // Sums and products that wrap are the same with or without a sign.
    using T = std::conditional_t<std::is_same_v<decltype(tag), int8_t>, uint8_t, decltype(tag)>;
    const RowProduct<T, I> whole{matrix.pointers,
                                 matrix.indices,
                                 data<T>(values),
                                 matrix.cols,
                                 0,
                                 data<T>(dense.tensor),
                                 dense.stride,
                                 dense.width,
                                 mutable_data<T>(out),
                                 worth_prefetching(matrix.cols, dense.stride, sizeof(T))};
    const int64_t grain = std::max<int64_t>(256, (1 << 20) / (dense.width * sizeof(T) + 64));
    // A small product is worth sharing too, in tasks down to a quarter of the usual size.
    parallel_rows(matrix, std::clamp((matrix.count + matrix.rows) / 4 + 1, grain / 4, grain),
                  [&](int64_t first, int64_t last) {
                    if (in_order && !multiply_rows(matrix, whole, first, last)) in_order = false;
                  });
  });
  return in_order;
}

bool multiply(const Sparse& a, const DenseRows& dense, const Tensor& out) {
  return a.pattern.with_rows(
      [&](const auto& matrix) { return multiply(matrix, a.values, dense, out); });
}

// Fills `pointers` and returns true if the entries' rows are in bounds and never decrease.
bool compress(const int64_t* row_of, int64_t count, int64_t rows, int64_t* pointers) {
  // Once the rows at the tasks' borders increase, no two tasks write the same pointer.
  const int64_t tasks = ceil_div(count, kGrain);
  int64_t border = 0;
  for (int64_t task = 1; task <= tasks; ++task) {
    const int64_t next = row_of[part_start(count, tasks, task) - 1];
    if (next < border || next >= rows) return false;
    border = next;
  }
  std::fill(pointers + (count > 0 ? border + 1 : 0), pointers + rows + 1, count);
  std::atomic<bool> sorted{true};
  parallel_tasks(tasks, [&](int64_t task) {
    const int64_t begin = part_start(count, tasks, task), end = part_start(count, tasks, task + 1);
    const int64_t before = begin > 0 ? row_of[begin - 1] : -1, last = row_of[end - 1];
    const bool in_order = sorted && vectorized([=] {
                            int64_t descents = row_of[begin] < std::max<int64_t>(before, 0);
                            for (int64_t e = begin + 1; e < end; ++e)
                              descents += row_of[e] < row_of[e - 1];
                            return descents == 0;
                          });
    if (!in_order) return sorted.store(false);
    const int64_t own = std::upper_bound(row_of + begin, row_of + end, before) - row_of;
    int64_t* const starts = pointers;
    std::fill(starts + before + 1, starts + last + 1, end);
#pragma GCC unroll 4
    for (int64_t e = end - 1; e >= own; --e) starts[row_of[e]] = e;
    for (int64_t row = last, next = end; row > before; --row) {
      starts[row] = next = std::min(next, starts[row]);
    }
  });
  return sorted;
}

// Multiplies coordinates that are canonical with dimension `dim` as their rows, or returns false.
bool multiply_sorted(int dim, const Sparse& a, const DenseRows& dense, const Tensor& out) {
  const Entries& pattern = a.pattern;
  const int64_t rows = pattern.shape[dim], cols = pattern.shape[1 - dim];
  const Buffer<int64_t> pointers(rows + 1);
  const Rows<int64_t> matrix{pointers.get(), pattern.axis(1 - dim), rows, cols, pattern.count};
  return compress(pattern.axis(dim), pattern.count, rows, pointers.get()) &&
         multiply(matrix, a.values, dense, out);
}

Tensor spmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor dense_in,
            bool transpose, int64_t facts) {
  Sparse a{Entries(pointers, indices, std::move(shape), facts), packed(values)};
  operands::spmm(a.pattern, values, dense_in, transpose);
  const int dim = transpose ? 1 : 0;
  Tensor out = new_tensor(values, {a.pattern.shape[dim], dense_in.size(1)});
  if (out.numel() == 0 || dense_in.numel() == 0) {
    require_bounds(a.pattern);
    std::fill_n(mutable_data<char>(out), out.numel() * element_bytes(out), 0);
    return out;
  }
  const DenseRows dense(dense_in);
  if (!a.pattern.compressed() && multiply_sorted(dim, a, dense, out)) return out;
  if (!a.pattern.compressed() || transpose) a = grouped_by(dim, a.pattern, a.values);
  if (!multiply(a, dense, out)) {
    require(multiply(coalesced(a.pattern, a.values), dense, out),
            "the indices changed while in use");
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spmm", TORCH_BOX(&spmm)); }

}  // namespace sparsefix
