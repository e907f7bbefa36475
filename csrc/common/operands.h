// What each primitive asks of its operands' shapes, dtypes and devices, on the CPU and on CUDA.
#pragma once

#include "arguments.h"

namespace sparsefix::operands {

inline void require_together(const Tensor& a, const Tensor& b) {
  require(same_device(a, b), "the operands must be on the same device");
}

inline void locate(const Pattern& stored, const Pattern& query) {
  require_together(stored.indices, query.indices);
}

inline void gather(const Tensor& values, const Tensor& positions) {
  require(values.dim() > 0 && positions.dim() == 1,
          "expected values with a dimension of entries, and one-dimensional positions");
  require(holds<int64_t>(positions) || holds<int32_t>(positions), "positions must be integers");
  require_together(values, positions);
}

inline void segment_sum(const Tensor& values, const Tensor& order, const Tensor& offsets) {
  require(values.dim() > 0 && offsets.numel() > 0, "expected entries and at least one offset");
  require(holds<int64_t>(order), "order and offsets must be int64");
  require_together(values, order);
}

inline void merge(const Pattern& a, const Tensor& a_values, const Pattern& b,
                  const Tensor& b_values) {
  require_alike(a, b);
  require_alike(a_values, b_values);
  require_values(a, a_values);
  require_values(b, b_values);
  require(a.shape == b.shape && has_shape(b_values, with_tail({b.count}, a_values)),
          "the operands must have the same shape");
}

inline void scatter_add(const Tensor& out, const Pattern& pattern, const Tensor& values) {
  require_values(pattern, values);
  require_alike(out, values);
  require(out.is_contiguous() && has_shape(out, with_tail(pattern.shape, values)),
          "out must be contiguous, and have the shape of the sparse tensor");
}

inline void spmm(const Pattern& matrix, const Tensor& values, const Tensor& dense, bool transpose) {
  require_matrix(matrix, values);
  require_alike(values, dense);
  require_dense(dense, matrix.shape[!transpose]);
}

inline void sddmm(const Pattern& matrix, const Tensor& x, const Tensor& y) {
  require(matrix.dims() == 2, "expected the pattern of a matrix");
  require_dense(x, matrix.rows());
  require_dense(y, matrix.cols());
  require_alike(x, y);
  require_together(matrix.indices, x);
  require(x.size(1) == y.size(1), "x and y must have the same width");
}

inline void require_matrices(const Pattern& a, const Tensor& a_values, const Pattern& b,
                             const Tensor& b_values) {
  require_alike(a, b);
  require_alike(a_values, b_values);
  require_matrix(a, a_values);
  require_matrix(b, b_values);
}

inline void spgemm(const Pattern& a, const Tensor& a_values, const Pattern& b,
                   const Tensor& b_values) {
  require_matrices(a, a_values, b, b_values);
  require(a.cols() == b.rows(), "a has ", a.cols(), " columns, but b has ", b.rows(), " rows");
  require(a.rows() == 0 || b.cols() <= INT64_MAX / a.rows(),
          "a shape must have fewer than 2^63 positions");
}

inline void sparse_dot(const Pattern& wanted, const Pattern& a, const Tensor& a_values,
                       const Pattern& b, const Tensor& b_values) {
  require_matrices(a, a_values, b, b_values);
  require_together(wanted.indices, a.indices);
  require(a.rows() == wanted.rows() && b.rows() == wanted.cols() && a.cols() == b.cols(),
          "the shapes of the pattern and the operands do not match");
}

inline void spmm_add(const Tensor& out, const Pattern& matrix, const Tensor& values,
                     const Tensor& dense, bool transpose) {
  spmm(matrix, values, dense, transpose);
  require_alike(out, values);
  require(out.dim() == 2 && out.size(0) == matrix.shape[transpose] && out.size(1) == dense.size(1),
          "out must have the shape of the product");
  require(out.numel() == 0 || !overlaps_itself(out), "the elements of out must not overlap");
}

}  // namespace sparsefix::operands
