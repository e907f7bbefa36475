// Copies a dense operand only as far as its strides make necessary.
#include "dense.h"

#include "buffers.h"
#include "parallel.h"

namespace sparsefix {
namespace {

bool has_contiguous_rows(const Tensor& tensor) {
  int64_t step = 1;
  for (int64_t dim = tensor.dim() - 1; dim > 0; --dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != step) return false;
    step *= tensor.size(dim);
  }
  return true;
}

// Copies in small tiles, so that a transposed source is read in whole cache lines too.
template <class T>
void copy_tiles(const T* from, int64_t row_step, int64_t col_step, int64_t rows, int64_t width,
                T* to) {
  constexpr int64_t kTileRows = 64, kTileCols = 8;
  for (int64_t top = 0; top < rows; top += kTileRows) {
    const int64_t bottom = std::min(rows, top + kTileRows);
    int64_t left = 0;
    for (; left + kTileCols <= width; left += kTileCols) {
      for (int64_t row = top; row < bottom; ++row) {
        const T* source = from + row * row_step + left * col_step;
        T line[kTileCols];
        for (int64_t k = 0; k < kTileCols; ++k) line[k] = source[k * col_step];
        std::copy_n(line, kTileCols, to + row * width + left);
      }
    }
    for (; left < width; ++left) {
      for (int64_t row = top; row < bottom; ++row) {
        to[row * width + left] = from[row * row_step + left * col_step];
      }
    }
  }
}

Tensor copy_matrix(const Tensor& matrix, int64_t rows) {
  const int64_t width = matrix.size(1), row_step = matrix.stride(0), col_step = matrix.stride(1);
  Tensor out = new_tensor(matrix, {rows, width});
  dispatch_size(matrix, [&](auto tag) {
    using T = decltype(tag);
    const T* from = data<T>(matrix);
    T* to = mutable_data<T>(out);
    const int64_t grain = std::max<int64_t>(64, items_per_task(1 << 15, width));
    parallel_ranges(rows, grain, [&](int64_t first, int64_t last) {
      copy_tiles(from + first * row_step, row_step, col_step, last - first, width,
                 to + first * width);
    });
  });
  return out;
}

}  // namespace

DenseRows::DenseRows(const Tensor& source)
    : tensor(source), width(entry_width(source)), stride(source.stride(0)) {
  if (source.numel() == 0) stride = 0;
  if (source.numel() == 0 || has_contiguous_rows(source)) return;
  const int64_t rows = stride == 0 ? 1 : source.size(0);
  tensor = source.dim() == 2 ? copy_matrix(source, rows)
                             : packed(torch::stable::narrow(tensor, 0, 0, rows));
  stride = stride == 0 ? 0 : width;
}

}  // namespace sparsefix
