// A dense operand as rows of adjacent elements, any distance apart.
#pragma once

#include "../common/arguments.h"

namespace sparsefix {

// Row r is tensor[r], flattened. An operand whose rows are contiguous is read in place, and one
// that repeats a single row has only that row copied.
struct DenseRows {
  explicit DenseRows(const Tensor& source);

  Tensor tensor;
  int64_t width;   // the elements in a row
  int64_t stride;  // the elements from one row to the next
};

// Whether rows fetched at random from a matrix of this size mostly miss a core's own caches.
inline bool worth_prefetching(int64_t rows, int64_t stride, size_t element_bytes) {
  return static_cast<double>(rows) * stride * element_bytes > (1 << 20);
}

}  // namespace sparsefix
