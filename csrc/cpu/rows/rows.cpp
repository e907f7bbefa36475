// Brings the operands of the kernels on compressed rows into one form.
#include "rows.h"

#include <atomic>

namespace sparsefix::rows {

namespace {

// Whether row[begin - 1], if there is one, to row[end - 1] never decrease.
bool never_decrease(const int64_t* row, int64_t begin, int64_t end) {
  return vectorized([=] {
    int64_t descents = 0;
    for (int64_t e = std::max<int64_t>(begin, 1); e < end; ++e) descents |= row[e] < row[e - 1];
    return descents == 0;
  });
}

// As `compress`, for long rows: each task checks its entries, and then searches among them.
bool compress_by_search(const int64_t* row, int64_t count, int64_t rows, bool known,
                        int64_t* pointers) {
  // Once the rows at the tasks' borders increase, no two tasks write the same pointer.
  const int64_t tasks = ceil_div(count, kGrain);
  std::vector<int64_t> borders{-1};
  for (int64_t task = 1; task <= tasks; ++task) {
    borders.push_back(row[part_start(count, tasks, task) - 1]);
  }
  if (row[0] < 0 || borders.back() >= rows || !std::is_sorted(borders.begin(), borders.end())) {
    return false;
  }
  std::fill(pointers + borders.back() + 1, pointers + rows + 1, count);
  std::atomic<bool> sorted{true};
  parallel_tasks(tasks, [&](int64_t task) {
    const int64_t begin = part_start(count, tasks, task), end = part_start(count, tasks, task + 1);
    if (!known && !(sorted && never_decrease(row, begin, end))) return sorted.store(false);
    for (int64_t line = borders[task] + 1; line <= borders[task + 1]; ++line) {
      pointers[line] = begin + count_below(row + begin, end - begin, line);
    }
  });
  return sorted;
}

}  // namespace

bool has_sorted_rows(const Entries& pattern) {
  if (pattern.facts.canonical() || pattern.count == 0) return true;
  const int64_t* row = pattern.axis(0);
  std::atomic<bool> sorted{row[0] >= 0 && row[pattern.count - 1] < pattern.rows()};
  parallel_ranges(pattern.count, 4 * kGrain, [&](int64_t begin, int64_t end) {
    if (sorted && !never_decrease(row, begin, end)) sorted = false;
  });
  return sorted;
}

Operand::Operand(const Entries& pattern)
    : count_(pattern.count), narrow_(holds<int32_t>(pattern.indices)) {
  require(pattern.dims() == 2, "expected the pattern of a matrix");
  rows_ = pattern.rows(), cols_ = pattern.cols();
  columns_ = pattern.axis(!pattern.compressed());
  if (pattern.compressed()) {
    given_ = pattern.pointers->const_data_ptr();
    return;
  }
  require(rows_ < std::numeric_limits<int64_t>::max(), "out of memory: too many rows");
  pointers_ = Buffer<int64_t>(rows_ + 1);
  const auto way = count_ / 64 <= rows_ ? compress : compress_by_search;
  has_rows_ = way(pattern.axis(0), count_, rows_, pattern.facts.canonical(), pointers_.get());
}

Payload::Payload(const Entries& pattern, const OptionalTensor& given) {
  if (!given) return;
  require_matrix(pattern, *given);
  values = compact(*given);
  bytes = data<uint8_t>(*values);
  size = element_bytes(*values);
}

void Payload::gather(int64_t base, const int32_t* entries, int64_t count, uint8_t* out,
                     int64_t at) const {
  if (!values) {
    for (int64_t k = 0; k < count; ++k) reinterpret_cast<int64_t*>(out)[at + k] = base + entries[k];
    return;
  }
  dispatch_size(*values, [&](auto tag) {
    using T = decltype(tag);
    const T* from = reinterpret_cast<const T*>(bytes) + base;
    T* to = reinterpret_cast<T*>(out) + at;
#pragma GCC unroll 4
    for (int64_t k = 0; k < count; ++k) to[k] = from[entries[k]];
  });
}

Choice::Choice(const OptionalTensor& index, const Shape& range, int64_t size) {
  if (!index) {
    require(range.size() == 3 && range[1] > 0 && range[2] >= 0, "expected start, step and length");
    const int64_t start = range[0], step = range[1];
    count = range[2];
    in_bounds = count == 0 || (below(start, size) && count - 1 <= (size - 1 - start) / step);
    items = Buffer<int64_t>(count);
    for (int64_t k = 0; in_bounds && k < count; ++k) items[k] = start + k * step;
    return;
  }
  require(index->dim() == 1 && (holds<bool>(*index) || holds<int64_t>(*index)),
          "the index must be a vector of int64 or bool");
  const Tensor given = compact(*index);
  const int64_t length = given.numel();
  items = Buffer<int64_t>(length);
  int64_t* const to = items.get();
  if (holds<bool>(given)) {
    const uint8_t* mask = data<uint8_t>(given);
    int64_t kept = 0;
    for (int64_t k = 0; k < length; ++k) to[kept] = k, kept += mask[k] != 0;
    count = kept, in_bounds = length == size;
    return;
  }
  vectorized([=, from = data<int64_t>(given)] {
    for (int64_t k = 0; k < length; ++k) to[k] = from[k] + (from[k] < 0 ? size : 0);
  });
  count = length, in_bounds = all_below(to, length, size);
}

}  // namespace sparsefix::rows
