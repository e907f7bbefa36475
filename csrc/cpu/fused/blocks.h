// A canonical matrix of dense blocks, and the product of its rows with a dense one.
#pragma once

#include "../../vector/kernels.h"
#include "../support/entries.h"

namespace sparsefix {

template <class T, class I>
struct Blocks {
  Rows<I> matrix;
  const T* values;
  int64_t height, breadth;

  // The terms of a sum that are added in T, before it moves to double.
  static constexpr int64_t kTerms = 256;

  // The rows of blocks [first, last) times `dense`, into `out`, which starts with the first.
  // A single column must have a stride of 1.
  void multiply(int64_t first, int64_t last, const T* dense, int64_t stride, int64_t width,
                T* out) const {
    const TileKernel<T>& kernel = vector_kernels().tiles;
    const int64_t most = items_per_task(kTerms, breadth), size = height * width;
    int64_t indices[kTerms];
    Buffer<double> totals;
    const auto run = [&](int64_t begin, int64_t end) {
      for (int64_t e = begin; e < end; ++e) indices[e - begin] = matrix.indices[e];
      kernel.multiply({indices, end - begin, values + begin * height * breadth, height, breadth,
                       dense, stride, width, out});
    };
    for (int64_t row = first; row < last; ++row, out += size) {
      const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
      if (end - begin <= most) {
        run(begin, end);
        continue;
      }
      if (!totals.get()) totals = Buffer<double>(size);
      std::fill_n(totals.get(), size, 0);
      for (int64_t e = begin; e < end; e += most) {
        run(e, std::min(end, e + most));
        vectorized([=, sums = totals.get()] {
          for (int64_t k = 0; k < size; ++k) sums[k] += out[k];
        });
      }
      vectorized([=, sums = totals.get()] { std::copy_n(sums, size, out); });
    }
  }
};

// Requires blocks that are not empty, and returns the rows that a dense factor must have.
inline int64_t require_blocks(const Pattern& pattern, const Tensor& values) {
  require(pattern.compressed() && values.dim() == 3 && entry_width(values) > 0,
          "expected a compressed matrix with a block for each entry");
  require_values(pattern, values);
  return pattern.cols() * values.size(2);
}

}  // namespace sparsefix
