// From a number for each entry to one for each row, and back. A part of body.h.
//
// A row that fits in a vector takes no branch, since the lengths of short rows cannot be predicted.
// The entries are counted from pointers[0], and every array has room for kSlack more elements.
#pragma once

#include "lanes.h"

namespace sparsefix {
namespace {

template <class E>
constexpr int64_t kRowBlock = 64 * kLanes<E>;  // terms summed before their sum moves to double

// It leaves a sum of more than a block unfinished.
template <class E, bool Largest>
SPARSEFIX_INLINE Full<E> fold_terms(const E* terms, int64_t count) {
  const Full<E> none = everywhere<E>(Largest ? -std::numeric_limits<E>::infinity() : 0);
  Full<E> lanes = leading(terms, count, none);
  if (count <= kLanes<E> || (!Largest && count > kRowBlock<E>)) return lanes;
  for (int64_t k = kLanes<E>; k < count; k += kLanes<E>) {
    lanes = combined<Largest>(lanes, leading(terms + k, count - k, none));
  }
  return lanes;
}

template <class E>
__attribute__((noinline)) double long_sum(const E* terms, int64_t count) {
  double total = 0;
  for (int64_t k = 0; k < count; k += kRowBlock<E>) {
    const Full<E> lanes = fold_terms<E, false>(terms + k, std::min(kRowBlock<E>, count - k));
    total += sum_lanes<E, kLanes<E>>(lanes);
  }
  return total;
}

// The results for the kLanes rows at `pointers`.
template <class E, bool Largest, class I>
SPARSEFIX_INLINE Full<E> reduce_group(const I* pointers, int64_t base, const E* terms) {
  Full<E> rows[kLanes<E>];
  SPARSEFIX_UNROLL
  for (int k = 0; k < kLanes<E>; ++k) {
    rows[k] = fold_terms<E, Largest>(terms + (pointers[k] - base), pointers[k + 1] - pointers[k]);
  }
  return totals<E, Largest>(rows);
}

// out[row] = the sum, or the largest, of the row's terms.
template <class E, bool Largest, class I>
__attribute__((noinline)) void reduce_rows(const I* pointers, int64_t rows, const E* terms,
                                           E* out) {
  const int64_t base = pointers[0];
  I padded[kLanes<E> + 1];
  for (int64_t row = 0; row < rows; row += kLanes<E>) {
    const I* group = whole_group(pointers + row, rows + 1 - row, padded);
    write(out + row, reduce_group<E, Largest>(group, base, terms));
    if (Largest || group[kLanes<E>] - group[0] <= kRowBlock<E>) continue;
    for (int k = 0; k < kLanes<E>; ++k) {
      const int64_t count = group[k + 1] - group[k];
      if (count > kRowBlock<E>) out[row + k] = long_sum(terms + (group[k] - base), count);
    }
  }
}

// Gives every entry its row's number. Each row overwrites what the one before wrote past its end.
template <class E, class I>
void spread_rows(const I* pointers, int64_t rows, const E* per_row, E* out) {
  const int64_t base = pointers[0];
  for (int64_t row = 0, e = 0; row < rows; ++row) {
    const int64_t end = pointers[row + 1] - base;
    const Full<E> lanes = everywhere(per_row[row]);
    do {
      write(out + e, lanes);
    } while ((e += kLanes<E>) < end);
    e = end;
  }
}

}  // namespace
}  // namespace sparsefix
