// _coalesce: the canonical form of a pattern, and the sum of the values at each of its positions.
// It is a sort and a sum over the runs, linear in the entries and rows. Canonical input is copied.
#include "../support/dense.h"
#include "../support/primitives.h"
#include "../support/runs.h"

namespace sparsefix {
namespace {

// Each run takes the indices of its first entry.
Entries pattern_of(const Entries& pattern, const Runs& runs) {
  const Tensor indices = pattern.new_indices(runs.count);
  const auto pick = [&](const auto* from, auto* to) {
    for (int64_t run = 0; run < runs.count; ++run) to[run] = from[runs.first_entry(run)];
  };
  if (!pattern.compressed()) {
    int64_t* const to = mutable_data<int64_t>(indices);
    for (int64_t dim = 0; dim < pattern.dims(); ++dim)
      pick(pattern.axis(dim), to + dim * runs.count);
    return pattern.canonical_like(std::nullopt, indices);
  }
  const Tensor pointers = pattern.new_pointers();
  pattern.with_rows([&](const auto& matrix) {
    using I = IndexOf<std::decay_t<decltype(matrix)>>;
    pick(matrix.indices, mutable_data<I>(indices));
    I* const starts = mutable_data<I>(pointers);
    for (int64_t row = 0, run = 0; row <= matrix.rows; ++row) {
      while (runs.offsets[run] < matrix.pointers[row]) ++run;
      starts[row] = static_cast<I>(run);
    }
  });
  return pattern.canonical_like(pointers, indices);
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> coalesce(OptionalTensor pointers, Tensor indices, Shape shape,
                                            Tensor values, int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require_values(pattern, values);
  if (is_canonical(pattern)) {
    return {duplicate(values), pointers ? duplicate(*pattern.pointers) : pattern.new_pointers(),
            duplicate(pattern.indices)};
  }
  const Sparse out = coalesced(pattern, values);
  return {out.values, pointers ? *out.pattern.pointers : pattern.new_pointers(),
          out.pattern.indices};
}

Sparse coalesced(const Entries& pattern, const Tensor& values) {
  if (pattern.count <= kFewEntries) {
    const Runs runs(pattern);
    return {pattern_of(pattern, runs), sum_runs(values, runs.as_rows())};
  }
  const Sorted sorted = sort_entries(pattern);
  const Rows<int64_t> runs{data<int64_t>(sorted.offsets), data<int64_t>(sorted.order),
                           sorted.offsets.numel() - 1, pattern.count, pattern.count};
  return {pattern.canonical_like(sorted.pointers, sorted.indices), sum_runs(values, runs)};
}

Sparse canonical(const Entries& pattern, const Tensor& values) {
  if (!is_canonical(pattern)) return coalesced(pattern, values);
  Sparse same{pattern, compact(values)};
  same.pattern.facts = Facts::found(true);
  return same;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_coalesce", TORCH_BOX(&coalesce)); }

}  // namespace sparsefix
