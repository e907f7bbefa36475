// _select_rows and _triangle: each row of the result is one run of the operand's entries.
//
// One pass finds the runs, and another copies them. _select_rows reads and checks the chosen rows
// alone, so for a compressed pattern its cost is linear in the result.
#include <atomic>

#include "rows.h"

namespace sparsefix::rows {
namespace {

using Span = std::pair<int64_t, int64_t>;

constexpr int64_t kAhead = 8;  // rows between a prefetch and its use

// Copies the runs of the rows [first, last), whose entries have `size` bytes each.
template <class I>
void copy_runs(const I* pointers, const int64_t* starts, int64_t first, int64_t last, int64_t size,
               const void* source, int64_t available, void* target) {
  const uint8_t* from = static_cast<const uint8_t*>(source);
  uint8_t* to = static_cast<uint8_t*>(target);
  vectorized([=] {
    for (int64_t row = first, room = pointers[last]; row < last; ++row) {
      const uint8_t* later = from + starts[std::min(row + kAhead, last - 1)] * size;
      __builtin_prefetch(later), __builtin_prefetch(later + 64);
      const int64_t begin = pointers[row], length = pointers[row + 1] - begin;
      const int64_t slack = std::min(room - begin, available - starts[row]) - length;
      copy_run(from + starts[row] * size, length * size, to + begin * size, slack * size);
    }
  });
}

// The matrix whose row k is the entries [run(k).first, run(k).second) of `pattern`. If those lie
// within a `kept` span of columns, the result has only these columns.
template <class I, class Run>
Found from_runs(const Entries& pattern, const Payload& payload, int64_t count, Run run,
                Span kept = {}) {
  Result<I> out(pattern, count, kept == Span{} ? pattern.cols() : kept.second - kept.first);
  const Buffer<int64_t> starts(count);
  I* const pointers = out.pointers;
  const int64_t tasks = ceil_div(count, kGrain / 16), available = pattern.count;
  std::vector<int64_t> totals(tasks + 1);
  parallel_tasks(tasks, [&](int64_t task) {
    const int64_t last = part_start(count, tasks, task + 1);
    int64_t total = 0;
    bool valid = true;
    for (int64_t k = part_start(count, tasks, task); k < last; ++k) {
      const auto [begin, end] = run(k);
      valid &= (begin >= 0) & (begin <= end) & (end <= available);
      starts[k] = begin;
      pointers[k + 1] = static_cast<I>(total += valid ? end - begin : 0);
    }
    require(valid, "pointers must not decrease or pass the number of entries");
    totals[task + 1] = total;
  });
  std::partial_sum(totals.begin(), totals.end(), totals.begin());
  out.allocate(totals[tasks], payload);
  for (int64_t task = 1; task < tasks; ++task) {
    const I before = static_cast<I>(totals[task]);
    const int64_t last = part_start(count, tasks, task + 1);
    for (int64_t k = part_start(count, tasks, task); k < last; ++k) pointers[k + 1] += before;
  }

  const void* columns = pattern.axis(!pattern.compressed());
  const Rows<I> matrix = out.as_rows();
  std::atomic<bool> in_order{true};
  parallel_rows(matrix, kGrain, [&](int64_t first, int64_t last) {
    copy_runs(pointers, starts.get(), first, last, sizeof(I), columns, available, out.columns);
    if (const I shift = static_cast<I>(kept.first)) {
      vectorized([=, to = out.columns, end = pointers[last]] {
        for (int64_t e = pointers[first]; e < end; ++e) to[e] -= shift;
      });
    }
    if (!pattern.facts.canonical() && !matrix.canonical(first, last)) {
      in_order = false;
      const int64_t begin = pointers[first];
      require_in_bounds(all_below(out.columns + begin, pointers[last] - begin, matrix.cols));
    }
    out.label(pointers + first, first, last - first);
    if (payload.values) {
      return copy_runs(pointers, starts.get(), first, last, payload.size, payload.bytes, available,
                       out.values);
    }
    int64_t* positions = reinterpret_cast<int64_t*>(out.values);
    for (int64_t row = first; row < last; ++row) {
      std::iota(positions + pointers[row], positions + pointers[row + 1], starts[row]);
    }
  });
  return out.finish(in_order);
}

}  // namespace

Found select_rows(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor values,
                  OptionalTensor index, Shape range, int64_t facts) {
  // Each pointer is checked when it is read, and each column when it is copied.
  const Entries pattern(pointers, indices, std::move(shape), facts | Facts::kValid);
  require(pattern.dims() == 2, "expected the pattern of a matrix");
  const Payload payload(pattern, values);
  const Choice choice(index, range, pattern.rows());
  if (!choice.in_bounds) return declined(indices);
  const int64_t* wanted = choice.items.get();
  if (!pointers && (choice.count < pattern.count / 256 || pattern.rows() / 2 > pattern.count)) {
    if (!has_sorted_rows(pattern)) return declined(indices);
    const auto search = [=, row_of = pattern.axis(0), count = pattern.count](int64_t k) {
      return Span{count_below(row_of, count, wanted[k]), count_below(row_of, count, wanted[k] + 1)};
    };
    return from_runs<int64_t>(pattern, payload, choice.count, search);
  }
  const Operand operand(pattern);
  if (!operand.has_rows()) return declined(indices);
  return operand.with_rows([&](const auto& matrix) {
    using I = IndexOf<std::decay_t<decltype(matrix)>>;
    return from_runs<I>(pattern, payload, choice.count, [=, starts = matrix.pointers](int64_t k) {
      return Span{starts[wanted[k]], starts[wanted[k] + 1]};
    });
  });
}

Found select_adjacent_columns(const Entries& pattern, const Payload& payload, int64_t start,
                              int64_t length) {
  return Operand(pattern).with_rows([&](const auto& matrix) {
    using I = IndexOf<std::decay_t<decltype(matrix)>>;
    const auto run = [=](int64_t row) {
      const int64_t begin = matrix.pointers[row], count = matrix.pointers[row + 1] - begin;
      return Span{begin + count_below(matrix.indices + begin, count, start),
                  begin + count_below(matrix.indices + begin, count, start + length)};
    };
    return from_runs<I>(pattern, payload, matrix.rows, run, {start, start + length});
  });
}

// The entries with column - row >= offset, or those with column - row < offset.
static Found triangle(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor values,
                      int64_t offset, bool upper, int64_t facts) {
  Entries pattern(pointers, indices, std::move(shape), facts);
  require_canonical(pattern);
  pattern.facts = {Facts::kCanonical};
  const Payload payload(pattern, values);
  return Operand(pattern).with_rows([&](const auto& matrix) {
    using I = IndexOf<std::decay_t<decltype(matrix)>>;
    return from_runs<I>(pattern, payload, matrix.rows, [=](int64_t row) {
      const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
      const int64_t bound = std::min(offset, matrix.cols - row) + row;
      const int64_t cut = begin + count_below(matrix.indices + begin, end - begin, bound);
      return upper ? Span{cut, end} : Span{begin, cut};
    });
  });
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_select_rows", TORCH_BOX(&select_rows));
  m.impl("_triangle", TORCH_BOX(&triangle));
}

}  // namespace sparsefix::rows
