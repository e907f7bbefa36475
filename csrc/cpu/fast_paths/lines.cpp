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
  m.impl("_whole_sum", TORCH_BOX(&sum_along));
  m.impl("_whole_softmax", TORCH_BOX(&softmax_along));
  m.impl("_whole_take", TORCH_BOX(&take));
}

}  // namespace sparsefix
