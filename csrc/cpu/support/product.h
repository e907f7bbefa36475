// Rows of a compressed matrix times a dense one: the step that all such products share.
#pragma once

#include "../../vector/kernels.h"
#include "dense.h"
#include "primitives.h"

namespace sparsefix {

// Sums and products that wrap are the same with or without a sign.
template <class T>
using Multiplied = std::conditional_t<std::is_same_v<T, int8_t>, uint8_t, T>;

// The whole product, with no entry checked yet and no destination.
template <class T, class I>
RowProduct<T, I> product_of(const Rows<I>& matrix, const Tensor& values, const DenseRows& dense) {
  return {matrix.pointers,
          matrix.indices,
          data<T>(values),
          matrix.cols,
          0,
          data<T>(dense.tensor),
          dense.stride,
          dense.width,
          nullptr,
          worth_prefetching(matrix.cols, dense.stride, sizeof(T))};
}

// The entries and rows in one task, for dense rows of this many bytes. A small product is worth
// sharing too, in tasks down to a quarter of the usual size.
template <class I>
int64_t product_grain(const Rows<I>& matrix, int64_t row_bytes) {
  const int64_t grain = std::max<int64_t>(256, (1 << 20) / (row_bytes + 64));
  return std::clamp((matrix.count + matrix.rows) / 4 + 1, grain / 4, grain);
}

// The rows [first, last) of the product, each summed in the type of `sums` in the place it goes to.
template <class Sum, class T, class I>
void multiply_plainly(const RowProduct<T, I>& product, int64_t first, int64_t last, Sum* sums) {
  vectorized([=, p = product] {
    for (int64_t row = first; row < last; ++row) {
      const int64_t begin = p.pointers[row], end = p.pointers[row + 1];
      Sum* __restrict out = sums + row * p.width;
      std::fill_n(out, p.width, Sum{});
      for (int64_t e = begin; e < end; ++e) {
        const T scale = p.values[e];
        const T* __restrict x = p.dense + p.indices[e] * p.stride;
        for (int64_t c = 0; c < p.width; ++c) out[c] = add_product(out[c], scale, x[c]);
      }
    }
  });
}

// Multiplies the rows [first, last), which are canonical.
template <class T, class I>
void multiply_rows(const RowProduct<T, I>& product, int64_t first, int64_t last) {
  const VectorKernels& kernels = vector_kernels();
  if constexpr (is_real_float<T>) {
    const ColumnKernel<T, I>& column = kernels.columns;
    if (product.width == 1) return column.multiply(product, first, last);
  }
  if constexpr (has_vector_product<T>) {
    static_cast<const ProductKernel<T, I>&>(kernels.products).multiply(product, first, last);
  } else {
    multiply_plainly(product, first, last, product.out);
  }
}

// A canonical matrix and its dense operand, whose rows are picked if `pick` is true.
struct Factors {
  Factors(const Rows<int64_t>& given, const Tensor& source, bool pick)
      : matrix(given), dense(pick ? picked_rows(source, given.indices, given.count) : source) {
    if (!pick) return;
    numbers_ = counting(given.count);
    matrix.indices = numbers_.get();
    matrix.cols = given.count;
  }

  Rows<int64_t> matrix;
  DenseRows dense;

 private:
  Buffer<int64_t> numbers_;
};

// transpose.cpp. As `grouped_by` the columns, with int32 indices. Entry e goes to places[e].
Sparse transposed(const Entries& pattern, const Tensor& values, int32_t* places);

// The primitives that other product kernels run.
Tensor sddmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor x, Tensor y,
             int64_t facts);
Tensor spmm_extreme(Tensor pointers, Tensor indices, Shape shape, Tensor values, Tensor dense,
                    bool minimum, bool positions, int64_t facts);
std::tuple<Tensor, Tensor, Tensor> spgemm(Tensor a_pointers, Tensor a_indices, Shape a_shape,
                                          Tensor a_values, Tensor b_pointers, Tensor b_indices,
                                          Shape b_shape, Tensor b_values, int64_t a_facts,
                                          int64_t b_facts);

}  // namespace sparsefix
