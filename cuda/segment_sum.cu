// out[s] = the sum of values[order[e]] over segment s, accumulated wide and rounded once.
// O(entries * width). It is a product with a matrix of ones, so a long run is split like a long
// row.

#include "reduce_rows.cuh"

namespace sparsefix::gpu {
namespace {

template <class T>
struct Sum : Summing<T> {
  using Partial = Wide<T>;
  struct Unit {};
  static constexpr bool kTuned = false;

  __device__ Unit factor(int64_t) const { return {}; }
  __device__ Partial step(Partial sum, Unit, T input, int64_t) const {
    return add(sum, convert<Partial>(input));
  }
};

Tensor segment_sum(Tensor values, Tensor order, Tensor offsets) {
  operands::segment_sum(values, order, offsets);
  const Pattern runs(offsets, order, {offsets.numel() - 1, values.size(0)});
  const Device device(values);
  const Tensor out = sum_rows(device, rows_view(runs), values);
  if (out.numel() == 0) verify(device, runs, Order::any);
  return out;
}

}  // namespace

Tensor sum_rows(const Device& device, const Rows& runs, const Tensor& values) {
  const Tensor out = device.array(with_tail({runs.rows}, values), dtype_code(values));
  const DenseOperand operand(values, runs.count);
  dispatch_value(values, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kPack = is_real_float<T> ? pack_size<T> : 1;
    const Sum<T> sum = {{mutable_data<T>(out)}};
    const DenseRows<T> dense = operand.rows<T>();
    if (dense.width == 1) return reduce_vector(device, sum, runs, dense);
    reduce_rows<kPack>(device, sum, runs, dense);
  });
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_segment_sum", TORCH_BOX(&segment_sum)); }

}  // namespace sparsefix::gpu
