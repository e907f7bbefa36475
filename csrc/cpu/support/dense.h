// A dense operand as rows of adjacent elements, any distance apart.
//
// Rows that are contiguous are read where they lie. Otherwise the operand is copied whole, unless
// few of its rows are wanted: then a kernel picks one row for each entry, and gives entry e the
// index e. It does the same arithmetic on the same numbers in all three cases.
#pragma once

#include "../../common/arguments.h"
#include "buffers.h"

namespace sparsefix {

// Row r is tensor[r], flattened. An operand that repeats a single row has only that row copied.
struct DenseRows {
  explicit DenseRows(const Tensor& source);

  Tensor tensor;
  int64_t width;   // the elements in a row
  int64_t stride;  // the elements from one row to the next
};

// Whether picking `count` rows costs less than the copy that DenseRows would make.
bool worth_picking(const Tensor& source, int64_t count);

// A contiguous tensor of the rows source[wanted[k]], which are in bounds, or of zeros for -1.
Tensor picked_rows(const Tensor& source, const int64_t* wanted, int64_t count);

// The indices 0, 1, ... of `count` picked rows.
Buffer<int64_t> counting(int64_t count);

// A contiguous copy of a tensor that has at least one dimension.
Tensor duplicate(const Tensor& source);

// The tensor itself, or a contiguous copy. Unlike `packed`, it is safe after any fork.
inline Tensor compact(const Tensor& source) {
  return source.is_contiguous() ? source : duplicate(source);
}

// Whether rows fetched at random from a matrix of this size mostly miss a core's own caches.
inline bool worth_prefetching(int64_t rows, int64_t stride, size_t element_bytes) {
  return static_cast<double>(rows) * stride * element_bytes > (1 << 20);
}

}  // namespace sparsefix
