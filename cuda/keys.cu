// Conversions between patterns and their keys, one thread per entry or per row.
//
// Coordinates cost O(dims) per entry. A compressed entry finds its row, and a row its first key, by
// binary search: adjacent threads walk nearly the same path, and no row's length unbalances them.

#include "patterns.cuh"

namespace sparsefix::gpu {
namespace {

// Sizes on their way to device memory, as a kernel's argument.
struct SizeBatch {
  static constexpr int kSize = 32;
  int64_t at[kSize];
};

void upload(const Device& device, const int64_t* from, int64_t count, int64_t* to) {
  for (int64_t done = 0; done < count; done += SizeBatch::kSize) {
    const int64_t size = std::min<int64_t>(count - done, SizeBatch::kSize);
    SizeBatch batch = {};
    std::copy_n(from + done, size, batch.at);
    for_each(device, size, [=] __device__(int64_t i) { to[done + i] = batch.at[i]; });
  }
}

Arrays unravel_compressed(const Device& device, Indices keys, int64_t count, const Shape& shape,
                          int32_t dtype) {
  if (dtype == dtype_code<int32_t>()) require_fits<int32_t>(count);
  const Arrays out = {device.array({shape[0] + 1}, dtype), device.array({count}, dtype)};
  const int64_t cols = shape[1];
  const int64_t rows = shape[0];
  const IndexWriter pointers = writer(out.pointers), indices = writer(out.indices);
  for_each(device, std::max(count, rows + 1), [=] __device__(int64_t i) {
    if (i <= rows) pointers.set(i, lower_bound(keys, 0, count, i * cols));
    if (i < count) indices.set(i, keys[i] % cols);
  });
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

DeviceShape::DeviceShape(const Device& device, const Shape& shape) {
  const int64_t dims = shape.size();
  const auto size = [&](int64_t dim) { return dim < dims ? shape[dim] : 1; };
  sizes = {dims, size(0), size(1), size(2), size(3), nullptr};
  if (dims <= Sizes::kInline) return;
  storage = device.positions(dims - Sizes::kInline);
  upload(device, shape.data() + Sizes::kInline, storage->numel(), mutable_data<int64_t>(*storage));
  sizes.rest = data<int64_t>(*storage);
}

Tensor keys_of(const Device& device, const Pattern& pattern, Order order, int64_t* disorder) {
  const Tensor result = device.indices(pattern.count, position_count(pattern.shape));
  const IndexWriter keys = writer(result);
  checked_for_each(device, pattern, order, pattern.count,
                   [=] __device__(const PatternView& view, int64_t e) {
                     keys.set(e, view.key(e));
                     if (disorder && !view.ascends(e)) *disorder = 1;
                   });
  return result;
}

Sorted sorted_keys(const Device& device, const Pattern& pattern) {
  const int64_t bound = position_count(pattern.shape);
  const Sorted unsorted = sorting_arrays(device, pattern.count, bound);
  const IndexWriter keys = writer(unsorted.keys), order = writer(unsorted.order);
  checked_for_each(device, pattern, Order::any, pattern.count,
                   [=] __device__(const PatternView& view, int64_t e) {
                     keys.set(e, view.key(e));
                     order.set(e, e);
                   });
  return pattern.facts.has(Facts::kSorted) ? unsorted : sort_keys(device, unsorted, bound);
}

Arrays pattern_of(const Device& device, const Tensor& keys, const Pattern& like,
                  const Shape& shape) {
  if (!like.compressed()) return unravel_coordinates(device, reader(keys), keys.numel(), shape);
  return unravel_compressed(device, reader(keys), keys.numel(), shape, dtype_code(like.indices));
}

Tensor rows_of(const Device& device, const Pattern& matrix, Order order) {
  const Tensor result = device.indices(matrix.count, matrix.rows());
  const IndexWriter out = writer(result);
  checked_for_each(device, matrix, order, matrix.count,
                   [=] __device__(const PatternView& view, int64_t e) { out.set(e, view.row(e)); });
  return result;
}

Tensor row_pointers(const Device& device, const Pattern& matrix) {
  const Tensor result = device.indices(matrix.rows() + 1, matrix.count);
  const IndexWriter out = writer(result);
  checked_for_each(device, matrix, Order::rows, result.numel(),
                   [=] __device__(const PatternView& view, int64_t r) {
                     out.set(r, lower_bound(view.indices, 0, view.count, r));
                   });
  return result;
}

void compress(const Device& device, const Tensor& sorted, const Tensor& pointers) {
  const Indices rows = reader(sorted);
  const int64_t count = sorted.numel();
  const IndexWriter out = writer(pointers);
  for_each(device, pointers.numel(),
           [=] __device__(int64_t r) { out.set(r, lower_bound(rows, 0, count, r)); });
}

Tensor widened(const Device& device, const Tensor& array) {
  if (holds<int64_t>(array)) return array;
  const Tensor wide = device.positions(array.numel());
  const Indices from = reader(array);
  int64_t* to = mutable_data<int64_t>(wide);
  for_each(device, array.numel(), [=] __device__(int64_t i) { to[i] = from[i]; });
  return wide;
}

}  // namespace sparsefix::gpu
