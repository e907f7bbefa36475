// A fairly dense matrix times a narrow tile, a panel of its columns at a time. A part of body.h.
//
// The tile's rows for one panel stay in the first-level cache while every row of a band uses them.
// Each panel's terms are summed before they join the rest.
#pragma once

#include "lanes.h"

namespace sparsefix {
namespace {

template <class T, class I, int Count>
void multiply_panels(const RowProduct<T, I>& p, int64_t rows, int64_t panel) {
  using V = Full<T>;
  constexpr int64_t kWidth = Count * kLanes<T>, kAhead = 4;
  const I *const pointers = p.pointers, *const indices = p.indices;
  const T *const values = p.values, *const dense = p.dense;
  I next[kPanelRows + kAhead] = {};
  std::copy_n(pointers, rows, next);
  std::fill_n(p.out, rows * kWidth, 0);
  for (int64_t limit = panel; limit - panel < p.cols; limit += panel) {
    T* out = p.out;
    for (int64_t row = 0; row < rows; ++row, out += kWidth) {
      const int64_t later = next[row + kAhead], end = pointers[row + 1];
      SPARSEFIX_UNROLL
      for (int k = 0; k < 48; k += 16) {
        __builtin_prefetch(indices + later + k), __builtin_prefetch(values + later + k);
      }
      V sums[Count]{};
      int64_t e = next[row];
      for (; e < end && indices[e] < limit; ++e) {
        const T* const x = dense + indices[e] * kWidth;
        SPARSEFIX_UNROLL
        for (int k = 0; k < Count; ++k) sums[k] += values[e] * read<V>(x + k * kLanes<T>);
      }
      next[row] = static_cast<I>(e);
      SPARSEFIX_UNROLL
      for (int k = 0; k < Count; ++k) {
        write(out + k * kLanes<T>, read<V>(out + k * kLanes<T>) + sums[k]);
      }
    }
  }
}

template <class T, class I, int Lines = kPanelLines>
void multiply_in_panels(const RowProduct<T, I>& p, int64_t rows, int64_t panel) {
  if constexpr (Lines > 2) {
    if (p.width * sizeof(T) < Lines * 64)
      return multiply_in_panels<T, I, Lines - 1>(p, rows, panel);
  }
  multiply_panels<T, I, Lines * 64 / kVectorBytes>(p, rows, panel);
}

}  // namespace
}  // namespace sparsefix
