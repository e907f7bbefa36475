// Where a canonical pattern stores each entry of a query: O(log entries) per query, and O(1) for
// one that sits at the same place in both, as it does when the patterns are equal.

#include "patterns.cuh"

namespace sparsefix::gpu {
namespace {

Tensor locate(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor query_pointers,
              Tensor query_indices, Shape query_shape, int64_t facts, int64_t query_facts) {
  const Pattern stored(pointers, indices, shape, facts);
  const Pattern query(query_pointers, query_indices, query_shape, query_facts);
  operands::locate(stored, query);
  const Device device(stored.indices);
  const Tensor stored_keys = keys_of(device, stored, Order::canonical);
  const Tensor result = device.positions(query.count);
  const Indices keys = reader(stored_keys);
  const int64_t count = stored.count;
  int64_t* out = mutable_data<int64_t>(result);
  checked_for_each(device, query, Order::any, query.count,
                   [=] __device__(const PatternView& view, int64_t e) {
                     const int64_t key = view.key(e);
                     out[e] = e < count && keys[e] == key ? e : find(keys, 0, count, key);
                   });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_locate", TORCH_BOX(&locate)); }

}  // namespace sparsefix::gpu
