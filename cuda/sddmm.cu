// out[e] = x[i] . y[j] for each entry e = (i, j): O(entries * width).
// A group of lanes shares one entry's two rows, so the work is even whatever the pattern.

#include "lanes.cuh"
#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

template <int V, class T>
struct DotShare {
  Indices rows, cols;
  DenseRows<T> x, y;

  __device__ Wide<T> operator()(int64_t entry, int lane, int lanes) const {
    const T* left = x.first + rows[entry] * x.stride;
    const T* right = y.first + cols[entry] * y.stride;
    Wide<T> total = {};
    for (int64_t column = lane * V; column < x.width;) {
      Compute<T> sum = {};
#pragma unroll 1
      for (int taken = 0; taken < kShortSum && column < x.width; taken += V, column += lanes * V) {
        const Pack<T, V> a = load_pack<V>(left + column), b = load_pack<V>(right + column);
#pragma unroll
        for (int v = 0; v < V; ++v) sum = add_product(sum, a.at[v], b.at[v]);
      }
      total = add(total, convert<Wide<T>>(sum));
    }
    return total;
  }
};

template <int V, class T>
void dot_rows(const Device& device, const DotShare<V, T>& share, const Tensor& out) {
  // Eight lanes read a whole cache line, and more only pay off once each has several packs.
  const int bits = bits_for(share.x.width / V);
  sum_shares<T>(device, out, std::min(bits, std::clamp(bits - 2, 3, kWarpBits)), share);
}

Tensor sddmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor x, Tensor y) {
  const Pattern matrix(pointers, indices, shape);
  require(matrix.dims() == 2, "expected the pattern of a matrix");
  require_alike(x, y);
  require_dense(x, matrix.rows());
  require_dense(y, matrix.cols());
  require(x.size(1) == y.size(1), "x and y must have the same number of columns");
  require(x.device() == matrix.indices.device(), "indices and x must share a device");
  const Device device(x);
  inspect(device, matrix);
  const Tensor out = device.array({matrix.count}, dtype_code(x));
  const Tensor entry_rows = rows_of(device, matrix);
  const Indices rows = reader(entry_rows), cols = columns(matrix);
  const DenseOperand x_operand(x), y_operand(y);
  dispatch_value(x, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kPack = is_real_float<T> ? pack_size<T> : 1;
    const DenseRows<T> left = x_operand.rows<T>(), right = y_operand.rows<T>();
    if (left.divides_into(kPack) && right.divides_into(kPack)) {
      dot_rows<kPack, T>(device, {rows, cols, left, right}, out);
    } else {
      dot_rows<1, T>(device, {rows, cols, left, right}, out);
    }
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_sddmm", TORCH_BOX(&sddmm)); }

}  // namespace sparsefix::gpu
