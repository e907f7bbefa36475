// _spmm: out = A @ dense, or A^T @ dense, in time proportional to the entries times the width.
//
// The operand is brought to compressed rows of the result: coordinates that are sorted by that row
// only need pointers, and anything else takes a counting sort. Then each result row is summed by
// one thread, in the order of its columns. Each task checks its own rows just before it multiplies
// them; if they are not canonical, the matrix is coalesced and the product starts again.
//
// A few entries are sorted instead, and then cost nothing in proportion to the inner dimension.
#include <atomic>

#include "../vector/kernels.h"
#include "primitives.h"
#include "product.h"
#include "touched.h"

namespace sparsefix {
namespace {

// Fills `out` and returns true, unless the matrix is out of order or out of bounds.
template <class I>
bool multiply(const Rows<I>& matrix, bool canonical, const Tensor& values, const DenseRows& dense,
              const Tensor& out) {
  std::atomic<bool> in_order{true};
  dispatch_value(values, [&](auto tag) {
    using T = Multiplied<decltype(tag)>;
    RowProduct<T, I> whole = product_of<T>(matrix, values, dense);
    whole.out = mutable_data<T>(out);
    const auto task = [&](int64_t first, int64_t last) {
      RowProduct<T, I> product = whole;
      product.checked = matrix.pointers[last];
      const auto test = [&] { return canonical || matrix.canonical(first, last); };
      if (in_order && !multiply_rows(product, first, last, test)) in_order = false;
    };
    const int64_t grain = std::max<int64_t>(256, (1 << 20) / (dense.width * sizeof(T) + 64));
    // A small product is worth sharing too, in tasks down to a quarter of the usual size.
    parallel_rows(matrix, std::clamp((matrix.count + matrix.rows) / 4 + 1, grain / 4, grain), task);
  });
  return in_order;
}

bool multiply(const Sparse& a, const DenseRows& dense, const Tensor& out) {
  const Facts facts = a.pattern.facts;
  return !facts.has(Facts::kDisordered) && a.pattern.with_rows([&](const auto& matrix) {
    return multiply(matrix, facts.canonical(), a.values, dense, out);
  });
}

// Multiplies coordinates that are canonical with dimension `dim` as their rows, or returns false.
bool multiply_sorted(int dim, const Sparse& a, const DenseRows& dense, const Tensor& out) {
  const Entries& pattern = a.pattern;
  if (dim == 0 && pattern.facts.has(Facts::kDisordered)) return false;
  const bool known = dim == 0 && pattern.facts.canonical();
  const int64_t rows = pattern.shape[dim], cols = pattern.shape[1 - dim];
  const Buffer<int64_t> pointers(rows + 1);
  const Rows<int64_t> matrix{pointers.get(), pattern.axis(1 - dim), rows, cols, pattern.count};
  return compress(pattern.axis(dim), pattern.count, rows, known, pointers.get()) &&
         multiply(matrix, known, a.values, dense, out);
}

// Whether `out` is large and nearly all zeros, so that clearing it beats visiting each row.
bool mostly_zeros(int64_t rows, int64_t entries) {
  return rows > 4 * kBlock && entries < rows / 32;
}

void multiply_touched(int dim, const Sparse& given, const Tensor& dense, bool pick,
                      const Tensor& out) {
  const TouchedRows a(dim, given.pattern, given.values);
  Factors factors(a.matrix, dense, pick);
  Rows<int64_t>& matrix = factors.matrix;
  const int64_t rows = given.pattern.shape[dim];
  if (mostly_zeros(rows, matrix.count)) {
    const Tensor names = new_tensor(out, {1, matrix.rows}, dtype_code<int64_t>());
    std::copy_n(a.names, matrix.rows, mutable_data<int64_t>(names));
    const Tensor sums = new_values(out, matrix.rows);
    multiply(matrix, true, *a.values, factors.dense, sums);
    return fill_dense({Entries(std::nullopt, names, {rows}, Facts::kCanonical), sums}, out);
  }
  const Buffer<int64_t> pointers(rows + 1);
  for (int64_t row = 0, next = 0; row <= rows; ++row) {
    pointers[row] = matrix.pointers[next];
    next += next < matrix.rows && a.names[next] == row;
  }
  matrix.pointers = pointers.get(), matrix.rows = rows;
  multiply(matrix, true, *a.values, factors.dense, out);
}

}  // namespace

// Fills `pointers` and returns true if the entries' rows are in bounds and never decrease, which
// may be `known`.
bool compress(const int64_t* row_of, int64_t count, int64_t rows, bool known, int64_t* pointers) {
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
    const auto increase = [=] {
      int64_t descents = row_of[begin] < std::max<int64_t>(before, 0);
      for (int64_t e = begin + 1; e < end; ++e) descents += row_of[e] < row_of[e - 1];
      return descents == 0;
    };
    if (!known && !(sorted && vectorized(increase))) return sorted.store(false);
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

Tensor spmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor dense_in,
            bool transpose, int64_t facts) {
  Sparse a{Entries(pointers, indices, std::move(shape), facts), compact(values)};
  operands::spmm(a.pattern, values, dense_in, transpose);
  const int dim = transpose ? 1 : 0;
  Tensor out = new_tensor(values, {a.pattern.shape[dim], dense_in.size(1)});
  if (out.numel() == 0 || dense_in.numel() == 0) {
    require_bounds(a.pattern);
    std::fill_n(mutable_data<char>(out), out.numel() * element_bytes(out), 0);
    return out;
  }
  const bool pick = worth_picking(dense_in, a.pattern.count);
  const bool as_stored = a.pattern.compressed() && !transpose;
  if (pick || mostly_zeros(a.pattern.shape[dim], a.pattern.count) ||
      (!as_stored && a.pattern.count <= kFewToSort)) {
    multiply_touched(dim, a, dense_in, pick, out);
    return out;
  }
  const DenseRows dense(dense_in);
  if (!a.pattern.compressed() && multiply_sorted(dim, a, dense, out)) return out;
  if (!as_stored) a = grouped_by(dim, a.pattern, a.values);
  if (!multiply(a, dense, out)) {
    require(multiply(coalesced(a.pattern, a.values), dense, out),
            "the indices changed while in use");
  }
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spmm", TORCH_BOX(&spmm)); }

}  // namespace sparsefix
