// out[r] += alpha * (row r of the product), for the rows that hold an entry:
// O(entries * width), and O(rows) more for a compressed matrix.
//
// The product goes to scratch first, unrounded. So `out` may share memory with any operand, and the
// only kernel that writes to it is queued after everything that can fail.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

// Row r of the product goes to targets[r], or else to r, unless `pointers` say that it is empty.
template <class T>
void add_rows(const Device& device, const Tensor& product, Indices pointers, Indices targets,
              double alpha, const Tensor& destination) {
  const int64_t width = product.size(1);
  const int64_t down = destination.stride(0), across = destination.stride(1);
  const Compute<T>* sums = data<Compute<T>>(product);
  T* out = mutable_data<T>(destination);
  for_each(device, product.numel(), [=] __device__(int64_t i) {
    const int64_t row = i / width;
    if (pointers[row] == pointers[row + 1]) return;
    T& target = out[(targets.first ? targets[row] : row) * down + (i - row * width) * across];
    target = convert<T>(add_scaled(convert<Compute<T>>(target), sums[i], alpha));
  });
}

void spmm_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
              Tensor dense, bool transpose, double alpha, int64_t facts) {
  const Pattern matrix(pointers, indices, shape, facts);
  operands::spmm_add(out, matrix, values, dense, transpose);
  const Device device(out);
  dispatch_value(out, [&](auto zero) {
    using T = decltype(zero);
    require(is_real_float<T> || alpha == 1, "alpha must be 1 for this dtype");
    if (out.numel() == 0 || matrix.count == 0) return verify(device, matrix, Order::any);
    const bool few = matrix.count < out.size(0) / 2;
    const Arranged arranged = arrange(device, matrix, values, transpose, few);
    const Tensor product =
        device.array({arranged.rows.rows, out.size(1)}, dtype_code<Compute<T>>());
    multiply_rows(device, arranged.rows, arranged.values, dense, product);
    const Tensor offsets =
        overlap(out, arranged.pointers) ? copy_of(device, arranged.pointers) : arranged.pointers;
    const Indices targets = arranged.targets ? reader(*arranged.targets) : Indices{};
    add_rows<T>(device, product, reader(offsets), targets, alpha, out);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_spmm_add", TORCH_BOX(&spmm_add)); }

}  // namespace sparsefix::gpu
