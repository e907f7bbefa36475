// The union with sums, or the intersection with products, of two patterns.
//
// Each entry finds its rank among the other side's keys by binary search, and a scan counts the
// matches before it; together they give its place in the result. Sorted input is never sorted
// again. A union costs O((a + b) log), and an intersection searches from its shorter side only.
//
// The host waits once, for the size. An operand that is probably canonical is ranked as it is, and
// its verdict comes back with the size; only if it proves disordered is the work done again.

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

// An operand's keys. `live` points at their number if they are padded.
struct Keys {
  Indices at;
  int64_t capacity;
  const int64_t* live;

  __device__ int64_t count() const { return live ? *live : capacity; }
};

Keys keys_view(const Entries& entries) {
  return {reader(entries.keys), entries.keys.numel(),
          entries.runs_before ? last_of(*entries.runs_before) : nullptr};
}

Ranks rank(const Device& device, Keys a, Keys b) {
  const Tensor ranks = device.indices(a.capacity, b.capacity);
  const IndexWriter below = writer(ranks);
  const Tensor matches = running_total(device, a.capacity, [=] __device__(int64_t i) -> int64_t {
    if (i >= a.count()) return 0;
    const int64_t b_count = b.count(), key = a.at[i], j = lower_bound(b.at, 0, b_count, key);
    below.set(i, j);
    return j < b_count && b.at[j] == key;
  });
  return {ranks, matches};
}

// What the host waits for.
struct Counts {
  int64_t a, b, matches, disordered[2];
};

Counts read_counts(const Device& device, Keys a, Keys b, const Ranks& ranks,
                   const int64_t* disorder) {
  Counts counts = {a.capacity, b.capacity, 0, {0, 0}};
  std::vector<Transfer> transfers = {
      {&counts.matches, last_of(ranks.matches_before), sizeof(int64_t)}};
  if (a.live) transfers.push_back({&counts.a, a.live, sizeof(int64_t)});
  if (b.live) transfers.push_back({&counts.b, b.live, sizeof(int64_t)});
  if (disorder) transfers.push_back({counts.disordered, disorder, sizeof counts.disordered});
  device.fetch(transfers);
  return counts;
}

Merged intersection(const Device& device, Indices a, Indices, const Ranks& ranks, Counts counts,
                    int64_t bound) {
  const Merged merged = allocate(device, counts.matches, bound);
  const MergedWriter out = writers(merged);
  const Indices below = reader(ranks.below);
  const int64_t* matches = data<int64_t>(ranks.matches_before);
  for_each(device, counts.a, [=] __device__(int64_t i) {
    if (matches[i + 1] > matches[i]) out.set(matches[i], a[i], i, below[i]);
  });
  return merged;
}

Merged unite(const Device& device, Indices a, Indices b, const Ranks& ranks, Counts counts,
             int64_t bound) {
  const Merged merged = allocate(device, counts.a + counts.b - counts.matches, bound);
  const MergedWriter out = writers(merged);
  const Indices below = reader(ranks.below);
  const int64_t* matches = data<int64_t>(ranks.matches_before);
  for_each(device, counts.a + counts.b, [=] __device__(int64_t item) {
    if (item < counts.a) {
      const int64_t i = item, j = below[i];
      out.set(i + j - matches[i], a[i], i, matches[i + 1] > matches[i] ? j : -1);
    } else {
      const int64_t j = item - counts.a, key = b[j], i = lower_bound(a, 0, counts.a, key);
      if (i == counts.a || a[i] != key) out.set(i + j - matches[i], key, -1, j);
    }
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

// Whether a pattern is not known to be canonical, but is likely to be.
bool hopeful(const Pattern& pattern) {
  if (pattern.facts.canonical() || pattern.facts.has(Facts::kDisordered)) return false;
  return pattern.compressed() || pattern.facts.has(Facts::kFlagged);
}

Entries entries_of(const Device& device, const Pattern& pattern, const Tensor& values,
                   int64_t* disorder) {
  if (!hopeful(pattern)) return summed_entries(device, pattern, values, Length::padded);
  return {keys_of(device, pattern, Order::any, disorder), packed(values)};
}

Triple merge_patterns(const Device& device, Pattern a_pattern, const Tensor& a_values,
                      Pattern b_pattern, const Tensor& b_values, bool intersect) {
  OptionalTensor verdicts;
  int64_t* disorder = nullptr;
  if (hopeful(a_pattern) || hopeful(b_pattern)) {
    verdicts = device.positions(2);
    disorder = mutable_data<int64_t>(*verdicts);
    device.fill_bytes(disorder, 0, byte_size(*verdicts));
  }
  const Entries a = entries_of(device, a_pattern, a_values, disorder);
  const Entries b = entries_of(device, b_pattern, b_values, disorder ? disorder + 1 : nullptr);
  const bool swap = b_pattern.count < a_pattern.count;
  const Keys few = keys_view(swap ? b : a), many = keys_view(swap ? a : b);
  const Ranks ranks = rank(device, few, many);
  const Counts counts = read_counts(device, few, many, ranks, disorder);
  if (counts.disordered[0] || counts.disordered[1]) {
    if (hopeful(a_pattern)) a_pattern.facts = Facts::found(!counts.disordered[0]);
    if (hopeful(b_pattern)) b_pattern.facts = Facts::found(!counts.disordered[1]);
    return merge_patterns(device, a_pattern, a_values, b_pattern, b_values, intersect);
  }

  const Shape& shape = a_pattern.shape;
  Merged merged = (intersect ? intersection : unite)(device, few.at, many.at, ranks, counts,
                                                     position_count(shape));
  if (swap) std::swap(merged.from_a, merged.from_b);
  const Arrays out = pattern_of(device, merged.keys, a_pattern, shape);
  const Tensor values =
      device.array(with_tail({merged.keys.numel()}, a_values), dtype_code(a_values));
  dispatch_value(values, [&](auto zero) {
    using T = decltype(zero);
    combine(device, merged, data<T>(a.values), data<T>(b.values), intersect, values);
  });
  return {values, out.pointers, out.indices};
}

Triple merge(OptionalTensor a_pointers, Tensor a_indices, Shape a_shape, Tensor a_values,
             OptionalTensor b_pointers, Tensor b_indices, Shape b_shape, Tensor b_values,
             bool intersect, int64_t a_facts, int64_t b_facts) {
  const Pattern a(a_pointers, a_indices, a_shape, a_facts);
  const Pattern b(b_pointers, b_indices, b_shape, b_facts);
  operands::merge(a, a_values, b, b_values);
  return merge_patterns(Device(a_values), a, a_values, b, b_values, intersect);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_merge", TORCH_BOX(&merge)); }

}  // namespace sparsefix::gpu
