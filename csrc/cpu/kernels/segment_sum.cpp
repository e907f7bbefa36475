// _segment_sum: out[r] is the sum of values[order[e]] over offsets[r] <= e < offsets[r + 1].
//
// Each run is summed by one thread, in order, in the wide type, and rounded once. The cost is
// linear in the values read.
#include "../support/dense.h"
#include "../support/primitives.h"
#include "../support/runs.h"

namespace sparsefix {
namespace {

constexpr int64_t kAhead = 8;  // entries between a prefetch and its use

// A run of one entry is the common case, so first every run takes its first value. The longer runs
// are noted on the way, without a branch, and summed afterwards.
template <class T>
void sum_scalars(Rows<int64_t> runs, int64_t first, int64_t last, const T* values, int64_t stride,
                 T* out) {
  const int64_t *offsets = runs.pointers, *order = runs.indices;
  for (; last > first && offsets[last - 1] == offsets[last]; --last) out[last - 1] = T{};
  for (; first < last; first += kBlock) {
    int64_t others[kBlock], count = 0;
    for (int64_t run = first, stop = std::min(last, first + kBlock); run < stop; ++run) {
      out[run] = values[order[offsets[run]] * stride];
      others[count] = run;
      count += offsets[run + 1] - offsets[run] != 1;
    }
    for (int64_t k = 0; k < count; ++k) out[others[k]] = sum_run(runs, others[k], values, stride);
  }
}

template <class T>
void sum_rows(Rows<int64_t> runs, int64_t first, int64_t last, const T* values, int64_t stride,
              int64_t width, T* out) {
  const int64_t *offsets = runs.pointers, *order = runs.indices;
  const int64_t final_entry = offsets[last] - 1;
  for (int64_t left = 0; left < width; left += kRunColumns) {
    const int64_t columns = std::min(kRunColumns, width - left);
    const auto row = [=](int64_t e) {
      const T* later = values + order[std::min(e + kAhead, final_entry)] * stride + left;
      for (int64_t k = 0; k < columns; k += 64 / sizeof(T)) __builtin_prefetch(later + k);
      return values + order[e] * stride + left;
    };
    for (int64_t run = first; run < last; ++run) {
      T* __restrict to = out + run * width + left;
      const int64_t begin = offsets[run], end = offsets[run + 1];
      if (begin == end) {
        std::fill_n(to, columns, T{});
      } else if (end - begin == 1) {
        std::copy_n(row(begin), columns, to);
      } else {
        sum_run<T>(begin, end, columns, row, [=](int64_t k, T sum) { to[k] = sum; });
      }
    }
  }
}

// Checks the order on the way, unless it is `valid`.
Tensor sum_all(const Tensor& values, const Rows<int64_t>& runs, bool valid) {
  const DenseRows rows(values);
  const int64_t width = rows.width, stride = rows.stride;
  Tensor out = new_values(values, runs.rows);
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    const T* from = data<T>(rows.tensor);
    T* to = mutable_data<T>(out);
    parallel_rows(runs, items_per_task(8 * kGrain, width + 7), [&](int64_t first, int64_t last) {
      const int64_t begin = runs.pointers[first], end = runs.pointers[last];
      require_in_bounds(valid || all_below(runs.indices + begin, end - begin, runs.cols));
      if (width == 1) return sum_scalars(runs, first, last, from, stride, to);
      vectorized_if<is_real_float<T>>(
          [=] { sum_rows(runs, first, last, from, stride, width, to); });
    });
  });
  return out;
}

Tensor segment_sum(Tensor values, Tensor order, Tensor offsets) {
  operands::segment_sum(values, order, offsets);
  const Entries runs(offsets, order, {offsets.numel() - 1, values.size(0)});
  Rows<int64_t> rows = runs.as_rows<int64_t>();
  if (!worth_picking(values, runs.count)) return sum_all(values, rows, false);
  const Buffer<int64_t> numbers = counting(runs.count);
  rows.indices = numbers.get();
  return sum_all(runs.pick(1, values), rows, true);
}

}  // namespace

Tensor sum_runs(const Tensor& values, const Rows<int64_t>& runs) {
  return sum_all(values, runs, true);
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_segment_sum", TORCH_BOX(&segment_sum)); }

}  // namespace sparsefix
