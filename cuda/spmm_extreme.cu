// Each row's largest or smallest values[e] * dense[indices[e]], or the first e that attains it.
// O(entries * width). A candidate carries its entry, so the order of joining cannot change a tie.

#include "reduce_rows.cuh"

namespace sparsefix::gpu {
namespace {

template <class T>
struct Candidate {
  Compute<T> term;
  int64_t ordinal;  // the entry plus one, or 0 for none
};

template <class T>
struct Extreme {
  using Input = T;
  using Partial = Candidate<T>;
  using Total = Candidate<T>;
  static constexpr bool kTuned = false;

  const T* values;
  bool minimum, positions;
  void* out;

  __device__ Total better(Total earlier, Total later) const {
    const bool wins =
        minimum ? beats<true>(later.term, earlier.term) : beats<false>(later.term, earlier.term);
    return earlier.ordinal == 0 || wins ? later : earlier;
  }

  __device__ T factor(int64_t entry) const { return values[entry]; }

  __device__ Total step(Total best, T value, T input, int64_t entry) const {
    return better(best, {mul(convert<Compute<T>>(value), convert<Compute<T>>(input)), entry + 1});
  }

  __device__ Total join(Total a, Total b) const {
    return a.ordinal < b.ordinal ? better(a, b) : better(b, a);
  }

  template <int V>
  __device__ void store(int64_t at, const Total (&totals)[V]) const {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (positions) {
        static_cast<int64_t*>(out)[at + v] = totals[v].ordinal - 1;
      } else {
        static_cast<T*>(out)[at + v] = convert<T>(totals[v].term);
      }
    }
  }
};

Tensor spmm_extreme(Tensor pointers, Tensor indices, Shape shape, Tensor values, Tensor dense,
                    bool minimum, bool positions, int64_t facts) {
  const Pattern matrix(pointers, indices, shape, facts);
  operands::spmm(matrix, values, dense, false);
  const Device device(dense);
  const Rows rows = rows_view(matrix);
  const DenseOperand operand(dense, matrix.count);
  const Tensor factors = packed(values);
  const Tensor out = device.array({matrix.rows(), dense.size(1)},
                                  positions ? dtype_code<int64_t>() : dtype_code(dense));
  if (out.numel() == 0) verify(device, matrix, Order::any);
  dispatch_value(dense, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (is_complex<T>) {
      fail("complex numbers have no maximum or minimum");
    } else {
      constexpr int kPack = is_half<T> || std::is_same_v<T, float> ? 4 : 1;
      const Extreme<T> reducer = {data<T>(factors), minimum, positions, mutable_data<void>(out)};
      reduce_rows<kPack>(device, reducer, rows, operand.rows<T>());
    }
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_spmm_extreme", TORCH_BOX(&spmm_extreme)); }

}  // namespace sparsefix::gpu
