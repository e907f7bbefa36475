// _spmm_add: out += alpha * A @ dense, or A^T @ dense, in the rows that have entries.
#include "dense.h"
#include "primitives.h"

namespace sparsefix {
namespace {

void spmm_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
              Tensor dense, bool transpose, double alpha, int64_t facts) {
  const Entries given(pointers, indices, std::move(shape), facts);
  operands::spmm_add(out, given, values, dense, transpose);
  const int dim = transpose ? 1 : 0;
  const Tensor pairs = new_tensor(indices, {2, given.count}, dtype_code<int64_t>());
  for (int axis = 0; axis < 2; ++axis) {
    int64_t* to = mutable_data<int64_t>(pairs) + axis * given.count;
    const int64_t* from = given.coordinate(axis ^ dim, 0, given.count, to);
    if (from != to) std::copy_n(from, given.count, to);
  }
  const Sparse a =
      coalesced(Entries(std::nullopt, pairs, {given.shape[dim], given.shape[1 - dim]}), values);
  const int64_t *rows = a.pattern.axis(0), *cols = a.pattern.axis(1), count = a.pattern.count;
  const int64_t width = dense.size(1), down = dense.stride(0), across = dense.stride(1);
  const int64_t out_down = out.stride(0), out_across = out.stride(1);
  std::vector<int64_t> starts;
  for (int64_t e = 0; e < count; ++e) {
    if (e == 0 || rows[e] != rows[e - 1]) starts.push_back(e);
  }
  const auto touched = static_cast<int64_t>(starts.size());
  starts.push_back(count);
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    using W = Wide<T>;
    require(is_real_float<T> || alpha == 1, "alpha must be 1 for this dtype");
    const T *scales = data<T>(a.values), *x = data<T>(dense);
    T* target = mutable_data<T>(out);
    const Buffer<W> sums(touched * width);
    std::fill_n(sums.get(), touched * width, W{});
    for (int64_t k = 0; k < touched; ++k) {
      W* sum = sums.get() + k * width;
      for (int64_t e = starts[k]; e < starts[k + 1]; ++e) {
        for (int64_t c = 0; c < width; ++c)
          sum[c] = add_product(sum[c], scales[e], x[cols[e] * down + c * across]);
      }
    }
    for (int64_t k = 0; k < touched; ++k) {
      for (int64_t c = 0; c < width; ++c) {
        T& to = target[rows[starts[k]] * out_down + c * out_across];
        to = convert<T>(add_scaled(convert<W>(to), sums[k * width + c], alpha));
      }
    }
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spmm_add", TORCH_BOX(&spmm_add)); }

}  // namespace sparsefix
