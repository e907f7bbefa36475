// _sparse_dot: out[e] = a[i] . b[j] for each entry (i, j), over the columns that both rows store.
//
// Rows of like length are merged. Otherwise the shorter row's columns are searched for in the
// longer, so an entry costs at most the shorter length times the logarithm of the longer.
#include "../support/primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kSearchRatio = 8;

template <class T, class I>
struct Row {
  const I* cols;
  const T* values;
  int64_t count;

  Row(const Rows<I>& matrix, const T* all_values, int64_t row)
      : cols(matrix.indices + matrix.pointers[row]),
        values(all_values + matrix.pointers[row]),
        count(matrix.pointers[row + 1] - matrix.pointers[row]) {}
};

template <class T, class I>
T dot(Row<T, I> a, Row<T, I> b) {
  if (b.count < a.count) std::swap(a, b);
  Wide<T> sum{};
  const bool search = a.count * kSearchRatio < b.count;
  for (int64_t i = 0, j = 0; i < a.count && j < b.count;) {
    const I col = a.cols[i];
    if (search) {
      for (int64_t size = b.count - j; size > 1; size -= size / 2) {
        j += b.cols[j + size / 2] <= col ? size / 2 : 0;
      }
    }
    const I other = b.cols[j];
    if (col == other) sum = add_product(sum, a.values[i], b.values[j]);
    i += search | (col <= other);
    j += other <= col;
  }
  return convert<T>(sum);
}

Tensor sparse_dot(Tensor pointers, Tensor indices, Shape shape, Tensor a_pointers, Tensor a_indices,
                  Shape a_shape, Tensor a_values_in, Tensor b_pointers, Tensor b_indices,
                  Shape b_shape, Tensor b_values_in, int64_t facts, int64_t a_facts,
                  int64_t b_facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  const Entries a(a_pointers, a_indices, std::move(a_shape), a_facts);
  const Entries b(b_pointers, b_indices, std::move(b_shape), b_facts);
  operands::sparse_dot(pattern, a, a_values_in, b, b_values_in);
  require_canonical(a);
  require_canonical(b);
  const Tensor a_values = compact(a_values_in), b_values = compact(b_values_in);
  Tensor out = new_tensor(a_values, {pattern.count});
  dispatch_index(a.indices, [&](auto index) {
    dispatch_value(out, [&](auto tag) {
      using I = decltype(index);
      using T = decltype(tag);
      const Rows<I> left = a.as_rows<I>(), right = b.as_rows<I>();
      const T *x = data<T>(a_values), *y = data<T>(b_values);
      T* results = mutable_data<T>(out);
      parallel_ranges(pattern.count, kBlock, [&](int64_t begin, int64_t end) {
        int64_t scratch[2][kBlock];
        const int64_t* rows = pattern.coordinate(0, begin, end, scratch[0]);
        const int64_t* cols = pattern.coordinate(1, begin, end, scratch[1]);
        for (int64_t k = 0; k < end - begin; ++k) {
          results[begin + k] = dot<T, I>({left, x, rows[k]}, {right, y, cols[k]});
        }
      });
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_sparse_dot", TORCH_BOX(&sparse_dot)); }

}  // namespace sparsefix
