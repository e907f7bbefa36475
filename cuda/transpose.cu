// The transpose of a pattern is a stable sort of its entries by column: O(entries * log cols).
// Coordinates in no known order are sorted by row in the same way.

#include "patterns.cuh"

namespace sparsefix::gpu {
namespace {

Triple transpose(Tensor pointers, Tensor indices, Shape shape, int64_t facts) {
  const Pattern matrix(pointers, indices, shape, facts);
  const Device device(matrix.indices);
  if (holds<int32_t>(matrix.indices) && matrix.count > 0) require_fits<int32_t>(matrix.rows() - 1);
  require(matrix.cols() < INT64_MAX, "the result has too many elements to fit in memory");
  const Tensor new_pointers = device.array({matrix.cols() + 1}, dtype_code(matrix.indices));
  const Regrouped entries = regroup(device, matrix, true, dtype_code(matrix.indices));
  compress(device, entries.major, new_pointers);
  return {new_pointers, entries.minor, widened(device, entries.order)};
}

}  // namespace

Regrouped regroup(const Device& device, const Pattern& matrix, bool by_column,
                  int32_t minor_dtype) {
  const int64_t count = matrix.count, bound = matrix.shape[by_column];
  const Sorted unsorted = sorting_arrays(device, count, bound);
  const Tensor others = device.array({count}, minor_dtype);
  const IndexWriter keys = writer(unsorted.keys), order = writer(unsorted.order);
  const IndexWriter other = writer(others);
  checked_for_each(device, matrix, Order::any, count,
                   [=] __device__(const PatternView& view, int64_t e) {
                     const int64_t row = view.row(e), column = view.column(e);
                     keys.set(e, by_column ? column : row);
                     other.set(e, by_column ? row : column);
                     order.set(e, e);
                   });
  const Sorted sorted = sort_keys(device, unsorted, bound);
  return {sorted.keys, gather_values(device, others, sorted.order), sorted.order};
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_transpose", TORCH_BOX(&transpose)); }

}  // namespace sparsefix::gpu
