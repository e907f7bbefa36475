// Transposes a dense matrix in squares that stay in registers. A part of body.h.
#pragma once

#include "lanes.h"

namespace sparsefix {
namespace {

template <class T>
void transpose_tile(const Transposition<T>& given) {
  constexpr int kSide = kLanes<T>;
  const Transposition<T> t = given;
  const int64_t rows = t.rows & -kSide, cols = t.cols & -kSide;
  for (int64_t left = 0; left < cols; left += kSide) {
    for (int64_t top = 0; top < rows; top += kSide) {
      const T* from = t.from + top * t.from_stride + left;
      T* to = t.to + left * t.to_stride + top;
      Full<T> square[kSide];
      SPARSEFIX_UNROLL
      for (int k = 0; k < kSide; ++k) square[k] = read<Full<T>>(from + k * t.from_stride);
      transpose_square<T>(square);
      if (t.addends) {
        SPARSEFIX_UNROLL
        for (int k = 0; k < kSide; ++k) square[k] += read<Full<T>>(t.addends + top);
      }
      SPARSEFIX_UNROLL
      for (int k = 0; k < kSide; ++k) write(to + k * t.to_stride, square[k]);
    }
  }
  for (int64_t c = rows < t.rows ? 0 : cols; c < t.cols; ++c) {
    for (int64_t r = c < cols ? rows : 0; r < t.rows; ++r) {
      const T element = read<T>(t.from + r * t.from_stride + c);
      write(t.to + c * t.to_stride + r, t.addends ? element + t.addends[r] : element);
    }
  }
}

}  // namespace
}  // namespace sparsefix
