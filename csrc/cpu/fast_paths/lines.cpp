// Fast paths for the commonest calls along the rows or columns of a compressed matrix. See
// elementwise.cpp.
#include "../rows/rows.h"
#include "sparse_tensors.h"

namespace sparsefix {
namespace {

// A CSR or CSC matrix, if `dim` is one of its dimensions. Then `dim` is made to count from 0.
std::optional<SparseTensor> compressed_matrix(const Tensor& tensor, int64_t& dim) {
  if (layout_of(tensor) == Layout::coo || dim < -2 || dim > 1) return std::nullopt;
  dim &= 1;
  return taken_apart(tensor);
}

// The dimension that the pointers run along.
int64_t compressed_dim(const SparseTensor& a) { return a.layout == Layout::csc; }

bool is_float_or_double(const Tensor& tensor) {
  return holds<float>(tensor) || holds<double>(tensor);
}

OptionalTensor sum_along(Tensor tensor, int64_t dim) {
  const auto a = is_float_or_double(tensor) ? compressed_matrix(tensor, dim) : std::nullopt;
  if (!a) return std::nullopt;
  const int64_t axis = dim == compressed_dim(*a);
  return std::get<0>(
      rows::reduce(a->pointers, a->indices, a->grid, a->values, axis, rows::kSum, false, 0));
}

OptionalTensor softmax_along(Tensor tensor, int64_t dim, bool log) {
  const auto a = is_float_or_double(tensor) ? compressed_matrix(tensor, dim) : std::nullopt;
  if (!a || dim == compressed_dim(*a)) return std::nullopt;
  const auto [pointers, indices, facts] = copy(a->pointers, a->indices, a->grid);
  if (!Facts{facts}.canonical()) return std::nullopt;
  const Tensor values = softmax(pointers, indices, a->grid, a->values, log, facts);
  return put_together(a->layout, a->sizes, pointers, indices, values, true);
}

// `count` elements of a contiguous vector from `start` on, in `dims` dimensions.
Tensor part_of(const Tensor& vector, int64_t start, int64_t count, int64_t dims) {
  const int64_t sizes[] = {1, count}, strides[] = {count, 1};
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(vector.get(), dims, sizes + 2 - dims,
                                                        strides + 2 - dims, start, &handle));
  return Tensor(handle);
}

// One row of CSR or column of CSC, if it is canonical. As in stock, it shares the matrix's arrays.
OptionalTensor line(Tensor tensor, int64_t dim, int64_t index) {
  const auto a = compressed_matrix(tensor, dim);
  if (!a || dim != compressed_dim(*a) || !a->values.is_contiguous() ||
      !a->indices.is_contiguous() || !a->pointers->is_contiguous()) {
    return std::nullopt;
  }
  if (index < 0) index += a->grid[0];
  if (!below(index, a->grid[0])) return std::nullopt;
  const Entries unchecked(a->pointers, a->indices, a->grid, Facts::kValid);
  return unchecked.with_rows([&](const auto& matrix) -> OptionalTensor {
    const int64_t begin = matrix.pointers[index], end = matrix.pointers[index + 1];
    if (begin < 0 || end < begin || end > matrix.count) return std::nullopt;
    if (!matrix.canonical(index, index + 1)) return std::nullopt;
    Tensor columns = part_of(a->indices, begin, end - begin, 2);
    if (!holds<int64_t>(columns)) {
      columns = new_tensor(columns, {1, end - begin}, dtype_code<int64_t>());
      std::copy(matrix.indices + begin, matrix.indices + end, mutable_data<int64_t>(columns));
    }
    const Tensor values = part_of(a->values, begin, end - begin, 1);
    return put_together(Layout::coo, {matrix.cols}, columns, columns, values, true);
  });
}

// Rows of CSR or columns of CSC, if those are canonical. The others are not read.
OptionalTensor take(Tensor tensor, int64_t dim, Tensor index) {
  if (layout_of(index) != Layout::dense || index.dim() != 1 || !holds<int64_t>(index)) return {};
  const auto a = compressed_matrix(tensor, dim);
  if (!a || dim != compressed_dim(*a) || !a->values.is_contiguous()) return std::nullopt;
  const auto [values, pointers, indices, facts] =
      rows::select_rows(a->pointers, a->indices, a->grid, a->values, index, {}, 0);
  if (!Facts{facts}.canonical()) return std::nullopt;
  Shape sizes = a->sizes;
  sizes[dim] = index.numel();
  return put_together(a->layout, sizes, pointers, indices, values, true);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_fast_sum", TORCH_BOX(&sum_along));
  m.impl("_fast_softmax", TORCH_BOX(&softmax_along));
  m.impl("_fast_line", TORCH_BOX(&line));
  m.impl("_fast_take", TORCH_BOX(&take));
}

}  // namespace sparsefix
