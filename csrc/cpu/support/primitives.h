// The steps that one primitive borrows from another.
#pragma once

#include "entries.h"

namespace sparsefix {

// check.cpp. False for a pattern that is out of order or out of bounds.
bool is_canonical(const Entries& pattern);

// check.cpp
void require_bounds(const Entries& pattern);
void require_canonical(const Entries& pattern);

// sort.cpp
struct Sorted {
  Tensor pointers, indices, order, offsets;
};
Sorted sort_entries(const Entries& pattern);

// segment_sum.cpp. The runs are the rows of a valid pattern whose indices are the order.
Tensor sum_runs(const Tensor& values, const Rows<int64_t>& runs);

// coalesce.cpp. `coalesced` makes new arrays, and `canonical` only where it must.
struct Sparse {
  Entries pattern;
  Tensor values;  // contiguous
};
Sparse coalesced(const Entries& pattern, const Tensor& values);
Sparse canonical(const Entries& pattern, const Tensor& values);

// scatter.cpp. Makes `out`, which is contiguous, the dense form of a canonical pattern.
void fill_dense(const Sparse& sparse, const Tensor& out);

// transpose.cpp. The compressed matrix whose rows are dimension `dim` of a matrix of either form.
// Each row keeps its entries in their original order, repeats included.
Sparse grouped_by(int dim, const Entries& pattern, const Tensor& values);

// spmm.cpp
bool compress(const int64_t* row_of, int64_t count, int64_t rows, bool known, int64_t* pointers);

// The primitives that the whole calls run.
using Triple = std::tuple<Tensor, Tensor, Tensor>;
std::tuple<Tensor, Tensor, int64_t> copy(OptionalTensor pointers, Tensor indices, Shape shape);
Triple coalesce(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, int64_t facts);
Triple merge(OptionalTensor a_pointers, Tensor a_indices, Shape a_shape, Tensor a_values,
             OptionalTensor b_pointers, Tensor b_indices, Shape b_shape, Tensor b_values,
             bool intersect, int64_t a_facts, int64_t b_facts);
Tensor to_dense(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, int64_t facts);
void scatter_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                 double alpha, int64_t facts);
Tensor spmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor dense,
            bool transpose, int64_t facts);
void spmm_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
              Tensor dense, bool transpose, double alpha, int64_t facts);
Tensor spmv(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor vector,
            bool transpose, int64_t facts);
Tensor softmax(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, bool log,
               int64_t facts);

}  // namespace sparsefix
