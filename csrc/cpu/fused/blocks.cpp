// _block_product: out = A @ dense for a matrix of dense blocks, in float or double. Each row of
// blocks is summed by one thread, in time proportional to its elements times the width.
#include "blocks.h"

#include "../support/primitives.h"

namespace sparsefix {
namespace {

Tensor block_product(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                     Tensor dense_in, int64_t facts) {
  const Entries given(pointers, indices, std::move(shape), facts);
  require_dense(dense_in, require_blocks(given, values));
  require_alike(values, dense_in);
  const Sparse a = canonical(given, values);
  const int64_t height = values.size(1), breadth = values.size(2), width = dense_in.size(1);
  const DenseRows dense(width == 1 ? compact(dense_in) : dense_in);
  Tensor out = new_tensor(values, {given.rows() * height, width});
  if (width == 0) return out;
  dispatch_over<float, double>(values, [&](auto tag) {
    using T = decltype(tag);
    const T* x = data<T>(dense.tensor);
    T* to = mutable_data<T>(out);
    a.pattern.with_rows([&](const auto& matrix) {
      using I = IndexOf<std::decay_t<decltype(matrix)>>;
      const Blocks<T, I> blocks{matrix, data<T>(a.values), height, breadth};
      const int64_t grain = items_per_task(1 << 19, height * breadth * width + 256);
      parallel_rows(matrix, grain, [&](int64_t first, int64_t last) {
        blocks.multiply(first, last, x, dense.stride, width, to + first * height * width);
      });
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_block_product", TORCH_BOX(&block_product));
}

}  // namespace sparsefix
