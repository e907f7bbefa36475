// The union with sums, or the intersection with products, of two patterns.
//
// Each entry finds its rank among the other side's keys by binary search, and a scan counts the
// matches before it; together they give its place in the result. Sorted input is never sorted
// again. A union costs O((a + b) log), and an intersection searches from its shorter side only.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

// The keys of the result, and the entry of each operand behind them, or -1.
struct Merged {
  Tensor keys, from_a, from_b;
};

struct MergedWriter {
  IndexWriter keys, from_a, from_b;

  __device__ void set(int64_t at, int64_t key, int64_t a, int64_t b) const {
    keys.set(at, key);
    from_a.set(at, a);
    from_b.set(at, b);
  }
};

Merged allocate(const Device& device, int64_t count, int64_t bound) {
  return {device.indices(count, bound), device.indices(count, bound), device.indices(count, bound)};
}

MergedWriter writers(const Merged& out) {
  return {writer(out.keys), writer(out.from_a), writer(out.from_b)};
}

// For each key of a: how many keys of b are below it, and how many keys of a before it are in b.
struct Ranks {
  Tensor below, matches_before;
};

Ranks rank(const Device& device, const Tensor& a_keys, const Tensor& b_keys) {
  const Indices a = reader(a_keys), b = reader(b_keys);
  const int64_t b_count = b_keys.numel();
  const Tensor ranks = device.indices(a_keys.numel(), b_count);
  const IndexWriter below = writer(ranks);
  const Tensor matches =
      running_total(device, a_keys.numel(), [=] __device__(int64_t i) -> int64_t {
        const int64_t key = a[i], j = lower_bound(b, 0, b_count, key);
        below.set(i, j);
        return j < b_count && b[j] == key;
      });
  return {ranks, matches};
}

Merged intersection(const Device& device, const Tensor& a_keys, const Tensor& b_keys,
                    int64_t bound) {
  const Ranks ranks = rank(device, a_keys, b_keys);
  const Merged merged = allocate(device, last_of(device, ranks.matches_before), bound);
  const MergedWriter out = writers(merged);
  const Indices a = reader(a_keys), below = reader(ranks.below);
  const int64_t* matches = data<int64_t>(ranks.matches_before);
  for_each(device, a_keys.numel(), [=] __device__(int64_t i) {
    if (matches[i + 1] > matches[i]) out.set(matches[i], a[i], i, below[i]);
  });
  return merged;
}

Merged unite(const Device& device, const Tensor& a_keys, const Tensor& b_keys, int64_t bound) {
  const int64_t a_count = a_keys.numel(), b_count = b_keys.numel();
  const Ranks ranks = rank(device, a_keys, b_keys);
  const int64_t count = a_count + b_count - last_of(device, ranks.matches_before);
  const Merged merged = allocate(device, count, bound);
  const MergedWriter out = writers(merged);
  const Indices a = reader(a_keys), b = reader(b_keys), below = reader(ranks.below);
  const int64_t* matches = data<int64_t>(ranks.matches_before);
  for_each(device, a_count, [=] __device__(int64_t i) {
    const int64_t j = below[i];
    out.set(i + j - matches[i], a[i], i, matches[i + 1] > matches[i] ? j : -1);
  });
  for_each(device, b_count, [=] __device__(int64_t j) {
    const int64_t key = b[j], i = lower_bound(a, 0, a_count, key);
    if (i == a_count || a[i] != key) out.set(i + j - matches[i], key, -1, j);
  });
  return merged;
}

template <class T>
void combine(const Device& device, const Merged& merged, const T* a, const T* b, bool intersect,
             const Tensor& result) {
  const Indices from_a = reader(merged.from_a), from_b = reader(merged.from_b);
  const int64_t width = entry_width(result);
  T* out = mutable_data<T>(result);
  for_each(device, result.numel(), [=] __device__(int64_t at) {
    const int64_t entry = width == 1 ? at : at / width, column = at - entry * width;
    const int64_t i = from_a[entry], j = from_b[entry];
    const T x = i < 0 ? T{} : a[i * width + column], y = j < 0 ? T{} : b[j * width + column];
    out[at] = intersect ? mul(x, y) : add(x, y);
  });
}

Triple merge(OptionalTensor a_pointers, Tensor a_indices, Shape a_shape, Tensor a_values,
             OptionalTensor b_pointers, Tensor b_indices, Shape b_shape, Tensor b_values,
             bool intersect) {
  const Pattern a_pattern(a_pointers, a_indices, a_shape),
      b_pattern(b_pointers, b_indices, b_shape);
  require_alike(a_pattern, b_pattern);
  require_values(a_pattern, a_values);
  require_values(b_pattern, b_values);
  require_alike(a_values, b_values);
  require(a_shape == b_shape && with_tail({}, a_values) == with_tail({}, b_values),
          "the operands must have the same shape");
  const Device device(a_values);
  const std::vector<Verdict> verdicts = inspect(device, {&a_pattern, &b_pattern});
  const Entries a = canonical_entries(device, a_pattern, a_values, verdicts[0]);
  const Entries b = canonical_entries(device, b_pattern, b_values, verdicts[1]);

  const bool swap = b.keys.numel() < a.keys.numel();
  Merged merged = (intersect ? intersection : unite)(
      device, swap ? b.keys : a.keys, swap ? a.keys : b.keys, position_count(a_shape));
  if (swap) std::swap(merged.from_a, merged.from_b);

  const Arrays out = pattern_of(device, merged.keys, a_pattern, a_shape);
  const Tensor values =
      device.array(with_tail({merged.keys.numel()}, a_values), dtype_code(a_values));
  dispatch_value(values, [&](auto zero) {
    using T = decltype(zero);
    combine(device, merged, data<T>(a.values), data<T>(b.values), intersect, values);
  });
  return {values, out.pointers, out.indices};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_merge", TORCH_BOX(&merge)); }

}  // namespace sparsefix::gpu
