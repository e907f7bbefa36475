// A chunk of a plan (see plan.h) times one real column. A part of body.h.
//
// Rows of one length follow each other, so their loop has no branch to mispredict and no mask. A
// row is read in pieces of 16 bytes, which stand for the parts of one vector. So it is summed with
// the roundings of spmv.h in the same order, and a plan never changes a result.
#pragma once

#include "spmv.h"

namespace sparsefix {
namespace {

constexpr int kPieces = kVectorBytes / 16;

template <class T>
constexpr int kPieceLanes = 16 / sizeof(T);

template <class T>
using Piece = Vector<T, kPieceLanes<T>>;

// The products of the first Count entries, and zeros in the other lanes.
template <class T, class Column, int Count>
SPARSEFIX_INLINE Piece<T> piece_products(const uint16_t* columns, const T* values, const T* dense) {
  Piece<T> scales{}, x{};
  SPARSEFIX_UNROLL
  for (int k = 0; k < Count; ++k) {
    x[k] = dense[read<Column>(columns + k * (sizeof(Column) / 2))];
    if (Count < kPieceLanes<T>) scales[k] = values[k];
  }
  return opaque((Count < kPieceLanes<T> ? scales : read<Piece<T>>(values)) * x);
}

template <class T, class Column, int Count, int At = 0>
SPARSEFIX_INLINE void add_pieces(Piece<T>* sums, const uint16_t* columns, const T* values,
                                 const T* dense) {
  if constexpr (Count > 0) {
    constexpr int kStride = kPieceLanes<T>, kTaken = std::min(Count, kStride);
    sums[At] += piece_products<T, Column, kTaken>(columns, values, dense);
    add_pieces<T, Column, Count - kTaken, At + 1>(sums, columns + kStride * (sizeof(Column) / 2),
                                                  values + kStride, dense);
  }
}

// Where a chunk reads and writes. `ahead` runs through the next chunk's values, to prefetch them.
template <class T>
struct ChunkArrays {
  const T *values, *dense, *ahead;
  T* out;
};

// Sums `rows` rows of `vectors` vectors and Rest more entries. Only Long rows have such vectors.
template <class T, class Column, int Rest, bool Long>
void sum_alike(const uint16_t* words, int64_t rows, int64_t vectors, const ChunkArrays<T>& arrays) {
  constexpr int kWords = sizeof(Column) / 2;
  const T *const dense = arrays.dense, *const first = arrays.values, *ahead = arrays.ahead;
  T* const out = arrays.out;
  for (; rows > 0; --rows, words += Rest * kWords, ahead += Rest) {
    const int64_t row = words[0];
    const T* values = first + words[1];
    words += 2;
    Piece<T> sums[kPieces];
    SPARSEFIX_UNROLL
    for (int k = 0; k < kPieces; ++k) sums[k] = -Piece<T>{};
#pragma GCC unroll 1
    for (int64_t left = vectors; Long && left > 0; --left) {
      __builtin_prefetch(ahead, 0, 2);
      add_pieces<T, Column, kLanes<T>>(sums, words, values, dense);
      words += kLanes<T> * kWords, values += kLanes<T>, ahead += kLanes<T>;
    }
    __builtin_prefetch(ahead, 0, 2);
    add_pieces<T, Column, Rest>(sums, words, values, dense);
    if constexpr (kPieces == 4) sums[0] += sums[2], sums[1] += sums[3];
    if constexpr (kPieces >= 2) sums[0] += sums[1];
    const T total = sum_lanes<T, kPieceLanes<T>>(sums[0]);
    // The lanes that spmv.h pads with turn a sum of -0 into 0.
    out[row] = Rest % kPieceLanes<T> == 0 && (Rest > 0 || !Long) ? total + T{0} : total;
  }
}

template <class T, class Column, int... Rest>
void multiply_groups(const RowProduct<T, int32_t>& p, const PlannedChunk& chunk,
                     const uint16_t* stream, std::integer_sequence<int, Rest...>) {
  using Sum = void (*)(const uint16_t*, int64_t, int64_t, const ChunkArrays<T>&);
  static constexpr Sum kSums[2][kLanes<T>] = {{sum_alike<T, Column, Rest, false>...},
                                              {sum_alike<T, Column, Rest, true>...}};
  ChunkArrays<T> arrays{p.values + p.pointers[chunk.first_row], p.dense + chunk.least_column,
                        p.values + p.pointers[chunk.last_row], p.out + chunk.first_row};
  for (const uint16_t *words = stream + chunk.begin, *end = stream + chunk.end; words < end;) {
    const int64_t length = words[0], rows = words[1], vectors = length / kLanes<T>;
    const int64_t pitch = planned_row_words(length, chunk.wide);
    words += 2;
    if (length <= kRowBlock<T>) {
      kSums[vectors > 0][length % kLanes<T>](words, rows, vectors, arrays);
    } else {
      for (int64_t k = 0; k < rows; ++k) {
        const int64_t row = chunk.first_row + words[k * pitch];
        multiply_column(p, row, row + 1);
      }
    }
    words += rows * pitch, arrays.ahead += rows * length;
  }
}

template <class T>
void multiply_planned(const RowProduct<T, int32_t>& p, const PlannedChunk& chunk,
                      const uint16_t* stream) {
  if (chunk.wide) return multiply_groups<T, uint32_t>(p, chunk, stream, LaneList<T>{});
  multiply_groups<T, uint16_t>(p, chunk, stream, LaneList<T>{});
}

}  // namespace
}  // namespace sparsefix
