// A matrix of few entries, as the rows that have some.
#pragma once

#include "entries.h"

namespace sparsefix {

// Up to this many entries, sorting them costs less than the tensors of a counting sort.
inline constexpr int64_t kFewToSort = 256;

// Whether a matrix with dimension `dim` as its rows has so few entries, or so few for its rows,
// that sorting the entries beats counting them row by row.
inline bool touches_few_rows(int dim, const Entries& pattern) {
  return pattern.count <= kFewToSort || pattern.count < pattern.shape[dim] / 8;
}

// The canonical form of a matrix of either form, with dimension `dim` as its rows and without the
// empty ones. It shares no index with the pattern. Throws if one is out of bounds.
struct TouchedRows {
  TouchedRows(int dim, const Entries& pattern, const Tensor& given);

  Rows<int64_t> matrix;
  const int64_t* names;   // each row's number in the whole matrix
  OptionalTensor values;  // contiguous, and the given ones if those were in order

 private:
  Buffer<int64_t> arrays_;
};

}  // namespace sparsefix
