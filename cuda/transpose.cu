// The transpose of a pattern is a stable sort of its entries by column: O(entries * log cols).

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

Triple transpose(Tensor pointers, Tensor indices, Shape shape) {
  const Pattern matrix(pointers, indices, shape);
  const Device device(matrix.indices);
  inspect(device, matrix);
  if (holds<int32_t>(matrix.indices) && matrix.count > 0) require_fits<int32_t>(matrix.rows() - 1);
  const auto [new_pointers, new_indices, order] =
      transpose_pattern(device, matrix, dtype_code(matrix.indices));
  return {new_pointers, new_indices, widened(device, order)};
}

}  // namespace

Triple transpose_pattern(const Device& device, const Pattern& matrix, int32_t dtype) {
  const int64_t count = matrix.count;
  require(matrix.cols() < INT64_MAX, "the result has too many elements to fit in memory");
  const Arrays out = {device.array({matrix.cols() + 1}, dtype), device.array({count}, dtype)};
  const Tensor keys = device.indices(count, std::max(matrix.cols(), count));
  copy_indices(device, columns(matrix), keys);
  const Sorted sorted = sort_keys(device, keys, matrix.cols());
  compress(device, reader(sorted.keys), count, 1, out.pointers);
  const Tensor entry_rows = rows_of(device, matrix);
  const Indices rows = reader(entry_rows), order = reader(sorted.order);
  const IndexWriter indices = writer(out.indices);
  for_each(device, count, [=] __device__(int64_t e) { indices.set(e, rows[order[e]]); });
  return {out.pointers, out.indices, sorted.order};
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_transpose", TORCH_BOX(&transpose)); }

}  // namespace sparsefix::gpu
