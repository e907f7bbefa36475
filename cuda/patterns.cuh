// A pattern of either form as kernels see it, and the loop that checks it on the way.
//
// The check is O(1) for each entry and row, and O(log rows) where the columns of a compressed
// pattern fall. It is part of the first pass over a pattern, so it costs no launch of its own.
#pragma once

#include "steps.cuh"

namespace sparsefix::gpu {

struct PatternView {
  bool compressed;
  Indices pointers, indices;
  Sizes sizes;
  int64_t count;

  // These two are for matrices.
  __device__ int64_t row(int64_t e) const {
    return compressed ? segment_of(pointers, sizes.s0, e) : indices[e];
  }
  __device__ int64_t column(int64_t e) const { return indices[compressed ? e : count + e]; }

  __device__ int64_t key(int64_t e) const {
    if (compressed) return row(e) * sizes.s1 + indices[e];
    int64_t key = 0;
    for (int64_t dim = 0; dim < sizes.dims; ++dim)
      key = key * sizes[dim] + indices[dim * count + e];
    return key;
  }

  __device__ bool in_bounds(int64_t e) const {
    if (compressed) return within(indices[e], sizes.s1);
    bool all = true;
    for (int64_t dim = 0; dim < sizes.dims; ++dim)
      all &= within(indices[dim * count + e], sizes[dim]);
    return all;
  }

  // Whether an entry comes strictly after the one before it.
  __device__ bool ascends(int64_t e) const {
    if (e == 0) return true;
    if (compressed) return indices[e - 1] < indices[e] || pointers[row(e)] == e;
    for (int64_t dim = 0; dim < sizes.dims; ++dim) {
      const int64_t before = indices[dim * count + e - 1], index = indices[dim * count + e];
      if (before != index) return before < index;
    }
    return false;
  }

  // Asserts what is asked of pointer i and of entry i, where they exist.
  __device__ void check(int64_t i, bool bounds, Order order) const {
    if (bounds && compressed && i <= sizes.s0) {
      const int64_t begin = pointers[i], end = i < sizes.s0 ? pointers[i + 1] : begin;
      device_assert(is_span(begin, end, i == 0, i == sizes.s0, count), kBadPointer);
    }
    if (i >= count) return;
    if (bounds) device_assert(in_bounds(i), kBadIndex);
    if (order == Order::rows) {
      device_assert(i == 0 || indices[i - 1] <= indices[i],
                    "a tensor that is marked as coalesced has rows out of order");
    } else if (order == Order::canonical) {
      device_assert(ascends(i),
                    "the pattern must be canonical (coalesced), but is unsorted or has repeats");
    }
  }
};

// Runs body(view, i) for each i below `count`, and asserts that the pattern is valid and in `order`
// unless its facts say so. A body may rely on the bounds of entry i alone; later kernels, on all.
template <class Body>
void checked_for_each(const Device& device, const Pattern& pattern, Order order, int64_t count,
                      Body body) {
  const bool bounds = !pattern.facts.valid(), compressed = pattern.compressed();
  if (pattern.facts.has(order == Order::rows ? Facts::kSorted : Facts::kCanonical)) {
    order = Order::any;
  }
  int64_t items = count;
  if (bounds || order != Order::any) items = std::max(items, pattern.count);
  if (bounds && compressed) items = std::max(items, pattern.rows() + 1);
  if (items == 0) return;
  const DeviceShape shape(device, pattern.shape);
  const PatternView view = {compressed, compressed ? reader(*pattern.pointers) : Indices{},
                            reader(pattern.indices), shape.sizes, pattern.count};
  for_each(device, items, [=] __device__(int64_t i) {
    view.check(i, bounds, order);
    if (i < count) body(view, i);
  });
}

}  // namespace sparsefix::gpu
