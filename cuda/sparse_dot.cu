// out[e] = a[i] . b[j] for each entry e = (i, j), over the columns that both sparse rows store.
// A group of lanes walks the shorter row and searches the longer: O(short * log long) per entry.

#include "lanes.cuh"
#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

template <class T>
struct SparseRow {
  Indices indices;
  const T* values;
  int64_t begin, end;
};

template <class T>
struct SparseMatrix {
  Indices pointers, indices;
  const T* values;

  __device__ SparseRow<T> row(int64_t r) const {
    return {indices, values, pointers[r], pointers[r + 1]};
  }
};

template <class T>
struct SparseDotShare {
  Indices rows, cols;
  SparseMatrix<T> a, b;

  __device__ Wide<T> operator()(int64_t entry, int lane, int lanes) const {
    const SparseRow<T> left = a.row(rows[entry]), right = b.row(cols[entry]);
    const bool swap = right.end - right.begin < left.end - left.begin;
    const SparseRow<T> walked = swap ? right : left, searched = swap ? left : right;
    Wide<T> total = {};
    for (int64_t e = walked.begin + lane; e < walked.end; e += lanes) {
      const int64_t match = find(searched.indices, searched.begin, searched.end, walked.indices[e]);
      if (match >= 0) total = add_product(total, walked.values[e], searched.values[match]);
    }
    return total;
  }
};

template <class T>
SparseMatrix<T> view(const Pattern& pattern, const Tensor& values) {
  return {reader(*pattern.pointers), reader(pattern.indices), data<T>(values)};
}

int64_t mean_length(const Pattern& matrix) {
  return matrix.count / std::max<int64_t>(matrix.rows(), 1);
}

Tensor sparse_dot(Tensor pointers, Tensor indices, Shape shape, Tensor a_pointers, Tensor a_indices,
                  Shape a_shape, Tensor a_values, Tensor b_pointers, Tensor b_indices,
                  Shape b_shape, Tensor b_values, int64_t facts, int64_t a_facts, int64_t b_facts) {
  const Pattern matrix(pointers, indices, shape, facts);
  const Pattern a(a_pointers, a_indices, a_shape, a_facts);
  const Pattern b(b_pointers, b_indices, b_shape, b_facts);
  operands::sparse_dot(matrix, a, a_values, b, b_values);
  const Device device(a_values);
  verify(device, a, Order::canonical);
  verify(device, b, Order::canonical);
  const Tensor out = device.array({matrix.count}, dtype_code(a_values));
  const Tensor rows = rows_of(device, matrix, Order::any);
  const Tensor left = packed(a_values), right = packed(b_values);
  const int64_t usual_walk = std::min(mean_length(a), mean_length(b));
  dispatch_value(out, [&](auto zero) {
    using T = decltype(zero);
    const SparseDotShare<T> share = {reader(rows), columns(matrix), view<T>(a, left),
                                     view<T>(b, right)};
    sum_shares<T>(device, out, std::clamp(bits_for(usual_walk), 2, kWarpBits), share);
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_sparse_dot", TORCH_BOX(&sparse_dot)); }

}  // namespace sparsefix::gpu
