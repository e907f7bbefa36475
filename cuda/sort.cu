// Sorts a pattern's keys, finds the runs of equal ones and sums them: one radix sort and one scan.
// A pattern that is trusted to be canonical is copied instead, without a wait.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> already_sorted(const Device& device,
                                                          const Pattern& pattern) {
  const int64_t count = pattern.count;
  const Arrays out = copy_pattern(device, pattern, Order::canonical);
  const Tensor order = device.positions(count), offsets = device.positions(count + 1);
  int64_t *sources = mutable_data<int64_t>(order), *starts = mutable_data<int64_t>(offsets);
  for_each(device, count + 1, [=] __device__(int64_t e) {
    starts[e] = e;
    if (e < count) sources[e] = e;
  });
  return {out.pointers, out.indices, order, offsets};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sort(OptionalTensor pointers, Tensor indices,
                                                Shape shape, int64_t facts) {
  const Pattern pattern(pointers, indices, shape, facts);
  const Device device(pattern.indices);
  if (trusted(pattern)) return already_sorted(device, pattern);
  const Sorted sorted = sorted_keys(device, pattern);
  const Tensor order = widened(device, sorted.order);
  const Runs runs = find_runs(device, reader(sorted.keys), pattern.count, Length::exact);
  const Arrays out = pattern_of(device, runs.keys, pattern, shape);
  return {out.pointers, out.indices, order, runs.offsets};
}

Triple coalesce(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
                int64_t facts) {
  const Pattern pattern(pointers, indices, shape, facts);
  require_values(pattern, values);
  const Device device(values);
  if (trusted(pattern)) {
    const Arrays out = copy_pattern(device, pattern, Order::canonical);
    return {copy_of(device, packed(values)), out.pointers, out.indices};
  }
  const Entries summed = summed_entries(device, pattern, values, Length::exact);
  const Arrays out = pattern_of(device, summed.keys, pattern, shape);
  return {summed.values, out.pointers, out.indices};
}

}  // namespace

Runs find_runs(const Device& device, Indices keys, int64_t count, Length length) {
  const Tensor before = running_total(device, count, [=] __device__(int64_t e) -> int64_t {
    return e == 0 || keys[e - 1] != keys[e];
  });
  const int64_t room = length == Length::exact ? device.read(last_of(before)) : count;
  const Runs runs = {device.indices(room, keys.wide ? INT64_MAX : 0), device.positions(room + 1),
                     before};
  const int64_t* run = data<int64_t>(before);
  const IndexWriter distinct = writer(runs.keys);
  int64_t* offsets = mutable_data<int64_t>(runs.offsets);
  for_each(device, count + 1, [=] __device__(int64_t e) {
    if (e < count && run[e + 1] > run[e]) {
      offsets[run[e]] = e;
      distinct.set(run[e], keys[e]);
    }
    if (e < run[count] || e > room) return;
    offsets[e] = count;
    if (e < room) distinct.set(e, -1);
  });
  return runs;
}

Entries summed_entries(const Device& device, const Pattern& pattern, const Tensor& values,
                       Length length) {
  if (trusted(pattern)) return {keys_of(device, pattern, Order::canonical), packed(values)};
  const int64_t count = pattern.count;
  const bool exact = length == Length::exact;
  const Sorted sorted = sorted_keys(device, pattern);
  const Runs runs = find_runs(device, reader(sorted.keys), count, length);
  const int64_t longest = pattern.facts.longest(exact ? count - runs.keys.numel() + 1 : count);
  const Rows rows = rows_view(runs.offsets, reader(sorted.order), count, count, longest);
  return {runs.keys, sum_rows(device, rows, values),
          exact ? std::nullopt : OptionalTensor(runs.before)};
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) {
  m.impl("_sort", TORCH_BOX(&sort));
  m.impl("_coalesce", TORCH_BOX(&coalesce));
}

}  // namespace sparsefix::gpu
