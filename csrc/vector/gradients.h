// Rows of a sparse matrix times a dense one, and a dot product at each entry from the same loads.
// A part of body.h.
//
// It is the loop of spmm.h with a visitor, which leaves the lanes of each dot product in a buffer.
// Those are summed a vector of entries at a time, with the roundings of sddmm.h.
#pragma once

#include "lanes.h"
#include "spmm.h"

namespace sparsefix {
namespace {

// The dot products of the entries from `first` on, whose lanes are not summed yet.
template <class T>
struct PendingDots {
  Full<T> lanes[kSumBlock + 5 * kLanes<T>];
  int64_t first;
  T* out;

  // Sums those before the entry `end` that fill a vector.
  __attribute__((noinline)) void sum_groups(int64_t end) {
    int64_t at = 0;
    for (; first + kLanes<T> <= end; first += kLanes<T>, at += kLanes<T>) {
      Full<T> group[kLanes<T>];
      SPARSEFIX_UNROLL
      for (int k = 0; k < kLanes<T>; ++k) group[k] = lanes[at + k];
      write(out + first, totals<T, false>(group));
    }
    for (int64_t k = 0; k < end - first; ++k) lanes[k] = lanes[at + k];
  }

  void sum_all(int64_t end) {
    sum_groups(end);
    for (int64_t k = 0; k < end - first; ++k) out[first + k] = sum_lanes<T, kLanes<T>>(lanes[k]);
  }
};

template <class T, int Count>
struct DotVisitor {
  PendingDots<T>* pending;
  const T* others;
  int64_t stride;
  int64_t first;  // a copy of pending's, which can stay in a register
  Full<T> other[Count];

  SPARSEFIX_INLINE void start_row(int64_t row) {
    first = pending->first;
    SPARSEFIX_UNROLL
    for (int k = 0; k < Count; ++k) other[k] = read<Full<T>>(others + row * stride + k * kLanes<T>);
  }
  SPARSEFIX_INLINE void visit(int64_t e, const T* row) {
    Full<T> sum = opaque(other[0] * read<Full<T>>(row));
    SPARSEFIX_UNROLL
    for (int k = 1; k < Count; ++k) sum += other[k] * read<Full<T>>(row + k * kLanes<T>);
    pending->lanes[e - first] = sum;
  }
  SPARSEFIX_INLINE void end_block(int64_t end) {
    if (end - first < 4 * kLanes<T>) return;
    pending->sum_groups(end);
    first = pending->first;
  }
};

// For dense rows of 1, 2, 4 or 8 vectors.
template <class T, class I, int Count = kTileRegisters>
void multiply_with_dots(const RowProduct<T, I>& p, int64_t first, int64_t stop, const T* others,
                        int64_t stride, T* dots) {
  if constexpr (Count > 1) {
    if (p.width < Count * kLanes<T>) {
      return multiply_with_dots<T, I, Count / 2>(p, first, stop, others, stride, dots);
    }
  }
  PendingDots<T> pending;
  pending.first = p.pointers[first], pending.out = dots;
  multiply_tile<T, I, kLanes<T>, Count>(p, first, stop, 0,
                                        DotVisitor<T, Count>{&pending, others, stride, 0, {}});
  pending.sum_all(p.pointers[stop]);
}

}  // namespace
}  // namespace sparsefix
