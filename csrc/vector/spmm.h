// Rows of a sparse matrix times a dense one. A part of body.h.
//
// A tile of a result row stays in registers while the row's entries stream past. The last pack of a
// tile may overlap the one before it, and narrow rows take narrower packs, so no width needs a mask
// or a scalar remainder. A long row is summed in blocks, and the blocks in double.
#pragma once

#include "pack.h"

namespace sparsefix {
namespace {

constexpr int kTileRegisters = 8;
constexpr int64_t kSumBlock = 128;
constexpr int64_t kRowsAhead = 8;       // of the result
constexpr int64_t kPrefetchLines = 48;  // cache lines between a prefetch and its use

template <class T, int N, int Count>
struct Tile {
  Pack<T, N> packs[Count];

  SPARSEFIX_INLINE void add_scaled(Compute<T> scale, const T* row, int64_t last) {
    SPARSEFIX_UNROLL
    for (int k = 0; k < Count; ++k) packs[k].add_scaled(scale, row + offset(k, last));
  }
  SPARSEFIX_INLINE void add(const Tile& other) {
    SPARSEFIX_UNROLL
    for (int k = 0; k < Count; ++k) add_pack(packs[k], other.packs[k]);
  }
  SPARSEFIX_INLINE void store(T* row, int64_t last) const {
    SPARSEFIX_UNROLL
    for (int k = 0; k < Count; ++k) packs[k].store(row + offset(k, last));
  }
  static SPARSEFIX_INLINE void prefetch(const T* row, int64_t last) {
    SPARSEFIX_UNROLL
    for (int k = 0; k < Count * N; k += 64 / sizeof(T)) __builtin_prefetch(row + k);
    if (Count > 1) __builtin_prefetch(row + last + N - 1);
  }
  // `last` is where the last pack starts.
  static SPARSEFIX_INLINE int64_t offset(int k, int64_t last) {
    return k > 0 && k == Count - 1 ? last : k * N;
  }
};

// A visitor sees each row of the matrix, the dense row of each of its entries, and the end of each
// block of at most kSumBlock entries. This one does nothing with them.
struct NoVisitor {
  SPARSEFIX_INLINE void start_row(int64_t) {}
  SPARSEFIX_INLINE void visit(int64_t, const void*) {}
  SPARSEFIX_INLINE void end_block(int64_t) {}
};

// The sum over the entries [e, end). With `ahead`, it prefetches for the entry that many further
// on.
template <class T, class I, int N, int Count, class Visitor = NoVisitor>
SPARSEFIX_INLINE Tile<T, N, Count> sum_entries(const I* indices, const T* values, const T* dense,
                                               int64_t stride, int64_t last, int64_t e, int64_t end,
                                               int64_t ahead, Visitor&& visitor = {}) {
  using Sum = Tile<T, N, Count>;
  constexpr int kRegisters = Count * Pack<T, N>::kParts;
  constexpr int kChains = kRegisters == 1 ? 4 : kRegisters == 2 ? 2 : 1;  // hide an add's latency
  Sum sum{};
  if (kChains > 1 && end - e >= 8) {
    Sum chains[kChains]{};
    for (; e + 4 <= end; e += 4) {
      SPARSEFIX_UNROLL
      for (int k = 0; k < 4; ++k) {
        if (ahead) Sum::prefetch(dense + indices[e + k + ahead] * stride, last);
        chains[k % kChains].add_scaled(factor(values + e + k), dense + indices[e + k] * stride,
                                       last);
        visitor.visit(e + k, dense + indices[e + k] * stride);
      }
    }
    SPARSEFIX_UNROLL
    for (int k = 1; k < kChains; ++k) chains[0].add(chains[k]);
    sum = chains[0];
  }
  for (; e < end; ++e) {
    if (ahead) Sum::prefetch(dense + indices[e + ahead] * stride, last);
    sum.add_scaled(factor(values + e), dense + indices[e] * stride, last);
    visitor.visit(e, dense + indices[e] * stride);
  }
  visitor.end_block(end);
  return sum;
}

template <class T, class I, int N, int Count, class Visitor>
__attribute__((noinline)) void multiply_long_row(const RowProduct<T, I>& p, int64_t row,
                                                 int64_t left, int64_t last, int64_t ahead,
                                                 Visitor visitor) {
  using Sum = Tile<T, N, Count>;
  using Lane = typename Pack<T, N>::Lane;
  constexpr int kLanes = sizeof(Sum) / sizeof(Lane);
  double totals[kLanes] = {};
  Lane lanes[kLanes];
  for (int64_t e = p.pointers[row], end = p.pointers[row + 1]; e < end; e += kSumBlock) {
    write(lanes, sum_entries<T, I, N, Count>(p.indices, p.values, p.dense + left, p.stride, last, e,
                                             std::min(end, e + kSumBlock), ahead, visitor));
    for (int k = 0; k < kLanes; ++k) totals[k] += lanes[k];
  }
  for (int k = 0; k < kLanes; ++k) lanes[k] = static_cast<Lane>(totals[k]);
  read<Sum>(lanes).store(p.out + row * p.width + left, last);
}

// The tile that starts at column `left`, in the rows [first, stop).
template <class T, class I, int N, int Count, class Visitor = NoVisitor>
__attribute__((noinline)) void multiply_tile(const RowProduct<T, I>& p, int64_t first, int64_t stop,
                                             int64_t left, const Visitor& given = {}) {
  Visitor visitor = given;
  const I *pointers = p.pointers, *indices = p.indices;
  const T *values = p.values, *dense = p.dense + left;
  const int64_t stride = p.stride, width = p.width;
  const int64_t last = std::min<int64_t>((Count - 1) * N, width - left - N);
  constexpr int64_t kAhead =
      std::min<int64_t>(24, kPrefetchLines / ((Count * N * sizeof(T) + 63) / 64));
  const int64_t prefetch_end = N > 1 && p.prefetch ? p.checked - kAhead : -1;
  T* out = p.out + first * width + left;
  for (int64_t row = first; row < stop; ++row, out += width) {
    const int64_t begin = pointers[row], end = pointers[row + 1];
    const int64_t ahead = N > 1 && end <= prefetch_end ? kAhead : 0;
    if (ahead && row + kRowsAhead < stop)
      Tile<T, N, Count>::prefetch(out + kRowsAhead * width, last);
    visitor.start_row(row);
    if constexpr (!std::is_same_v<T, bool>) {
      if (__builtin_expect(end - begin > kSumBlock, 0)) {
        multiply_long_row<T, I, N, Count>(p, row, left, last, ahead, visitor);
        continue;
      }
    }
    sum_entries<T, I, N, Count>(indices, values, dense, stride, last, begin, end, ahead, visitor)
        .store(out, last);
  }
}

template <class T, class I, int N, int Count>
void multiply_packs(const RowProduct<T, I>& p, int64_t first, int64_t stop, int64_t left,
                    int64_t count) {
  if constexpr (Count > 1) {
    if (count < Count) return multiply_packs<T, I, N, Count - 1>(p, first, stop, left, count);
  }
  multiply_tile<T, I, N, Count>(p, first, stop, left);
}

// A single real column is for spmv.h.
template <class T, class I, int N = kFullPack<T>>
void multiply_rows(const RowProduct<T, I>& p, int64_t first, int64_t stop) {
  if constexpr (N > (is_real_float<T> ? 2 : 1)) {
    if (p.width < N) return multiply_rows<T, I, N / 2>(p, first, stop);
  }
  constexpr int kMost = N == kFullPack<T> ? kTileRegisters / Pack<T, N>::kParts : N > 1 ? 2 : 1;
  const int64_t packs = (p.width + N - 1) / N;
  for (int64_t done = 0, tiles = (packs + kMost - 1) / kMost; tiles > 0; --tiles) {
    const int64_t count = (packs - done) / tiles;
    multiply_packs<T, I, N, kMost>(p, first, stop, done * N, count);
    done += count;
  }
}

}  // namespace
}  // namespace sparsefix
