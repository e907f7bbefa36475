// _spmm_gradients: both gradients of A @ dense in one pass over the rows of M = A^T.
//
// The gradient of `dense` is M @ grad, and that of entry (j, i) of M is dense[j] . grad[i]. One
// load of row i of `grad` serves both. The results are those of _sddmm and _spmm, bit for bit, and
// those two serve the operands that one pass does not suit.
//
// M is the given matrix. With `transpose` it is that matrix's transpose, which is built here.
#include "../support/primitives.h"
#include "../support/product.h"

namespace sparsefix {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

template <class T, class I>
const GradientKernel<T, I>& kernel() {
  return vector_kernels().gradients;
}

// `a` is compressed and canonical.
Pair in_one_pass(const Sparse& a, const Tensor& grad_in, const Tensor& dense_in) {
  const DenseRows grad(grad_in), dense(dense_in);
  const Tensor dots = new_tensor(a.values, {a.pattern.count});
  const Tensor out = new_tensor(a.values, {a.pattern.rows(), grad.width});
  dispatch_over<float, double>(a.values, [&](auto tag) {
    using T = decltype(tag);
    a.pattern.with_rows([&](const auto& matrix) {
      using I = IndexOf<std::decay_t<decltype(matrix)>>;
      RowProduct<T, I> product = product_of<T>(matrix, a.values, grad);
      product.out = mutable_data<T>(out), product.checked = matrix.count;
      const T* const others = data<T>(dense.tensor);
      T* const to = mutable_data<T>(dots);
      parallel_rows(matrix, product_grain(matrix, grad.width * sizeof(T)),
                    [&](int64_t first, int64_t last) {
                      kernel<T, I>().multiply(product, first, last, others, dense.stride, to);
                    });
    });
  });
  return {dots, out};
}

// With few entries, the separate kernels touch only the dense rows in use.
bool suits(const Entries& pattern, const Tensor& grad) {
  const int64_t bytes = grad.size(1) * element_bytes(grad), vector = vector_kernels().vector_bytes;
  const bool has_kernel = (bytes & (bytes - 1)) == 0 && vector <= bytes && bytes <= 8 * vector;
  const int64_t longest = std::max(pattern.rows(), pattern.cols());
  return has_kernel && longest < 2 * pattern.count && pattern.count < (int64_t{1} << 30);
}

Pair spmm_gradients(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                    Tensor grad, Tensor dense, bool transpose, int64_t facts) {
  const Entries pattern(pointers, indices, shape, facts);
  const Tensor &x = transpose ? grad : dense, &y = transpose ? dense : grad;
  operands::spmm(pattern, values, grad, transpose);
  operands::sddmm(pattern, x, y);
  if (!((transpose || pattern.compressed()) && suits(pattern, grad) && is_canonical(pattern))) {
    return {sddmm(pointers, indices, shape, x, y, facts),
            spmm(pointers, indices, shape, values, grad, transpose, facts)};
  }
  if (!transpose) return in_one_pass({pattern, compact(values)}, grad, dense);
  const Buffer<int32_t> places(pattern.count);
  const Entries known = pattern.canonical_like(pointers, indices);
  const auto [dots, out] = in_one_pass(transposed(known, values, places.get()), grad, dense);
  const Tensor in_order = new_tensor(dots, {pattern.count});
  dispatch_over<float, double>(dots, [&, &dots = dots](auto tag) {
    using T = decltype(tag);
    parallel_ranges(pattern.count, kGrain,
                    [from = data<T>(dots), to = mutable_data<T>(in_order), at = places.get()](
                        int64_t begin, int64_t end) {
                      for (int64_t e = begin; e < end; ++e) to[e] = from[at[e]];
                    });
  });
  return {in_order, out};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_spmm_gradients", TORCH_BOX(&spmm_gradients));
}

}  // namespace sparsefix
