// out[key] += alpha * value, one thread per element: O(entries * width).
//
// Repeats are summed first, into padded runs, so no two threads meet and nothing is atomic. The
// only kernel that writes to `out` is queued after everything that can fail.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

template <class T>
void add_entries(const Device& device, const Entries& entries, double alpha, T* out) {
  const Indices keys = reader(entries.keys);
  const T* values = data<T>(entries.values);
  const int64_t width = entry_width(entries.values);
  for_each(device, entries.values.numel(), [=] __device__(int64_t i) {
    const int64_t entry = width == 1 ? i : i / width, key = keys[entry];
    if (key < 0) return;
    T& target = out[key * width + (i - entry * width)];
    target = add_scaled(target, values[i], alpha);
  });
}

void scatter(const Device& device, const Entries& entries, double alpha, const Tensor& out) {
  dispatch_value(out, [&](auto zero) {
    using T = decltype(zero);
    require(is_real_float<T> || alpha == 1, "alpha must be 1 for this dtype");
    add_entries(device, entries, alpha, mutable_data<T>(out));
  });
}

Tensor to_dense(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                int64_t facts) {
  const Pattern pattern(pointers, indices, shape, facts);
  require_values(pattern, values);
  const Device device(values);
  const Tensor out = device.array(with_tail(shape, values), dtype_code(values));
  device.fill_bytes(mutable_data<void>(out), 0, byte_size(out));
  scatter(device, summed_entries(device, pattern, values, Length::padded), 1, out);
  return out;
}

void scatter_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                 double alpha, int64_t facts) {
  const Pattern pattern(pointers, indices, shape, facts);
  operands::scatter_add(out, pattern, values);
  const Device device(out);
  Entries entries = summed_entries(device, pattern, values, Length::padded);
  if (overlap(entries.values, out)) entries.values = copy_of(device, entries.values);
  scatter(device, entries, alpha, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) {
  m.impl("_to_dense", TORCH_BOX(&to_dense));
  m.impl("_scatter_add", TORCH_BOX(&scatter_add));
}

}  // namespace sparsefix::gpu
