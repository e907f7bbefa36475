// Conversions between patterns and their keys, one thread per entry or per row.
//
// Coordinates cost O(dims) per entry. A compressed entry finds its row, and a row its first key, by
// binary search: adjacent threads walk nearly the same path, and no row's length unbalances them.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

void ravel_compressed(const Device& device, const Pattern& pattern, IndexWriter keys) {
  const Indices pointers = reader(*pattern.pointers), indices = reader(pattern.indices);
  const int64_t rows = pattern.rows(), cols = pattern.cols();
  for_each(device, pattern.count, [=] __device__(int64_t e) {
    keys.set(e, segment_of(pointers, rows, e) * cols + indices[e]);
  });
}

void ravel_coordinates(const Device& device, const Pattern& pattern, IndexWriter keys) {
  const DeviceShape shape(device, pattern.shape);
  const Sizes sizes = shape.sizes;
  const int64_t* indices = data<int64_t>(pattern.indices);
  const int64_t count = pattern.count;
  for_each(device, count, [=] __device__(int64_t e) {
    int64_t key = 0;
    for (int64_t dim = 0; dim < sizes.dims; ++dim)
      key = key * sizes[dim] + indices[dim * count + e];
    keys.set(e, key);
  });
}

Arrays unravel_compressed(const Device& device, Indices keys, int64_t count, const Shape& shape,
                          int32_t dtype) {
  if (dtype == dtype_code<int32_t>()) require_fits<int32_t>(count);
  const Arrays out = {device.array({shape[0] + 1}, dtype), device.array({count}, dtype)};
  const int64_t cols = shape[1];
  const IndexWriter indices = writer(out.indices);
  compress(device, keys, count, cols, out.pointers);
  for_each(device, count, [=] __device__(int64_t e) { indices.set(e, keys[e] % cols); });
  return out;
}

Arrays unravel_coordinates(const Device& device, Indices keys, int64_t count, const Shape& shape) {
  const DeviceShape on_device(device, shape);
  const Sizes sizes = on_device.sizes;
  const Arrays out = {device.positions(0),
                      device.array({sizes.dims, count}, dtype_code<int64_t>())};
  int64_t* indices = mutable_data<int64_t>(out.indices);
  for_each(device, sizes.dims > 0 ? count : 0, [=] __device__(int64_t e) {
    int64_t key = keys[e];
    for (int64_t dim = sizes.dims - 1; dim > 0; --dim) {
      const int64_t rest = key / sizes[dim];
      indices[dim * count + e] = key - rest * sizes[dim];
      key = rest;
    }
    indices[e] = key;
  });
  return out;
}

}  // namespace

Tensor keys_of(const Device& device, const Pattern& pattern) {
  const int64_t largest = std::max(position_count(pattern.shape), pattern.count);
  const Tensor keys = device.indices(pattern.count, largest);
  (pattern.compressed() ? ravel_compressed : ravel_coordinates)(device, pattern, writer(keys));
  return keys;
}

Arrays pattern_of(const Device& device, const Tensor& keys, const Pattern& like,
                  const Shape& shape) {
  if (!like.compressed()) return unravel_coordinates(device, reader(keys), keys.numel(), shape);
  return unravel_compressed(device, reader(keys), keys.numel(), shape, dtype_code(like.indices));
}

Tensor rows_of(const Device& device, const Pattern& matrix) {
  if (!matrix.compressed()) return torch::stable::select(matrix.indices, 0, 0);
  const int64_t rows = matrix.rows();
  const Tensor result = device.indices(matrix.count, rows);
  const Indices pointers = reader(*matrix.pointers);
  const IndexWriter out = writer(result);
  for_each(device, matrix.count,
           [=] __device__(int64_t e) { out.set(e, segment_of(pointers, rows, e)); });
  return result;
}

void compress(const Device& device, Indices keys, int64_t count, int64_t step,
              const Tensor& pointers) {
  const IndexWriter out = writer(pointers);
  for_each(device, pointers.numel(),
           [=] __device__(int64_t r) { out.set(r, lower_bound(keys, 0, count, r * step)); });
}

void copy_indices(const Device& device, Indices from, const Tensor& to) {
  const IndexWriter out = writer(to);
  for_each(device, to.numel(), [=] __device__(int64_t i) { out.set(i, from[i]); });
}

void fill_ascending(const Device& device, const Tensor& array) {
  const IndexWriter out = writer(array);
  for_each(device, array.numel(), [=] __device__(int64_t i) { out.set(i, i); });
}

Tensor widened(const Device& device, const Tensor& array) {
  if (holds<int64_t>(array)) return array;
  const Tensor wide = device.positions(array.numel());
  copy_indices(device, reader(array), wide);
  return wide;
}

}  // namespace sparsefix::gpu
