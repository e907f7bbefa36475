// _segment_sum: out[r] is the sum of values[order[e]] over offsets[r] <= e < offsets[r + 1].
//
// Each run is summed by one thread, in order, in the wide type, and rounded once. The cost is
// linear in the values read.
#include "dense.h"
#include "primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kAhead = 8;      // entries between a prefetch and its use
constexpr int64_t kColumns = 256;  // summed at a time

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
    for (int64_t k = 0; k < count; ++k) {
      const int64_t run = others[k];
      Wide<T> sum{};
      for (int64_t e = offsets[run]; e < offsets[run + 1]; ++e) {
        sum = add(sum, convert<Wide<T>>(values[order[e] * stride]));
      }
      out[run] = convert<T>(sum);
    }
  }
}

template <class T>
void sum_rows(Rows<int64_t> runs, int64_t first, int64_t last, const T* values, int64_t stride,
              int64_t width, T* out) {
  const int64_t *offsets = runs.pointers, *order = runs.indices;
  const int64_t final_entry = offsets[last] - 1;
  for (int64_t left = 0; left < width; left += kColumns) {
    const int64_t columns = std::min(kColumns, width - left);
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
        continue;
      }
      const T* head = row(begin);
      if (end - begin == 1) {
        std::copy_n(head, columns, to);
        continue;
      }
      Wide<T> sums[kColumns];
      for (int64_t k = 0; k < columns; ++k) sums[k] = convert<Wide<T>>(head[k]);
      for (int64_t e = begin + 1; e < end; ++e) {
        const T* from = row(e);
        for (int64_t k = 0; k < columns; ++k) sums[k] = add(sums[k], convert<Wide<T>>(from[k]));
      }
      for (int64_t k = 0; k < columns; ++k) to[k] = convert<T>(sums[k]);
    }
  }
}

// The runs are the rows of a compressed pattern whose indices are the order.
Tensor sum_runs(const Tensor& values, const Rows<int64_t>& runs) {
  const DenseRows rows(values);
  const int64_t width = rows.width, stride = rows.stride;
  Tensor out = new_tensor(values, with_tail({runs.rows}, values));
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    const T* from = data<T>(rows.tensor);
    T* to = mutable_data<T>(out);
    parallel_rows(runs, items_per_task(8 * kGrain, width + 7), [&](int64_t first, int64_t last) {
      const int64_t begin = runs.pointers[first], end = runs.pointers[last];
      require_in_bounds(all_below(runs.indices + begin, end - begin, runs.cols));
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
  return sum_runs(values, runs.as_rows<int64_t>());
}

std::tuple<Tensor, Tensor, Tensor> coalesce(OptionalTensor pointers, Tensor indices, Shape shape,
                                            Tensor values, int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require_values(pattern, values);
  const Sparse out = coalesced(pattern, values);
  return {out.values, pattern.compressed() ? *out.pattern.pointers : new_tensor(indices, {0}),
          out.pattern.indices};
}

}  // namespace

Sparse coalesced(const Entries& pattern, const Tensor& values) {
  const Sorted sorted = sort_entries(pattern);
  const Rows<int64_t> runs{data<int64_t>(sorted.offsets), data<int64_t>(sorted.order),
                           sorted.offsets.numel() - 1, pattern.count, pattern.count};
  return {Entries(pattern.like(sorted.pointers, sorted.indices)), sum_runs(values, runs)};
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_segment_sum", TORCH_BOX(&segment_sum));
  m.impl("_coalesce", TORCH_BOX(&coalesce));
}

}  // namespace sparsefix
