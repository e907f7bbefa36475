// Where a canonical pattern stores each entry of a query: O(log entries) per query, and O(1) for
// one that sits at the same place in both, as it does when the patterns are equal.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

Tensor locate(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor query_pointers,
              Tensor query_indices, Shape query_shape) {
  const Pattern stored(pointers, indices, shape), query(query_pointers, query_indices, query_shape);
  require(indices.device() == query_indices.device(), "the patterns must share a device");
  const Device device(stored.indices);
  require_canonical(inspect(device, {&stored, &query})[0]);
  const Tensor stored_keys = keys_of(device, stored), query_keys = keys_of(device, query);
  const Tensor result = device.positions(query.count);
  const Indices keys = reader(stored_keys), queries = reader(query_keys);
  const int64_t count = stored.count;
  int64_t* out = mutable_data<int64_t>(result);
  for_each(device, query.count, [=] __device__(int64_t e) {
    const int64_t key = queries[e];
    out[e] = e < count && keys[e] == key ? e : find(keys, 0, count, key);
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_locate", TORCH_BOX(&locate)); }

}  // namespace sparsefix::gpu
