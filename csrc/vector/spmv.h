// Rows of a sparse matrix, or their transpose, times one real column. A part of body.h.
//
// The rows are taken in chunks. One loop runs over all of a chunk's entries, whatever their rows,
// and rows.h goes between entries and rows. Rows of several vectors are summed in registers
// instead, with the same roundings in the same order.
#pragma once

#include "rows.h"

namespace sparsefix {
namespace {

constexpr int64_t kChunkRows = 512, kChunkEntries = 2048, kStep = 16;

// The end of the rows from `first` on that make a chunk. It is `first` if that row is too long.
template <class I>
int64_t chunk_end(const I* pointers, int64_t first, int64_t stop) {
  const int64_t last = std::min(stop, first + kChunkRows), most = pointers[first] + kChunkEntries;
  if (pointers[last] <= most) return last;
  int64_t end = first;
  for (int64_t size = last - first; size > 1; size -= size / 2) {
    end += pointers[end + size / 2] <= most ? size / 2 : 0;
  }
  return end;
}

// Asks for a line's worth of the values a little further on, and of the indices that the next task
// checks, so that memory is busy while this one computes.
template <class T, class I>
SPARSEFIX_INLINE void prefetch_entries(const I* indices, const T* values) {
  constexpr int64_t kTask = 16 << 10;
  SPARSEFIX_UNROLL
  for (int k = 0; k < kStep; k += 64 / sizeof(I)) __builtin_prefetch(indices + kTask + k, 0, 2);
  SPARSEFIX_UNROLL
  for (int k = 0; k < kStep; k += 64 / sizeof(T))
    __builtin_prefetch(values + kChunkEntries + k, 0, 2);
}

// Loads by lane are faster than the processors' own gathers.
template <bool Adjacent, class T, class I>
SPARSEFIX_INLINE void form_products(const I* indices, const T* values, int64_t count,
                                    const T* dense, int64_t stride, Compute<T>* out) {
  using C = Compute<T>;
  constexpr int kGroup = 16 / sizeof(C);
  if (Adjacent) stride = 1;
  int64_t e = 0;
#pragma GCC unroll 1
  for (; e + kStep <= count; e += kStep) {
    prefetch_entries(indices + e, values + e);
    SPARSEFIX_UNROLL
    for (int at = 0; at < kStep; at += kGroup) {
      const auto cols = read_indices<kGroup>(indices + e + at);
      Vector<C, kGroup> scales, x;
      SPARSEFIX_UNROLL
      for (int k = 0; k < kGroup; ++k) {
        scales[k] = factor(values + e + at + k);
        x[k] = factor(dense + cols[k] * stride);
      }
      write(out + e + at, scales * x);
    }
  }
  for (; e < count; ++e) out[e] = factor(values + e) * factor(dense + indices[e] * stride);
}

template <class T, class I>
__attribute__((noinline)) void form_products(const RowProduct<T, I>& p, int64_t begin, int64_t end,
                                             Compute<T>* out) {
  const I* indices = p.indices + begin;
  const T* values = p.values + begin;
  if (p.stride == 1) return form_products<true>(indices, values, end - begin, p.dense, 1, out);
  if (p.stride != 0) {
    return form_products<false>(indices, values, end - begin, p.dense, p.stride, out);
  }
  const Compute<T> x = factor(p.dense);
  for (int64_t e = 0; e < end - begin; ++e) out[e] = factor(values + e) * x;
}

// As `fold_terms` of the products, for up to kRowBlock of them. It reads up to kLanes entries more.
template <class T, class I>
SPARSEFIX_INLINE Full<T> fold_products(const I* indices, const T* values, int64_t count,
                                       const T* dense) {
  Full<T> lanes = everywhere<T>(-0.0);
  int64_t e = 0;
#pragma GCC unroll 1
  for (; e + kLanes<T> < count; e += kLanes<T>) {
    lanes += opaque(read<Full<T>>(values + e) * gathered(dense, indices + e, LaneList<T>{}));
  }
  T last[kLanes<T>];
  write(last, read<Full<T>>(values + e) * gathered(dense, indices + e, LaneList<T>{}));
  return lanes + leading(last, count - e, Full<T>{});
}

template <class T, class I>
__attribute__((noinline)) void multiply_in_registers(const RowProduct<T, I>& p, int64_t first,
                                                     int64_t last, T* sums) {
  const I *const pointers = p.pointers, *const indices = p.indices;
  const T *const values = p.values, *const dense = p.dense;
  for (int64_t top = first; top < last; top += kLanes<T>) {
    Full<T> rows[kLanes<T>] = {};
    const int64_t height = std::min<int64_t>(kLanes<T>, last - top);
#pragma GCC unroll 1
    for (int64_t k = 0; k < height; ++k) {
      const int64_t begin = pointers[top + k], end = pointers[top + k + 1];
      if (end - begin <= kRowBlock<T>) {
        rows[k] = fold_products(indices + begin, values + begin, end - begin, dense);
        continue;
      }
      double total = 0;
      for (int64_t e = begin; e < end; e += kRowBlock<T>) {
        const int64_t count = std::min(kRowBlock<T>, end - e);
        total += sum_lanes<T, kLanes<T>>(fold_products(indices + e, values + e, count, dense));
      }
      rows[k] = Full<T>{static_cast<T>(total)};
    }
    write(sums + (top - first), totals<T, false>(rows));
  }
}

// Sums the rows of a chunk, or the first of them. It returns where it stopped.
template <class T, class I>
int64_t sum_chunk(const RowProduct<T, I>& p, int64_t first, int64_t last, Compute<T>* terms,
                  Compute<T>* sums) {
  if constexpr (std::is_floating_point_v<T>) {
    if (p.stride == 1 && p.pointers[last] - p.pointers[first] >= (last - first) * 4 * kLanes<T>) {
      int64_t end = last;
      while (end > first && p.pointers[end] > p.checked - kLanes<T>) --end;
      if (end > first) return multiply_in_registers(p, first, end, sums), end;
    }
  }
  form_products(p, p.pointers[first], p.pointers[last], terms);
  reduce_rows<Compute<T>, false>(p.pointers + first, last - first, terms, sums);
  return last;
}

template <class T, class I>
void multiply_column(const RowProduct<T, I>& p, int64_t first, int64_t stop) {
  using C = Compute<T>;
  alignas(64) C terms[kChunkEntries + kSlack], sums[kChunkRows + kSlack];
  for (int64_t last; first < stop; first = last) {
    last = chunk_end(p.pointers, first, stop);
    if (last > first) {
      last = sum_chunk(p, first, last, terms, sums);
      T* const out = p.out + first;
      for (int64_t k = 0; k < last - first; ++k) Pack<T, 1>{{sums[k]}}.store(out + k);
      continue;
    }
    double total = 0;
    for (int64_t e = p.pointers[first], end = p.pointers[++last]; e < end; e += kChunkEntries) {
      const int64_t count = std::min(kChunkEntries, end - e);
      form_products(p, e, e + count, terms);
      total += long_sum(terms, count);
    }
    p.out[first] = convert<T>(total);
  }
}

// Adds values[e] * scales[e] to the sum of each entry's column.
template <class T, class I>
void scatter_products(const I* indices, const T* values, const Compute<T>* scales, int64_t count,
                      double* sums) {
  alignas(64) double terms[kChunkEntries];
  for (int64_t e = 0; e < count; ++e) terms[e] = factor(values + e) * scales[e];
  int64_t e = 0;
#pragma GCC unroll 1
  for (; e + kStep <= count; e += kStep) {
    prefetch_entries(indices + e, values + e);
    SPARSEFIX_UNROLL
    for (int k = 0; k < kStep; ++k) sums[indices[e + k]] += terms[e + k];
  }
  for (; e < count; ++e) sums[indices[e]] += terms[e];
}

template <class T, class I>
void scatter_column(const RowProduct<T, I>& p, int64_t first, int64_t stop, double* sums) {
  using C = Compute<T>;
  alignas(64) C scales[kChunkEntries + kSlack], own[kChunkRows];
  for (int64_t last; first < stop; first = last) {
    last = chunk_end(p.pointers, first, stop);
    if (last > first) {
      const T* const dense = p.dense + first * p.stride;
      for (int64_t k = 0; k < last - first; ++k) own[k] = factor(dense + k * p.stride);
      spread_rows(p.pointers + first, last - first, own, scales);
    } else {
      std::fill_n(scales, kChunkEntries, factor(p.dense + last++ * p.stride));
    }
    for (int64_t e = p.pointers[first], end = p.pointers[last]; e < end; e += kChunkEntries) {
      scatter_products(p.indices + e, p.values + e, scales, std::min(kChunkEntries, end - e), sums);
    }
  }
}

}  // namespace
}  // namespace sparsefix
