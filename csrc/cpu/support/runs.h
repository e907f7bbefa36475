// Entries grouped by key, for kernels that sum repeats without building a pattern first.
#pragma once

#include "entries.h"

namespace sparsefix {

// Up to this many entries, the tensors and buckets of `_sort` cost more than they save.
inline constexpr int64_t kFewEntries = 2048;

// Run r is the entries order[offsets[r]], ..., order[offsets[r + 1] - 1], in their stored order.
// They share keys[r], and the keys increase strictly. No array is shared with the caller's.
class Runs {
 public:
  // Throws if an index is out of bounds.
  explicit Runs(const Entries& pattern);

  // From one key for each entry, all below `bound`.
  Runs(const int64_t* unsorted, int64_t entries, int64_t bound);

  Rows<int64_t> as_rows() const { return {offsets, order, count, offsets[count], offsets[count]}; }
  int64_t first_entry(int64_t run) const { return order[offsets[run]]; }

  int64_t count;
  const int64_t *keys, *order, *offsets;

 private:
  void sort(const int64_t* unsorted, int64_t entries, int64_t bound);

  Buffer<int64_t> arrays_;
  OptionalTensor order_, offsets_;
};

// The most columns that `sum_run` takes.
inline constexpr int64_t kRunColumns = 256;

// Calls put(k, the sum of row(e)[k] over begin <= e < end) for each k below `columns`. The sums are
// formed in order, in the wide type, and rounded once. The run must not be empty.
template <class T, class Row, class Put>
void sum_run(int64_t begin, int64_t end, int64_t columns, Row row, Put put) {
  const T* head = row(begin);
  if (end - begin == 1) {
    for (int64_t k = 0; k < columns; ++k) put(k, head[k]);
    return;
  }
  Wide<T> sums[kRunColumns];
  for (int64_t k = 0; k < columns; ++k) sums[k] = convert<Wide<T>>(head[k]);
  for (int64_t e = begin + 1; e < end; ++e) {
    const T* from = row(e);
    for (int64_t k = 0; k < columns; ++k) sums[k] = add(sums[k], convert<Wide<T>>(from[k]));
  }
  for (int64_t k = 0; k < columns; ++k) put(k, convert<T>(sums[k]));
}

// The same for entries of one element.
template <class T>
T sum_run(const Rows<int64_t>& runs, int64_t run, const T* values, int64_t stride) {
  Wide<T> sum{};
  for (int64_t e = runs.pointers[run]; e < runs.pointers[run + 1]; ++e) {
    sum = add(sum, convert<Wide<T>>(values[runs.indices[e] * stride]));
  }
  return convert<T>(sum);
}

}  // namespace sparsefix
