// The softmax of each row's terms, and its gradient. A part of body.h.
//
// The arithmetic runs over the entries of many rows at once, so short rows fill whole vectors.
#pragma once

#include "rows.h"

namespace sparsefix {
namespace {

template <class T>
void replace(T* numbers, int64_t count, T from, T to) {
  for (int64_t k = 0; k < count; ++k) numbers[k] = numbers[k] == from ? to : numbers[k];
}

template <class T, class I>
void softmax_rows(const RowTerms<T, I>& given, Softmax kind) {
  using V = Full<T>;
  const RowTerms<T, I> r = given;
  const int64_t count = r.pointers[r.rows] - r.pointers[0];
  reduce_rows<T, true>(r.pointers, r.rows, r.terms, r.per_row);
  if (kind == Softmax::masked)
    replace<T>(r.per_row, r.rows, -std::numeric_limits<T>::infinity(), 0);
  spread_rows(r.pointers, r.rows, r.per_row, r.spare);
  T* const powers = kind == Softmax::log ? r.spare : r.terms;
  for (int64_t e = 0; e < count; e += kLanes<T>) {
    const V shifted = read<V>(r.terms + e) - read<V>(r.spare + e);
    if (kind == Softmax::log) write(r.terms + e, shifted);
    write(powers + e, exp_below_zero<T>(shifted));
  }
  reduce_rows<T, false>(r.pointers, r.rows, powers, r.per_row);
  if (kind == Softmax::masked) replace<T>(r.per_row, r.rows, 0, 1);
  for (int64_t k = 0; kind == Softmax::log && k < r.rows; ++k) {
    r.per_row[k] = std::log(r.per_row[k]);
  }
  spread_rows(r.pointers, r.rows, r.per_row, r.spare);
  for (int64_t e = 0; e < count; e += kLanes<T>) {
    const V terms = read<V>(r.terms + e), total = read<V>(r.spare + e);
    write(r.terms + e, kind == Softmax::log ? terms - total : terms / total);
  }
}

template <class T, class I>
void softmax_gradient(const RowTerms<T, I>& given, const T* weights) {
  using V = Full<T>;
  const RowTerms<T, I> r = given;
  const int64_t count = r.pointers[r.rows] - r.pointers[0];
  for (int64_t e = 0; e < count; e += kLanes<T>) {
    write(r.spare + e, read<V>(r.terms + e) * read<V>(weights + e));
  }
  reduce_rows<T, false>(r.pointers, r.rows, r.spare, r.per_row);
  spread_rows(r.pointers, r.rows, r.per_row, r.spare);
  for (int64_t e = 0; e < count; e += kLanes<T>) {
    write(r.terms + e, (read<V>(r.terms + e) - read<V>(r.spare + e)) * read<V>(weights + e));
  }
}

}  // namespace
}  // namespace sparsefix
