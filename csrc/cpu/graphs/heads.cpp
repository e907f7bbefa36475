// Products of a sparse matrix that has several numbers an entry, one for each head. Head h owns the
// h-th of equal spans of a dense row. Time is proportional to the entries times the width.
//
// Repeated entries count separately, so the entries are grouped by row and never sorted or summed.
// torchsparsefix/_geometric/kernels.py says what each product computes.
#include "../support/primitives.h"
#include "../support/product.h"

namespace sparsefix {
namespace {

int64_t entries_per_task(int64_t width) { return items_per_task(32 * kGrain, width + 32); }

void require_heads(const Entries& pattern, const Tensor& values, const Tensor& dense) {
  require_values(pattern, values);
  require_alike(values, dense);
  require(pattern.dims() == 2 && values.dim() == 2 && dense.dim() == 2 && values.size(1) > 0 &&
              dense.size(1) > 0 && dense.size(1) % values.size(1) == 0,
          "expected a matrix with a value for each head, and heads that divide the dense width");
}

// The operands and the result of a maximum or minimum, if a product counts only its winning terms.
struct Winners {
  Winners(const Entries& pattern, const std::vector<Tensor>& given, const Tensor& like,
          int64_t heads) {
    if (given.empty()) return;
    require(given.size() == 3 && has_shape(given[0], {pattern.count, heads}) &&
                has_shape(given[1], {pattern.cols(), like.size(1)}) &&
                has_shape(given[2], {pattern.rows(), like.size(1)}),
            "the winners must be the values, the dense operand and the result of an extreme");
    for (const Tensor& tensor : given) require_alike(tensor, like);
    values = compact(given[0]), dense = compact(given[1]), best = compact(given[2]);
  }

