// Rows of a sparse matrix times one real column. A part of body.h.
//
// There is so little arithmetic that a separate pass over the indices would cost a third of the
// time, so this loop checks them as it goes.
#pragma once

#include "pack.h"

namespace sparsefix {
namespace {

constexpr int kGroup = 4;
constexpr int64_t kColumnBlock = 1024;  // entries summed before the sum moves to double

template <class T, class I, bool Adjacent>
struct ColumnSum {
  using C = Compute<T>;
  const I* indices;
  const T *values, *dense;
  int64_t stride, cols;
  int64_t previous = -1;  // the last index of this row so far

  SPARSEFIX_INLINE C at(int64_t col) const {
    return factor(dense + (Adjacent ? col : col * stride));
  }

  SPARSEFIX_INLINE bool add_group(int64_t e, Vector<C, kGroup>& sums) {
    int64_t col[kGroup];
    SPARSEFIX_UNROLL
    for (int k = 0; k < kGroup; ++k) {
      col[k] = indices[e + k];
      if (__builtin_expect(col[k] <= previous, 0)) return false;
      previous = col[k];
    }
    if (__builtin_expect(previous >= cols, 0)) return false;
    const Vector<C, kGroup> scales{factor(values + e), factor(values + e + 1),
                                   factor(values + e + 2), factor(values + e + 3)};
    sums += scales * Vector<C, kGroup>{at(col[0]), at(col[1]), at(col[2]), at(col[3])};
    return true;
  }

  // Sets `sum` from the entries [e, end). False if an index is out of order or out of bounds.
  SPARSEFIX_INLINE bool sum_entries(int64_t e, int64_t end, C& sum) {
    sum = 0;
    if (end - e >= 2 * kGroup) {
      Vector<C, kGroup> even{}, odd{};
      for (; e + 2 * kGroup <= end; e += 2 * kGroup) {
        if (!add_group(e, even) || !add_group(e + kGroup, odd)) return false;
      }
      sum = sum_lanes<C, kGroup>(even + odd);
    }
    for (; e < end; ++e) {
      const int64_t col = indices[e];
      if (__builtin_expect(col <= previous || col >= cols, 0)) return false;
      sum += factor(values + e) * at(previous = col);
    }
    return true;
  }
};

template <class T, class I>
__attribute__((noinline)) bool column_long_row(const RowProduct<T, I>& p, int64_t row) {
  ColumnSum<T, I, false> column{p.indices, p.values, p.dense, p.stride, p.cols};
  double total = 0;
  for (int64_t e = p.pointers[row], end = p.pointers[row + 1]; e < end; e += kColumnBlock) {
    Compute<T> sum;
    if (!column.sum_entries(e, std::min(end, e + kColumnBlock), sum)) return false;
    total += sum;
  }
  p.out[row] = convert<T>(total);
  return true;
}

template <class T, class I, bool Adjacent>
__attribute__((noinline)) bool column_rows(const RowProduct<T, I>& p, int64_t first, int64_t stop) {
  ColumnSum<T, I, Adjacent> column{p.indices, p.values, p.dense, p.stride, p.cols};
  const I* pointers = p.pointers;
  T* out = p.out;
  for (int64_t row = first, begin = pointers[first], end; row < stop; ++row, begin = end) {
    end = pointers[row + 1];
    if (__builtin_expect(end - begin > kColumnBlock, 0)) {
      if (!column_long_row(p, row)) return false;
      continue;
    }
    Pack<T, 1> sum;
    column.previous = -1;
    if (!column.sum_entries(begin, end, sum.part[0])) return false;
    sum.store(out + row);
  }
  return true;
}

template <class T, class I>
bool multiply_column(const RowProduct<T, I>& p, int64_t first, int64_t stop) {
  return p.stride == 1 ? column_rows<T, I, true>(p, first, stop)
                       : column_rows<T, I, false>(p, first, stop);
}

}  // namespace
}  // namespace sparsefix
