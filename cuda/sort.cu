// Sorts a pattern's keys and finds the runs of equal ones: one radix sort and one scan.
// A pattern that is canonical already is copied instead.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

Tensor ascending(const Device& device, int64_t count) {
  const Tensor out = device.positions(count);
  fill_ascending(device, out);
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sort(OptionalTensor pointers, Tensor indices,
                                                Shape shape) {
  const Pattern pattern(pointers, indices, shape);
  const Device device(pattern.indices);
  if (inspect(device, pattern).canonical) {
    return {pattern.compressed() ? copy_of(device, *pattern.pointers) : device.positions(0),
            copy_of(device, pattern.indices), ascending(device, pattern.count),
            ascending(device, pattern.count + 1)};
  }
  const Runs runs = find_runs(device, keys_of(device, pattern), position_count(shape));
  const Arrays out = pattern_of(device, runs.keys, pattern, shape);
  return {out.pointers, out.indices, widened(device, runs.order), runs.offsets};
}

}  // namespace

Runs find_runs(const Device& device, const Tensor& unsorted, int64_t bound) {
  const int64_t count = unsorted.numel();
  const Sorted sorted = sort_keys(device, unsorted, bound);
  const Indices keys = reader(sorted.keys);
  const Tensor runs_before = running_total(device, count, [=] __device__(int64_t e) -> int64_t {
    return e == 0 || keys[e - 1] != keys[e];
  });
  const int64_t total = last_of(device, runs_before);
  const Runs runs = {device.array({total}, dtype_code(sorted.keys)), sorted.order,
                     device.positions(total + 1)};
  const int64_t* run = data<int64_t>(runs_before);
  const IndexWriter distinct = writer(runs.keys);
  int64_t* offsets = mutable_data<int64_t>(runs.offsets);
  for_each(device, count + 1, [=] __device__(int64_t e) {
    if (e < count && run[e + 1] == run[e]) return;
    offsets[run[e]] = e;
    if (e < count) distinct.set(run[e], keys[e]);
  });
  return runs;
}

Entries canonical_entries(const Device& device, const Pattern& pattern, const Tensor& values,
                          const Verdict& verdict) {
  const Tensor keys = keys_of(device, pattern);
  if (verdict.canonical) return {keys, packed(values)};
  const Runs runs = find_runs(device, keys, position_count(pattern.shape));
  const int64_t longest = std::min(verdict.longest, pattern.count - runs.keys.numel() + 1);
  return {runs.keys,
          sum_rows(device, rows_view(runs.offsets, runs.order, longest), packed(values))};
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_sort", TORCH_BOX(&sort)); }

}  // namespace sparsefix::gpu
