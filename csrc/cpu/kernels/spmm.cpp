// _spmm: out = A @ dense, or A^T @ dense, in time proportional to the entries times the width.
//
// The operand is brought to compressed rows of the result: coordinates that are sorted by that row
// only need pointers, and anything else takes a counting sort. Then each result row is summed by
// one thread, in the order of its columns. Each task checks its own rows just before it multiplies
// them; if they are not canonical, the matrix is coalesced and the product starts again.
//
// A few entries are sorted instead, and then cost nothing in proportion to the inner dimension.
// A transpose times one real column is scattered, with no sort at all.
#include <atomic>

#include "../../vector/kernels.h"
#include "../support/primitives.h"
#include "../support/product.h"
#include "../support/touched.h"

namespace sparsefix {
namespace {

constexpr int64_t kMostParts = 16;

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
      if (!in_order) return;
      if (!canonical && !matrix.canonical(first, last)) return in_order.store(false);
      multiply_rows(product, first, last);
    };
    parallel_rows(matrix, product_grain(matrix, dense.width * sizeof(T)), task);
  });
  return in_order;
}

bool multiply(const Sparse& a, const DenseRows& dense, const Tensor& out) {
  const Facts facts = a.pattern.facts;
  return !facts.has(Facts::kDisordered) && a.pattern.with_rows([&](const auto& matrix) {
    return multiply(matrix, facts.canonical(), a.values, dense, out);
  });
}

// Each part of the rows adds into a result of its own, in double, and those are added in order.
// The number of parts depends on the sizes alone. False if the matrix is not canonical.
template <class T, class I>
bool scatter(const Rows<I>& matrix, bool canonical, const RowProduct<T, I>& product, T* out) {
  const int64_t cols = matrix.cols, cost = matrix.count + matrix.rows;
  int64_t count = 1;
  while (count < kMostParts && cost / count >= std::max(kGrain, (count > 1 ? 8 : 2) * cols)) {
    count *= 2;
  }
  const RowRanges<I> parts(matrix, ceil_div(cost, count));
  const Buffer<double> sums(parts.count * cols);
  const ColumnKernel<T, I>& kernel = vector_kernels().columns;
  std::atomic<bool> in_order{true};
  parallel_tasks(parts.count, [&](int64_t part) {
    double* const own = sums.get() + part * cols;
    std::fill_n(own, cols, 0);
    const auto [begin, end] = parts[part];
    for (int64_t first = begin, last; first < end && in_order; first = last) {
      last = std::min(end, matrix.row_at_cost(matrix.pointers[first] + first + kGrain));
      if (!canonical && !matrix.canonical(first, last)) return in_order.store(false);
      kernel.scatter(product, first, last, own);
    }
  });
  parallel_ranges(cols, items_per_task(2 * kGrain, parts.count), [&](int64_t first, int64_t last) {
    vectorized([=, totals = sums.get(), count = parts.count] {
      for (int64_t part = 1; part < count; ++part) {
        for (int64_t k = first; k < last; ++k) totals[k] += totals[part * cols + k];
      }
      for (int64_t k = first; k < last; ++k) out[k] = convert<T>(totals[k]);
    });
  });
  return in_order;
}

bool scatter(const Sparse& a, const DenseRows& dense, const Tensor& out) {
  const Facts facts = a.pattern.facts;
  bool done = false;
  dispatch_over<float, double, BFloat16, Half>(a.values, [&](auto tag) {
    using T = decltype(tag);
    done = !facts.has(Facts::kDisordered) && a.pattern.with_rows([&](const auto& matrix) {
      return scatter(matrix, facts.canonical(), product_of<T>(matrix, a.values, dense),
                     mutable_data<T>(out));
    });
  });
  return done;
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
  const bool is_scattered =
      a.pattern.compressed() && transpose && dense.width == 1 && holds_real_float(values);
  if (!as_stored && !is_scattered) a = grouped_by(dim, a.pattern, a.values);
  const auto run = [&](const Sparse& matrix) {
    return is_scattered ? scatter(matrix, dense, out) : multiply(matrix, dense, out);
  };
  require(run(a) || run(coalesced(a.pattern, a.values)), "the indices changed while in use");
  return out;
}

// _spmv: the same from a vector to a vector.
Tensor spmv(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor vector,
            bool transpose, int64_t facts) {
  require(vector.dim() == 1, "expected a vector");
  const Tensor column = restrided(vector, {vector.size(0), 1}, {vector.stride(0), 1});
  const Tensor out = spmm(pointers, indices, std::move(shape), values, column, transpose, facts);
  return restrided(out, {out.size(0)}, {1});
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_spmm", TORCH_BOX(&spmm));
  m.impl("_spmv", TORCH_BOX(&spmv));
}

}  // namespace sparsefix
