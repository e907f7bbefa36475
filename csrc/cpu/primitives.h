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

// segment_sum.cpp
struct Sparse {
  Entries pattern;
  Tensor values;  // contiguous
};
Sparse coalesced(const Entries& pattern, const Tensor& values);

inline Sparse canonical(const Entries& pattern, const Tensor& values) {
  return is_canonical(pattern) ? Sparse{pattern, packed(values)} : coalesced(pattern, values);
}

// transpose.cpp. The compressed matrix whose rows are dimension `dim` of a matrix of either form.
// Each row keeps its entries in their original order, repeats included.
Sparse grouped_by(int dim, const Entries& pattern, const Tensor& values);

}  // namespace sparsefix
