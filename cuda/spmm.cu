// out[r] = the sum of values[e] * dense[indices[e]] over row r: O(entries * width).
//
// Every case becomes a canonical compressed matrix for reduce_rows.cuh. Sorted coordinates only
// gain row pointers; repeats are summed first; and a transposed product sorts the entries by
// column, because scattering into the result would need floating-point atomics.

#include "reduce_rows.cuh"

namespace sparsefix::gpu {
namespace {

template <class T>
struct Product : Summing<T> {
  using Partial = Compute<T>;

  const T* values;

  __device__ T factor(int64_t entry) const { return values[entry]; }
  __device__ Partial step(Partial sum, T value, T input, int64_t) const {
    return add_product(sum, value, input);
  }
};

// A Boolean product on four columns to the word.
struct BooleanProduct : Summing<uint32_t> {
  using Partial = uint32_t;

  const bool* values;

  __device__ bool factor(int64_t entry) const { return values[entry]; }
  __device__ uint32_t step(uint32_t any, bool value, uint32_t input, int64_t) const {
    return value ? any | input : any;
  }
  __device__ uint32_t join(uint32_t a, uint32_t b) const { return a | b; }
};

template <class T>
void multiply(const Device& device, const Rows& matrix, const T* values, DenseRows<T> dense,
              T* out) {
  reduce_rows<pack_size<T>>(device, Product<T>{{out}, values}, matrix, dense);
}

void multiply(const Device& device, const Rows& matrix, const bool* values, DenseRows<bool> dense,
              bool* out) {
  if (!dense.divides_into(4)) {
    return reduce_rows<1>(device, Product<bool>{{out}, values}, matrix, dense);
  }
  reduce_rows<4>(
      device, BooleanProduct{{reinterpret_cast<uint32_t*>(out)}, values}, matrix,
      {reinterpret_cast<const uint32_t*>(dense.first), dense.width / 4, dense.stride / 4});
}

// `longest` bounds the rows of `matrix`, which is canonical.
Tensor multiply_canonical(const Device& device, const Pattern& matrix, int64_t longest,
                          const Tensor& values, const Tensor& dense, bool transpose) {
  const int64_t count = matrix.count;
  if (transpose) {
    const bool narrow = std::max(matrix.rows(), count) <= INT32_MAX;
    const auto [pointers, indices, order] =
        transpose_pattern(device, matrix, narrow ? dtype_code<int32_t>() : dtype_code<int64_t>());
    return multiply_rows(device, rows_view(pointers, indices, std::min(count, matrix.rows())),
                         gather_values(device, values, order), dense);
  }
  const Tensor pointers =
      matrix.compressed() ? *matrix.pointers : device.indices(matrix.rows() + 1, count);
  if (!matrix.compressed()) compress(device, coordinates(matrix, 0), count, 1, pointers);
  const Rows rows = {reader(pointers), columns(matrix), matrix.rows(), count,
                     std::min({longest, count, matrix.cols()})};
  return multiply_rows(device, rows, values, dense);
}

Tensor spmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor dense,
            bool transpose) {
  const Pattern matrix(pointers, indices, shape);
  require_matrix(matrix, values);
  require_alike(values, dense);
  require_dense(dense, shape[!transpose]);
  const Device device(dense);
  const Verdict verdict = inspect(device, matrix);
  if (dense.size(1) == 0) return device.array({shape[transpose], 0}, dtype_code(dense));
  require(shape[transpose] < INT64_MAX, "the result has too many elements to fit in memory");
  if (verdict.canonical) {
    return multiply_canonical(device, matrix, verdict.longest, packed(values), dense, transpose);
  }
  const Entries summed = canonical_entries(device, matrix, values, verdict);
  const Arrays arrays = pattern_of(device, summed.keys, matrix, shape);
  return multiply_canonical(device, matrix.like(arrays.pointers, arrays.indices), verdict.longest,
                            summed.values, dense, transpose);
}

}  // namespace

Tensor multiply_rows(const Device& device, const Rows& matrix, const Tensor& values,
                     const Tensor& dense) {
  const DenseOperand operand(dense);
  const Tensor out = device.array(with_tail({matrix.rows}, dense), dtype_code(dense));
  dispatch_value(out, [&](auto zero) {
    using T = decltype(zero);
    multiply(device, matrix, data<T>(values), operand.rows<T>(), mutable_data<T>(out));
  });
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_spmm", TORCH_BOX(&spmm)); }

}  // namespace sparsefix::gpu
