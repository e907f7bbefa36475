// Copies a dense operand only as far as its strides make necessary.
#include "dense.h"

#include <cstring>
#include <numeric>

#include "../../vector/kernels.h"
#include "fork.h"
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

constexpr int64_t kTileRows = 64, kTileCols = 8;

// Copies in small tiles, so that a transposed source is read in whole cache lines too.
template <class T>
void copy_tiles(const T* from, int64_t row_step, int64_t col_step, int64_t rows, int64_t width,
                T* to) {
  for (int64_t top = 0; top < rows; top += kTileRows) {
    const int64_t bottom = std::min(rows, top + kTileRows);
    if constexpr (sizeof(T) == sizeof(float) || sizeof(T) == sizeof(double)) {
      using Real = std::conditional_t<sizeof(T) == sizeof(float), float, double>;
      if (row_step == 1 && width * sizeof(T) >= 64) {
        const TileKernel<Real>& kernel = vector_kernels().tiles;
        kernel.transpose({reinterpret_cast<const Real*>(from + top), col_step, width, bottom - top,
                          reinterpret_cast<Real*>(to + top * width), width, nullptr});
        continue;
      }
    }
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
    parallel_ranges(ceil_div(rows, kTileRows), items_per_task(1 << 15, kTileRows * width),
                    [&](int64_t begin, int64_t end) {
                      const int64_t first = begin * kTileRows,
                                    last = std::min(rows, end * kTileRows);
                      copy_tiles(from + first * row_step, row_step, col_step, last - first, width,
                                 to + first * width);
                    });
  });
  return out;
}

// Where element `column` of a flattened row lies, from the start of that row.
int64_t offset_in_row(Sizes sizes, Sizes strides, int64_t column) {
  int64_t offset = 0;
  for (size_t dim = sizes.size() - 1; dim > 1; column /= sizes[dim--]) {
    offset += column % sizes[dim] * strides[dim];
  }
  return sizes.size() > 1 ? offset + column * strides[1] : 0;
}

// A band of a few columns is read for many rows in turn, since in a transposed source those share
// cache lines and pages.
constexpr int64_t kBandCols = 16, kBandRows = 4096;

template <class T>
void pick_band(const T* from, int64_t row_step, const int64_t* offsets, int64_t columns,
               const int64_t* wanted, int64_t count, int64_t width, T* __restrict to) {
  for (int64_t k = 0; k < count; ++k, to += width) {
    if (wanted[k] < 0) {
      std::fill_n(to, columns, T{});
      continue;
    }
    const T* row = from + wanted[k] * row_step;
#pragma GCC unroll 4
    for (int64_t c = 0; c < columns; ++c) to[c] = row[offsets[c]];
  }
}

}  // namespace

bool worth_picking(const Tensor& source, int64_t count) {
  if (has_contiguous_rows(source) || source.stride(0) == 0) return false;
  // Picking an element costs several times what copying it does, once a band outgrows the cache.
  const int64_t rows = source.size(0);
  return count < rows / (rows <= 4 * kBandRows ? 2 : 4);
}

Tensor picked_rows(const Tensor& source, const int64_t* wanted, int64_t count) {
  Tensor out = new_values(source, count);
  const Sizes sizes = source.sizes(), strides = source.strides();
  const int64_t width = entry_width(source), bands = ceil_div(width, kBandCols);
  // Where a row's elements are closer than its neighbours are, a few rows are finished at a time.
  const bool along_rows = width > 1 && strides.back() > 0 && strides.back() < strides[0];
  const int64_t height = std::min(count, along_rows ? 32 : kBandRows);
  if (height == 0) return out;
  dispatch_size(source, [&](auto tag) {
    using T = decltype(tag);
    const T* from = data<T>(source);
    T* to = mutable_data<T>(out);
    const int64_t grain = items_per_task(1 << 14, height * kBandCols);
    parallel_ranges(ceil_div(count, height) * bands, grain, [&](int64_t first, int64_t last) {
      for (int64_t tile = first; tile < last; ++tile) {
        const int64_t top = tile / bands * height, left = tile % bands * kBandCols;
        const int64_t columns = std::min(kBandCols, width - left);
        int64_t offsets[kBandCols];
        for (int64_t c = 0; c < columns; ++c) offsets[c] = offset_in_row(sizes, strides, left + c);
        pick_band(from, strides[0], offsets, columns, wanted + top, std::min(height, count - top),
                  width, to + top * width + left);
      }
    });
  });
  return out;
}

Buffer<int64_t> counting(int64_t count) {
  Buffer<int64_t> numbers(count);
  std::iota(numbers.get(), numbers.get() + count, int64_t{0});
  return numbers;
}

Tensor duplicate(const Tensor& source) {
  const int64_t rows = source.size(0);
  if (!source.is_contiguous()) {
    // Torch copies many elements faster, but its dispatch costs more than a few do.
    const bool here = source.numel() <= 1024 || pool_may_be_dead();
    return here ? picked_rows(source, counting(rows).get(), rows) : packed(source);
  }
  Tensor out = new_tensor(source, source.sizes());
  const char* from = data<char>(source);
  char* to = mutable_data<char>(out);
  parallel_ranges(out.numel() * element_bytes(out), 1 << 18, [=](int64_t begin, int64_t end) {
    std::memcpy(to + begin, from + begin, end - begin);
  });
  return out;
}

DenseRows::DenseRows(const Tensor& source)
    : tensor(source), width(entry_width(source)), stride(source.stride(0)) {
  if (source.numel() == 0) stride = 0;
  if (source.numel() == 0 || has_contiguous_rows(source)) return;
  const int64_t rows = stride == 0 ? 1 : source.size(0);
  tensor = source.dim() == 2 ? copy_matrix(source, rows)
                             : compact(torch::stable::narrow(tensor, 0, 0, rows));
  stride = stride == 0 ? 0 : width;
}

}  // namespace sparsefix
