// Dot products of pairs of dense rows. A part of body.h.
//
// Several pairs advance together, to hide the latency of their sums. The last pack overlaps the one
// before it, with the repeated elements cleared, and narrow rows take narrower packs.
#pragma once

#include "lanes.h"

namespace sparsefix {
namespace {

constexpr int kPairs = 4;
constexpr int64_t kPairsAhead = 8;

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

template <class C, int N>
SPARSEFIX_INLINE Vector<C, 4> four_lanes(Vector<C, N> lanes) {
  if constexpr (N == 4) {
    return lanes;
  } else {
    return four_lanes<C, N / 2>(fold_lanes<C, N>(lanes));
  }
}

// Writes the sum of each pack's lanes. Four packs transpose, and so share their last additions.
template <class T, int N>
SPARSEFIX_INLINE void write_totals(Pack<T, N>* sums, Compute<T>* out) {
  using C = Compute<T>;
  constexpr int kLanes = N / Pack<T, N>::kParts;
  SPARSEFIX_UNROLL
  for (int k = 0; k < kPairs; ++k) {
    if constexpr (Pack<T, N>::kParts == 2) sums[k].part[0] += sums[k].part[1];
    if constexpr (kLanes < 4) out[k] = sum_lanes<C, kLanes>(sums[k].part[0]);
  }
  if constexpr (kLanes >= 4) {
    using V = Vector<C, 4>;
    const V a = four_lanes<C, kLanes>(sums[0].part[0]), b = four_lanes<C, kLanes>(sums[1].part[0]);
    const V c = four_lanes<C, kLanes>(sums[2].part[0]), d = four_lanes<C, kLanes>(sums[3].part[0]);
    const V ab = V{a[0], b[0], a[1], b[1]} + V{a[2], b[2], a[3], b[3]};
    const V cd = V{c[0], d[0], c[1], d[1]} + V{c[2], d[2], c[3], d[3]};
    write(out, V{ab[0], ab[1], cd[0], cd[1]} + V{ab[2], ab[3], cd[2], cd[3]});
  }
}

// The dot products of the kPairs pairs at `rows` and `cols`, prefetching for those at `later`.
template <class T, int N>
SPARSEFIX_INLINE void dot_pairs(const RowDots<T>& d, Bits<N * sizeof(T)> mask, const int64_t* rows,
                                const int64_t* cols, const int64_t* later, Compute<T>* out) {
  using Sum = Pack<T, N>;
  const int64_t whole = d.width & -N, last = d.width - N;
  const T *x[kPairs], *y[kPairs];
  Sum sums[kPairs]{};
  SPARSEFIX_UNROLL
  for (int k = 0; k < kPairs; ++k) {
    x[k] = d.x + rows[k] * d.x_stride;
    y[k] = d.y + cols[k] * d.y_stride;
  }
  if (d.prefetch) {
    for (int64_t c = 0; c < d.width; c += 64 / sizeof(T)) {
      SPARSEFIX_UNROLL
      for (int k = 0; k < kPairs; ++k) __builtin_prefetch(d.y + later[k] * d.y_stride + c);
    }
  }
  for (int64_t c = 0; c < whole; c += N) {
    SPARSEFIX_UNROLL
    for (int k = 0; k < kPairs; ++k)
      add_products(sums[k], Sum::load(x[k] + c), Sum::load(y[k] + c));
  }
  if (whole < d.width) {
    SPARSEFIX_UNROLL
    for (int k = 0; k < kPairs; ++k) {
      add_products(sums[k], load_masked<T, N>(x[k] + last, mask),
                   load_masked<T, N>(y[k] + last, mask));
    }
  }
  write_totals(sums, out);
}

template <class T, int N = kFullPack<T>>
void dot_any_rows(const RowDots<T>& given) {
  if constexpr (N > 1) {
    if (given.width < N) return dot_any_rows<T, N / 2>(given);
  }
  const RowDots<T> d = given;
  unsigned char fresh[N * sizeof(T)];
  for (size_t k = 0; k < sizeof fresh; ++k) fresh[k] = k < (N - d.width % N) * sizeof(T) ? 0 : 0xff;
  const auto mask = read<Bits<sizeof fresh>>(fresh);
  int64_t padded[2][kPairs];
  for (int64_t first = 0; first < d.count; first += kPairs) {
    const int64_t* rows = whole_group(d.rows + first, d.count - first, padded[0]);
    const int64_t* cols = whole_group(d.cols + first, d.count - first, padded[1]);
    const int64_t* later = first + kPairsAhead + kPairs <= d.count ? cols + kPairsAhead : cols;
    dot_pairs<T, N>(d, mask, rows, cols, later, d.out + first);
  }
}

// For rows of `Count` whole vectors, a vector of results at a time.
template <class T, int Count, bool Prefetch>
__attribute__((noinline)) void dot_whole_rows(const RowDots<T>& given) {
  constexpr int kGroup = kLanes<T>, kWidth = Count * kGroup;
  constexpr int64_t kAhead = std::min<int64_t>(32, 48 * 64 / (kWidth * sizeof(T)));
  const RowDots<T> d = given;
  int64_t padded[2][kGroup];
  for (int64_t first = 0; first < d.count; first += kGroup) {
    const int64_t* rows = whole_group(d.rows + first, d.count - first, padded[0]);
    const int64_t* cols = whole_group(d.cols + first, d.count - first, padded[1]);
    const int64_t* later = first + kAhead + kGroup <= d.count ? cols + kAhead : cols;
    Full<T> sums[kGroup];
    SPARSEFIX_UNROLL
    for (int k = 0; k < kGroup; ++k) {
      const T *x = d.x + rows[k] * d.x_stride, *y = d.y + cols[k] * d.y_stride;
      SPARSEFIX_UNROLL
      for (int c = 0; Prefetch && c < kWidth; c += 64 / sizeof(T)) {
        __builtin_prefetch(d.y + later[k] * d.y_stride + c);
      }
      sums[k] = opaque(read<Full<T>>(x) * read<Full<T>>(y));
      SPARSEFIX_UNROLL
      for (int c = kGroup; c < kWidth; c += kGroup) {
        sums[k] += read<Full<T>>(x + c) * read<Full<T>>(y + c);
      }
    }
    write(d.out + first, totals<T, false>(sums));
  }
}

template <class T, int Count = 8>
void dot_rows(const RowDots<T>& d) {
  if constexpr (Count == 0 || !std::is_floating_point_v<T>) {
    dot_any_rows<T>(d);
  } else if (d.width != Count * kLanes<T>) {
    dot_rows<T, Count / 2>(d);
  } else {
    d.prefetch ? dot_whole_rows<T, Count, true>(d) : dot_whole_rows<T, Count, false>(d);
  }
}

}  // namespace
}  // namespace sparsefix
