// out[e] = x[i] . y[j] for each entry e = (i, j): O(entries * width).
// A group of lanes shares one entry's two rows, so the work is even whatever the pattern.

#include "lanes.cuh"
#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

// Up to this width a warp's sums of short sums are short themselves, and stay in Compute<T>.
constexpr int64_t kShortRow = kWarp * kShortSum * kShortSum;

template <int V, class T, class Sum>
struct DotShare {
  Indices rows, cols;
  int64_t row_count, col_count;
  DenseRows<T> x, y;

  __device__ Sum operator()(int64_t entry, int lane, int lanes) const {
    const int64_t row = rows[entry], col = cols[entry];
    device_assert(within(row, row_count) && within(col, col_count), kBadIndex);
    const T *left = x.first + row * x.stride, *right = y.first + col * y.stride;
    const int64_t x_step = V == 1 ? x.step : 1, y_step = V == 1 ? y.step : 1;
    Sum total = {};
    for (int64_t column = lane * V; column < x.width;) {
      Compute<T> sum = {};
#pragma unroll 1
      for (int taken = 0; taken < kShortSum && column < x.width; taken += V, column += lanes * V) {
        const Pack<T, V> a = load_pack<V>(left + column * x_step);
        const Pack<T, V> b = load_pack<V>(right + column * y_step);
#pragma unroll
        for (int v = 0; v < V; ++v) sum = add_product(sum, a.at[v], b.at[v]);
      }
      total = add(total, convert<Sum>(sum));
    }
    return total;
  }
};

template <int V, class T, class Sum>
void dot_rows(const Device& device, const Pattern& matrix, Indices rows, DenseRows<T> x,
              DenseRows<T> y, const Tensor& out) {
  // Eight lanes read a whole cache line, and more only pay off once each has several packs.
  const int bits = bits_for(x.width / V);
  sum_shares<T>(device, out, std::min(bits, std::clamp(bits - 2, 3, kWarpBits)),
                DotShare<V, T, Sum>{rows, columns(matrix), matrix.rows(), matrix.cols(), x, y});
}

Tensor sddmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor x, Tensor y,
             int64_t facts) {
  const Pattern matrix(pointers, indices, shape, facts);
  operands::sddmm(matrix, x, y);
  const Device device(x);
  const Tensor out = device.array({matrix.count}, dtype_code(x));
  // Coordinates begin with their rows.
  const Tensor rows = matrix.compressed() ? rows_of(device, matrix, Order::any) : matrix.indices;
  const DenseOperand x_operand(x, matrix.count), y_operand(y, matrix.count);
  dispatch_value(x, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kPack = is_real_float<T> ? pack_size<T> : 1;
    const DenseRows<T> left = x_operand.rows<T>(), right = y_operand.rows<T>();
    const bool in_packs = left.divides_into(kPack) && right.divides_into(kPack);
    const auto run = left.width > kShortRow ? dot_rows<1, T, Wide<T>>
                     : in_packs             ? dot_rows<kPack, T, Compute<T>>
                                            : dot_rows<1, T, Compute<T>>;
    run(device, matrix, reader(rows), left, right, out);
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_sddmm", TORCH_BOX(&sddmm)); }

}  // namespace sparsefix::gpu
