// out[r] = the sum of values[e] * dense[indices[e]] over row r: O(entries * width).
//
// Every case becomes a compressed matrix for reduce_rows.cuh. The product is linear, so repeats and
// the order within a row do not matter. Coordinates with their rows in order only gain pointers,
// and others are sorted by row. A transposed product sorts the entries by column, because
// scattering into the result would need floating-point atomics.

#include "reduce_rows.cuh"

namespace sparsefix::gpu {
namespace {

template <class T>
struct Product : Summing<T> {
  using Partial = Compute<T>;
  static constexpr bool kTuned = std::is_same_v<T, float>;

  const T* values;
  float* unrounded;  // if given, it takes a half-precision result in the place of `out`

  __device__ Partial factor(int64_t entry) const { return convert<Partial>(values[entry]); }
  __device__ Partial step(Partial sum, Partial value, T input, int64_t) const {
    return add_product(sum, value, convert<Partial>(input));
  }

  template <int V, class Sum>
  __device__ void store(int64_t at, const Sum (&sums)[V]) const {
    if constexpr (is_half<T>) {
      if (unrounded) return Summing<float>{unrounded}.store(at, sums);
    }
    Summing<T>::store(at, sums);
  }
};

// A Boolean product on four columns to the word.
struct BooleanProduct : Summing<uint32_t> {
  using Partial = uint32_t;
  static constexpr bool kTuned = true;

  const bool* values;

  __device__ uint32_t factor(int64_t entry) const { return values[entry] ? ~0u : 0u; }
  __device__ uint32_t step(uint32_t any, uint32_t mask, uint32_t input, int64_t) const {
    return any | (input & mask);
  }
  __device__ uint32_t join(uint32_t a, uint32_t b) const { return a | b; }
};

template <class T>
void multiply(const Device& device, const Rows& matrix, const T* values, DenseRows<T> dense,
              const Tensor& out) {
  if constexpr (std::is_same_v<T, bool>) {
    if (dense.divides_into(4)) {
      const auto* words = reinterpret_cast<const uint32_t*>(dense.first);
      return reduce_rows<4>(device, BooleanProduct{{mutable_data<uint32_t>(out)}, values}, matrix,
                            {words, dense.width / 4, dense.stride / 4, 1});
    }
  }
  float* unrounded = holds<T>(out) ? nullptr : mutable_data<float>(out);
  const Product<T> product = {{mutable_data<T>(out)}, values, unrounded};
  if (dense.width == 1) return reduce_vector(device, product, matrix, dense);
  reduce_rows<std::is_same_v<T, bool> ? 1 : pack_size<T>>(device, product, matrix, dense);
}

Tensor spmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor dense,
            bool transpose, int64_t facts) {
  const Pattern matrix(pointers, indices, shape, facts);
  operands::spmm(matrix, values, dense, transpose);
  const Device device(dense);
  const Tensor out = device.array({shape[transpose], dense.size(1)}, dtype_code(dense));
  if (out.numel() == 0) {
    verify(device, matrix, Order::any);
    return out;
  }
  const Arranged arranged = arrange(device, matrix, values, transpose, false);
  multiply_rows(device, arranged.rows, arranged.values, dense, out);
  return out;
}

}  // namespace

Arranged arrange(const Device& device, const Pattern& matrix, const Tensor& values, bool transpose,
                 bool skip_empty_rows) {
  if (matrix.compressed() && !transpose) {
    return {rows_view(matrix), *matrix.pointers, matrix.indices, packed(values), std::nullopt};
  }
  const int64_t count = matrix.count, rows = matrix.shape[transpose];
  const int64_t cols = matrix.shape[!transpose], longest = longest_line(matrix, transpose);
  const auto by_runs = [&](Indices major, Indices minor, const Tensor& owner, const Tensor& terms) {
    const Runs runs = find_runs(device, major, count, Length::padded);
    return Arranged{rows_view(runs.offsets, minor, count, cols, longest), runs.offsets, owner,
                    terms, runs.keys};
  };

  if (!transpose && (trusted(matrix) || matrix.facts.has(Facts::kSorted))) {
    if (skip_empty_rows) {
      verify(device, matrix, Order::rows);
      return by_runs(coordinates(matrix, 0), columns(matrix), matrix.indices, packed(values));
    }
    const Tensor pointers = row_pointers(device, matrix);
    return {rows_view(pointers, columns(matrix), count, cols, longest), pointers, matrix.indices,
            packed(values), std::nullopt};
  }

  const int32_t dtype = cols <= INT32_MAX ? dtype_code<int32_t>() : dtype_code<int64_t>();
  const Regrouped entries = regroup(device, matrix, transpose, dtype);
  const Tensor terms = gather_values(device, values, entries.order);
  const Indices minor = reader(entries.minor);
  if (skip_empty_rows) return by_runs(reader(entries.major), minor, entries.minor, terms);
  const Tensor pointers = device.indices(rows + 1, count);
  compress(device, entries.major, pointers);
  return {rows_view(pointers, minor, count, cols, longest), pointers, entries.minor, terms,
          std::nullopt};
}

void multiply_rows(const Device& device, const Rows& matrix, const Tensor& values,
                   const Tensor& dense, const Tensor& out) {
  const DenseOperand operand(dense, matrix.count);
  dispatch_value(dense, [&](auto zero) {
    using T = decltype(zero);
    multiply(device, matrix, data<T>(values), operand.rows<T>(), out);
  });
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_spmm", TORCH_BOX(&spmm)); }

}  // namespace sparsefix::gpu
