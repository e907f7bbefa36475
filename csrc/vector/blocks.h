// A row of dense blocks times a dense matrix. A part of body.h.
//
// The tiles of up to four result rows stay in registers, so each load of the dense matrix serves
// them all. A single column takes dot products along the blocks' rows instead.
#pragma once

#include "sddmm.h"
#include "spmm.h"

namespace sparsefix {
namespace {

constexpr int kStripRows = 4, kStripPacks = kVectorBytes == 64 ? 4 : 2;

// The result's rows from `top` on, in the tile that starts at column `left`.
template <class T, int N, int Rows, int Count>
__attribute__((noinline)) void multiply_strip(const BlockRow<T>& p, int64_t top, int64_t left) {
  const int64_t breadth = p.breadth, stride = p.stride, size = p.height * breadth;
  const int64_t last = std::min<int64_t>((Count - 1) * N, p.width - left - N);
  Tile<T, N, Count> sums[Rows]{};
  for (int64_t block = 0; block < p.count; ++block) {
    const T* values = p.values + block * size + top * breadth;
    const T* dense = p.dense + p.indices[block] * breadth * stride + left;
    for (const T* const end = values + breadth; values < end; ++values, dense += stride) {
      SPARSEFIX_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r].add_scaled(values[r * breadth], dense, last);
    }
  }
  T* const out = p.out + top * p.width + left;
  const int64_t width = p.width;
  SPARSEFIX_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r].store(out + r * width, last);
}

template <class T, int N, int Rows, int Count>
SPARSEFIX_INLINE void choose_strip(const BlockRow<T>& p, int64_t top, int64_t left, int64_t packs) {
  if constexpr (Rows > 1) {
    if (p.height - top < Rows) return choose_strip<T, N, Rows - 1, Count>(p, top, left, packs);
  }
  if constexpr (Count > 1) {
    if (packs < Count) return choose_strip<T, N, Rows, Count - 1>(p, top, left, packs);
  }
  multiply_strip<T, N, Rows, Count>(p, top, left);
}

template <class T, int N = kFullPack<T>>
void multiply_blocks_by_column(const BlockRow<T>& given) {
  if constexpr (N > 1) {
    if (given.breadth % N) return multiply_blocks_by_column<T, N / 2>(given);
  }
  using Sum = Pack<T, N>;
  const BlockRow<T> p = given;
  for (int64_t top = 0; top < p.height; top += kPairs) {
    int64_t starts[kPairs];  // of the rows in a block, the last one repeated
    for (int k = 0; k < kPairs; ++k) starts[k] = std::min(top + k, p.height - 1) * p.breadth;
    Sum sums[kPairs]{};
    for (int64_t block = 0; block < p.count; ++block) {
      const T* values = p.values + block * p.height * p.breadth;
      const T* dense = p.dense + p.indices[block] * p.breadth;
      for (int64_t c = 0; c < p.breadth; c += N) {
        SPARSEFIX_UNROLL
        for (int k = 0; k < kPairs; ++k) {
          add_products(sums[k], Sum::load(values + starts[k] + c), Sum::load(dense + c));
        }
      }
    }
    T totals[kPairs];
    write_totals(sums, totals);
    SPARSEFIX_UNROLL
    for (int k = 0; k < kPairs; ++k) {
      if (top + k < p.height) p.out[top + k] = totals[k];
    }
  }
}

template <class T, int N = kFullPack<T>>
void multiply_blocks(const BlockRow<T>& p) {
  if (p.width < N) {
    if constexpr (N > 2) return multiply_blocks<T, N / 2>(p);
    return multiply_blocks_by_column(p);
  }
  constexpr int kMost = N == kFullPack<T> ? kStripPacks : 2;
  for (int64_t left = 0; left < p.width; left += kMost * N) {
    const int64_t packs = (p.width - left + N - 1) / N, start = std::min(left, p.width - N);
    for (int64_t top = 0; top < p.height; top += kStripRows) {
      choose_strip<T, N, kStripRows, kMost>(p, top, start, packs);
    }
  }
}

}  // namespace
}  // namespace sparsefix