  OptionalTensor values, dense, best;
};

// Valid compressed rows along dimension `dim`, with one or two arrays of values in their order.
struct Grouped {
  Entries pattern;
  Tensor values, others;
};

Grouped group(int dim, const Entries& pattern, const Tensor& values, const Tensor& others) {
  if (pattern.compressed() && dim == 0) {
    require_bounds(pattern);
    return {pattern, values, others};
  }
  const bool is_one_array = data<void>(values) == data<void>(others);
  if (is_one_array && values.size(1) == 1) {
    const Sparse moved = grouped_by(dim, pattern, values);
    return {moved.pattern, moved.values, moved.values};
  }
  const Tensor numbers = new_tensor(values, {pattern.count}, dtype_code<int64_t>());
  std::iota(mutable_data<int64_t>(numbers), mutable_data<int64_t>(numbers) + pattern.count, 0);
  const Sparse order = grouped_by(dim, pattern, numbers);
  const auto move = [&](const Tensor& array) {
    return picked_rows(array, data<int64_t>(order.values), pattern.count);
  };
  const Tensor moved = move(values);
  return {order.pattern, moved, is_one_array ? moved : move(others)};
}

// Some rows of a grouped matrix, with their entries numbered from 0.
struct Stretch {
  int64_t first, rows, first_entry;
  const int64_t *starts, *cols;
};

void for_each_stretch(const Entries& pattern, int64_t width,
                      const std::function<void(const Stretch&)>& body) {
  pattern.with_rows([&](const auto& matrix) {
    parallel_rows(matrix, entries_per_task(width), [&](int64_t first, int64_t last) {
      const int64_t begin = matrix.pointers[first], end = matrix.pointers[last];
      const Buffer<int64_t> starts(last - first + 1), cols(end - begin);
      for (int64_t row = first; row <= last; ++row) {
        starts[row - first] = matrix.pointers[row] - begin;
      }
      std::copy(matrix.indices + begin, matrix.indices + end, cols.get());
      body({first, last - first, begin, starts.get(), cols.get()});
    });
  });
}

// Each head of a row is a row of a larger matrix with one number an entry, for the usual kernel.
template <class T>
void multiply_heads(const Stretch& s, const Grouped& a, int64_t heads, const DenseRows& dense,
                    T* out) {
  const int64_t count = s.starts[s.rows] * heads, span = dense.width / heads;
  const Rows<int64_t> matrix{s.starts, s.cols, s.rows, a.pattern.cols(), count};
  RowProduct<T, int64_t> product = product_of<T>(matrix, a.values, dense);
  product.values += s.first_entry * heads;
  product.checked = count;
  product.out = out + s.first * dense.width;
  if (heads == 1) return multiply_rows(product, 0, s.rows);
  const Buffer<int64_t> pointers(s.rows * heads + 1), indices(count);
  const Buffer<T> values(count);
  int64_t next = 0;
  for (int64_t row = 0; row < s.rows; ++row) {
    const int64_t begin = s.starts[row], end = s.starts[row + 1];
    for (int64_t head = 0; head < heads; ++head) {
      pointers[row * heads + head] = next;
      for (int64_t e = begin; e < end; ++e, ++next) {
        indices[next] = s.cols[e] * heads + head;
        values[next] = product.values[e * heads + head];
      }
    }
  }
  pointers[s.rows * heads] = count;
  product.pointers = pointers.get(), product.indices = indices.get(), product.values = values.get();
  product.cols *= heads, product.stride = product.width = span;
  multiply_rows(product, 0, s.rows * heads);
}

// Prefetches the dense row of a later entry.
template <class T>
void look_ahead(const Stretch& s, int64_t entry, const T* dense, int64_t width) {
  const T* row = dense + s.cols[std::min(entry + 6, s.starts[s.rows] - 1)] * width;
  for (int64_t c = 0; c < std::min<int64_t>(width, 128); c += 64 / sizeof(T)) {
    __builtin_prefetch(row + c);
  }
}

// A losing term is multiplied by 0 and not skipped, so that NaN spreads as in `scatter_reduce`.
template <class T>
void multiply_winners(const Stretch s, const Grouped& a, int64_t heads, const DenseRows& operand,
                      const Winners& winners, bool transpose, T* results) {
  const T *values = data<T>(a.values) + s.first_entry * heads, *dense = data<T>(operand.tensor);
  const T* factors = data<T>(a.others) + s.first_entry * heads;
  const T *candidates = data<T>(*winners.dense), *extremes = data<T>(*winners.best);
  const int64_t width = operand.width, span = width / heads;
  vectorized([=] {
    for (int64_t row = s.first; row < s.first + s.rows; ++row) {
      T* __restrict out = results + row * width;
      std::fill_n(out, width, 0);
      for (int64_t e = s.starts[row - s.first], end = s.starts[row - s.first + 1]; e < end; ++e) {
        look_ahead(s, e, dense, width);
        look_ahead(s, e, transpose ? extremes : candidates, width);
        const T* __restrict x = dense + s.cols[e] * width;
        const T* __restrict candidate = candidates + (transpose ? row : s.cols[e]) * width;
        const T* __restrict best = extremes + (transpose ? s.cols[e] : row) * width;
        for (int64_t head = 0; head < heads; ++head) {
          const T value = values[e * heads + head], factor = factors[e * heads + head];
          for (int64_t c = head * span; c < (head + 1) * span; ++c) {
            out[c] += (factor * candidate[c] == best[c] ? value : T(0)) * x[c];
          }
        }
      }
    }
  });
}

Tensor head_spmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values_in,
                 Tensor dense_in, bool transpose, std::vector<Tensor> winners_in) {
  const Entries pattern(pointers, indices, std::move(shape));
  require_heads(pattern, values_in, dense_in);
  require_dense(dense_in, pattern.shape[!transpose]);
  const int64_t heads = values_in.size(1);
  const Winners winners(pattern, winners_in, dense_in, heads);
  const Tensor values = compact(values_in);
  const DenseRows dense(heads == 1 && !winners.best ? dense_in : compact(dense_in));
  const Grouped a = group(transpose, pattern, values, winners.values.value_or(values));
  Tensor out = new_tensor(values, {pattern.shape[transpose], dense.width});
  dispatch_over<float, double>(out, [&](auto tag) {
    auto* const results = mutable_data<decltype(tag)>(out);
    for_each_stretch(a.pattern, dense.width, [&](const Stretch& s) {
      if (winners.best) return multiply_winners(s, a, heads, dense, winners, transpose, results);
      multiply_heads(s, a, heads, dense, results);
    });
  });
  return out;
}

// A minimum is the negated maximum of the negated terms, so `sign` is 1 or -1.
template <class T>
void find_extremes(const Stretch s, const T* values, int64_t heads, const T* dense, int64_t width,
                   T sign, const T* initials, T* results, T* counts) {
  const int64_t span = width / heads;
  vectorized([=] {
    for (int64_t row = 0; row < s.rows; ++row) {
      const int64_t begin = s.starts[row], end = s.starts[row + 1], at = (s.first + row) * width;
      T* __restrict best = results + at, * __restrict ties = counts + at;
      const T* __restrict initial = initials + at;
      std::fill_n(best, width, -std::numeric_limits<T>::infinity());
      std::fill_n(ties, width, 0);
      for (int64_t e = begin; e < end; ++e) {
        look_ahead(s, e, dense, width);
        const T* __restrict x = dense + s.cols[e] * width;
        for (int64_t head = 0; head < heads; ++head) {
          const T value = sign * values[(s.first_entry + e) * heads + head];
          for (int64_t c = head * span; c < (head + 1) * span; ++c) {
            const T term = value * x[c], old = best[c], count = ties[c];
            const bool wins = beats<false>(term, old);
            ties[c] = (wins ? T(0) : count) + (term >= old ? T(1) : T(0));
            best[c] = wins ? term : old;
          }
        }
      }
      for (int64_t c = 0; c < width; ++c) {
        const T found = sign * best[c], given = initial[c];
        best[c] = begin == end ? given : found;
        ties[c] += best[c] == given ? T(1) : T(0);
      }
    }
  });
}

std::tuple<Tensor, Tensor> head_extreme(OptionalTensor pointers, Tensor indices, Shape shape,
                                        Tensor values_in, Tensor dense_in, Tensor initial_in,
                                        bool minimum) {
  const Entries pattern(pointers, indices, std::move(shape));
  require_heads(pattern, values_in, dense_in);
  require_dense(dense_in, pattern.cols());
  require_alike(initial_in, dense_in);
  const int64_t heads = values_in.size(1), width = dense_in.size(1);
  require(has_shape(initial_in, {pattern.rows(), width}), "initial must have the result's shape");
  const Tensor values = compact(values_in), dense = compact(dense_in);
  const Tensor initial = compact(initial_in);
  const Grouped a = group(0, pattern, values, values);
  const Tensor best = new_tensor(dense, {pattern.rows(), width});
  const Tensor ties = new_tensor(dense, {pattern.rows(), width});
  dispatch_over<float, double>(dense, [&](auto tag) {
    using T = decltype(tag);
    T *const results = mutable_data<T>(best), *const counts = mutable_data<T>(ties);
    for_each_stretch(a.pattern, width, [&](const Stretch& s) {
      find_extremes<T>(s, data<T>(a.values), heads, data<T>(dense), width, minimum ? -1 : 1,
                       data<T>(initial), results, counts);
    });
  });
  return {best, ties};
}

// The dot products of `count` entries. Each head of a dense row counts as a row of its own.
template <class T>
void dot_heads(const int64_t* rows, const int64_t* cols, int64_t count, int64_t heads,
               const Tensor& x, const Tensor& y, const Winners& winners, int64_t first, T* out) {
  const int64_t span = x.size(1) / heads, total = count * heads;
  const Buffer<int64_t> left(total), right(total);
  for (int64_t e = 0, k = 0; e < count; ++e) {
    for (int64_t head = 0; head < heads; ++head, ++k) {
      left[k] = rows[e] * heads + head, right[k] = cols[e] * heads + head;
    }
  }
  const T *x_rows = data<T>(x), *y_rows = data<T>(y);
  if (!winners.best) {
    const Buffer<T> sums(total + kSlack);
    static_cast<const DotKernel<T>&>(vector_kernels().dots)
        .dot({left.get(), right.get(), total, x_rows, y_rows, span, span, span, sums.get(),
              worth_prefetching(y.size(0), y.size(1), sizeof(T))});
    std::copy_n(sums.get(), total, out + first * heads);
    return;
  }
  const T *factors = data<T>(*winners.values) + first * heads, *best = data<T>(*winners.best);
  const T* candidates = data<T>(*winners.dense);
  for (int64_t k = 0; k < total; ++k) {
    double sum = 0;
    for (int64_t i = left[k] * span, j = right[k] * span, end = i + span; i < end; ++i, ++j) {
      sum += T(factors[k] * candidates[j] == best[i]) * x_rows[i] * y_rows[j];
    }
    out[first * heads + k] = static_cast<T>(sum);
  }
}

Tensor head_sddmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor x_in, Tensor y_in,
                  int64_t heads, std::vector<Tensor> winners_in) {
  const Entries pattern(pointers, indices, std::move(shape));
  operands::sddmm(pattern, x_in, y_in);
  require(heads > 0, "expected at least one head");
  Tensor out = new_tensor(x_in, {pattern.count, heads});
  require_heads(pattern, out, x_in);
  const Winners winners(pattern, winners_in, x_in, heads);
  const Tensor x = compact(x_in), y = compact(y_in);
  dispatch_over<float, double>(out, [&](auto tag) {
    auto* const results = mutable_data<decltype(tag)>(out);
    const int64_t grain = std::min(kBlock, entries_per_task(x.size(1)));
    parallel_ranges(pattern.count, grain, [&](int64_t begin, int64_t end) {
      int64_t scratch[2][kBlock];
      const int64_t* rows = pattern.coordinate(0, begin, end, scratch[0]);
      const int64_t* cols = pattern.coordinate(1, begin, end, scratch[1]);
      dot_heads(rows, cols, end - begin, heads, x, y, winners, begin, results);
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_head_spmm", TORCH_BOX(&head_spmm));
  m.impl("_head_extreme", TORCH_BOX(&head_extreme));
  m.impl("_head_sddmm", TORCH_BOX(&head_sddmm));
}

}  // namespace sparsefix
