// The commonest products of a sparse and a dense tensor, as fast paths. See elementwise.cpp.
#include "../support/primitives.h"
#include "../support/product.h"
#include "sparse_tensors.h"

namespace sparsefix {
namespace {

using torch::stable::view;

bool is_dense_like(const Tensor& dense, const Tensor& other) {
  return layout_of(dense) == Layout::dense && dtype_code(dense) == dtype_code(other);
}

// The left factor, if it is a sparse matrix that fits `dense`, which has `dims` dimensions.
std::optional<SparseTensor> left_factor(const Tensor& tensor, const Tensor& dense, int64_t dims) {
  if (!is_dense_like(dense, tensor) || dense.dim() != dims) return std::nullopt;
  auto a = taken_apart(tensor);
  return a && a->is_matrix() && a->sizes[1] == dense.size(0) ? a : std::nullopt;
}

Tensor times(const SparseTensor& a, const Tensor& dense) {
  return spmm(a.pointers, a.indices, a.grid, a.values, dense, a.layout == Layout::csc, 0);
}

// Up to this many elements or rows, a temporary that follows the shape costs less than the gate.
constexpr int64_t kSmall = 1 << 14;

// The transpose of the product of the transposes. CSC is left to the kernel of linear layers.
OptionalTensor dense_times(const Tensor& dense, const SparseTensor& b) {
  const bool fits = dense.dim() == 2 && dense.size(1) == b.sizes[0] && dense.numel() > 0;
  if (!fits || b.layout == Layout::csc ||
      std::max(b.sizes[0], b.sizes[1]) > kSmall / dense.size(0)) {
    return std::nullopt;
  }
  const auto flipped = [](const Tensor& x) {
    return restrided(x, {x.size(1), x.size(0)}, {x.stride(1), x.stride(0)});
  };
  const Tensor out = spmm(b.pointers, b.indices, b.grid, b.values, flipped(dense), true, 0);
  return b.sizes[1] > 0 ? OptionalTensor(DenseRows(flipped(out)).tensor) : std::nullopt;
}

// A COO or CSR matrix as canonical CSR.
Sparse by_rows(const SparseTensor& a) {
  const Sparse sorted = canonical(a.pattern(), compact(a.values));
  const Entries& pattern = sorted.pattern;
  if (pattern.compressed()) return sorted;
  const Tensor pointers = new_tensor(a.indices, {pattern.rows() + 1});
  compress(pattern.axis(0), pattern.count, pattern.rows(), true, mutable_data<int64_t>(pointers));
  const Tensor columns = torch::stable::select(pattern.indices, 0, 1);
  return {Entries(pointers, columns, a.sizes, Facts::kCanonical), sorted.values};
}

// Two COO matrices, or two CSR matrices with one type of index.
OptionalTensor sparse_times(const SparseTensor& left, const SparseTensor& right) {
  const Shape sizes{left.sizes[0], right.sizes[1]};
  const int64_t longest = std::max({sizes[0], sizes[1], right.sizes[0]});
  if (left.layout != right.layout || left.layout == Layout::csc ||
      left.sizes[1] != right.sizes[0] || dtype_code(left.indices) != dtype_code(right.indices) ||
      longest > kSmall) {
    return std::nullopt;
  }
  const Sparse a = by_rows(left), b = by_rows(right);
  const auto [values, pointers, indices] =
      spgemm(*a.pattern.pointers, a.pattern.indices, left.sizes, a.values, *b.pattern.pointers,
             b.pattern.indices, right.sizes, b.values, Facts::kCanonical, Facts::kCanonical);
  if (left.layout == Layout::csr) {
    return put_together(Layout::csr, sizes, pointers, indices, values, true);
  }
  const Rows<int64_t> rows =
      Entries(pointers, indices, sizes, Facts::kCanonical).as_rows<int64_t>();
  const Tensor coords = new_tensor(indices, {2, rows.count});
  if (rows.count > 0) rows.expand(0, rows.count, mutable_data<int64_t>(coords));
  std::copy_n(rows.indices, rows.count, mutable_data<int64_t>(coords) + rows.count);
  return put_together(Layout::coo, sizes, coords, coords, values, true);
}

OptionalTensor mm(Tensor left, Tensor right) {
  if (const auto a = left_factor(left, right, 2)) return times(*a, right);
  const auto b = dtype_code(left) == dtype_code(right) ? taken_apart(right) : std::nullopt;
  if (!b || !b->is_matrix()) return std::nullopt;
  if (layout_of(left) == Layout::dense) return dense_times(left, *b);
  const auto a = taken_apart(left);
  return a && a->is_matrix() ? sparse_times(*a, *b) : std::nullopt;
}

// The maximum or minimum over each row of a CSR matrix.
OptionalTensor extreme(Tensor tensor, Tensor dense, bool minimum) {
  const auto a = left_factor(tensor, dense, 2);
  if (!a || a->layout != Layout::csr || !holds_real_float(dense)) return std::nullopt;
  return spmm_extreme(*a->pointers, a->indices, a->grid, a->values, dense, minimum, false, 0);
}

OptionalTensor mv(Tensor tensor, Tensor vector) {
  const auto a = left_factor(tensor, vector, 1);
  if (!a) return std::nullopt;
  return spmv(a->pointers, a->indices, a->grid, a->values, vector, a->layout == Layout::csc, 0);
}

// The mean over each row of a CSR matrix, in float or double.
OptionalTensor mean(Tensor tensor, Tensor dense) {
  const auto a = left_factor(tensor, dense, 2);
  if (!a || a->layout != Layout::csr) return std::nullopt;
  if (!(holds<float>(dense) || holds<double>(dense))) return std::nullopt;
  const Tensor out = times(*a, dense);
  const int64_t width = out.size(1);
  dispatch_over<float, double>(out, [&](auto tag) {
    using T = decltype(tag);
    T* sums = mutable_data<T>(out);
    a->pattern().with_rows([&](const auto& matrix) {
      parallel_ranges(matrix.rows, items_per_task(4 * kGrain, width),
                      [&](int64_t first, int64_t last) {
                        vectorized([=, starts = matrix.pointers] {
                          for (int64_t row = first; row < last; ++row) {
                            const T count = starts[row + 1] - starts[row];
                            for (int64_t k = 0; count > 1 && k < width; ++k)
                              sums[row * width + k] /= count;
                          }
                        });
                      });
    });
  });
  return out;
}

// The matrices of a COO batch are stacked. They multiply one dense matrix, or a stack of them.
OptionalTensor bmm(Tensor tensor, Tensor dense) {
  if (!is_dense_like(dense, tensor) || dense.dim() != 3 || dense.numel() == 0) return std::nullopt;
  const bool is_expanded = dense.stride(0) == 0;
  const auto a = is_expanded || dense.is_contiguous() ? taken_apart(tensor) : std::nullopt;
  if (!a || a->grid.size() != 3 || a->sizes.size() != 3 || a->sizes[0] != dense.size(0) ||
      a->sizes[2] != dense.size(1)) {
    return std::nullopt;
  }
  const Entries batch = a->pattern();
  require_bounds(batch);
  const int64_t count = batch.count, rows = a->sizes[1], inner = a->sizes[2], width = dense.size(2);
  const Tensor coords = new_tensor(a->indices, {2, count});
  int64_t* stacked = mutable_data<int64_t>(coords);
  for (int64_t e = 0; e < count; ++e) {
    stacked[e] = batch.axis(0)[e] * rows + batch.axis(1)[e];
    stacked[count + e] = (is_expanded ? 0 : batch.axis(0)[e] * inner) + batch.axis(2)[e];
  }
  const Tensor right =
      is_expanded ? torch::stable::select(dense, 0, 0) : view(dense, {a->sizes[0] * inner, width});
  const Tensor out = spmm(std::nullopt, coords, {a->sizes[0] * rows, right.size(0)}, a->values,
                          right, false, Facts::kValid);
  return view(out, {a->sizes[0], rows, width});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_fast_mm", TORCH_BOX(&mm));
  m.impl("_fast_mv", TORCH_BOX(&mv));
  m.impl("_fast_mean", TORCH_BOX(&mean));
  m.impl("_fast_extreme", TORCH_BOX(&extreme));
  m.impl("_fast_bmm", TORCH_BOX(&bmm));
}

}  // namespace sparsefix
