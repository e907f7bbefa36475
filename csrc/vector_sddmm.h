// Dot products of pairs of dense rows. A part of vector_body.h.
//
// Several pairs advance together, to hide the latency of their sums. The last pack overlaps the one
// before it, with the repeated elements cleared, and narrow rows take narrower packs.
#pragma once

#include "vector_pack.h"

namespace sparsefix {
namespace {

constexpr int kPairs = 4;
constexpr int64_t kPairsAhead = 8;

template <class E, int N>
SPARSEFIX_INLINE E sum_lanes(Vector<E, N> lanes) {
  if constexpr (N == 1) {
    return lanes;
  } else {
    struct Halves {
      Vector<E, N / 2> low, high;
    };
    const auto halves = reinterpret<Halves>(lanes);
    return sum_lanes<E, N / 2>(halves.low + halves.high);
  }
}

template <class T, int N>
SPARSEFIX_INLINE void add_products(Pack<T, N>& sum, const Pack<T, N>& x, const Pack<T, N>& y) {
  SPARSEFIX_UNROLL
  for (int p = 0; p < sum.kParts; ++p) sum.part[p] += x.part[p] * y.part[p];
}

template <class T, int N>
SPARSEFIX_INLINE Pack<T, N> load_masked(const T* from, Bits<N * sizeof(T)> mask) {
  T kept[N];
  write<decltype(mask)>(kept, read<decltype(mask)>(from) & mask);
  return Pack<T, N>::load(kept);
}

template <class T, int N = kFullPack<T>>
void dot_rows(const RowDots<T>& given) {
  if constexpr (N > 1) {
    if (given.width < N) return dot_rows<T, N / 2>(given);
  }
  using Sum = Pack<T, N>;
  const RowDots<T> d = given;
  const int64_t whole = d.width / N * N, last = d.width - N;
  unsigned char fresh[N * sizeof(T)];
  for (size_t k = 0; k < sizeof fresh; ++k) fresh[k] = k < (whole - last) * sizeof(T) ? 0 : 0xff;
  const auto mask = read<Bits<sizeof fresh>>(fresh);
  for (int64_t first = 0; first < d.count; first += kPairs) {
    const T *x[kPairs], *y[kPairs], *later[kPairs];
    Sum sums[kPairs]{};
    SPARSEFIX_UNROLL
    for (int k = 0; k < kPairs; ++k) {
      const int64_t pair = std::min(first + k, d.count - 1);
      x[k] = d.x + d.rows[pair] * d.x_stride;
      y[k] = d.y + d.cols[pair] * d.y_stride;
      later[k] = d.y + d.cols[std::min(pair + kPairsAhead, d.count - 1)] * d.y_stride;
    }
    for (int64_t c = 0; c < whole; c += N) {
      SPARSEFIX_UNROLL
      for (int k = 0; k < kPairs; ++k) {
        if (d.prefetch) __builtin_prefetch(later[k] + c);
        add_products(sums[k], Sum::load(x[k] + c), Sum::load(y[k] + c));
      }
    }
    SPARSEFIX_UNROLL
    for (int k = 0; k < kPairs; ++k) {
      if (whole < d.width) {
        add_products(sums[k], load_masked<T, N>(x[k] + last, mask),
                     load_masked<T, N>(y[k] + last, mask));
      }
      if constexpr (Sum::kParts == 2) sums[k].part[0] += sums[k].part[1];
      const auto total = sum_lanes<Compute<T>, N / Sum::kParts>(sums[k].part[0]);
      if (first + k < d.count) d.out[first + k] = total;
    }
  }
}

}  // namespace
}  // namespace sparsefix
