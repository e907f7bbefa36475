// Products of a sparse matrix that has several numbers an entry, one for each head. Head h owns the
// h-th of equal spans of a dense row. Time is proportional to the entries times the width.
//
// Repeated entries count separately, so the entries are grouped by row and never sorted or summed.
// torchsparsefix/_geometric/kernels.py says what each product computes.
#include <array>

#include "../support/primitives.h"
#include "../support/product.h"
#include "spans.h"

namespace sparsefix {
namespace {

constexpr int64_t kAhead = 8, kSumBlock = 128;  // in entries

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
  Winners(const Entries& pattern, const std::array<OptionalTensor, 3>& given, const Tensor& like,
          int64_t heads) {
    const auto& [values_in, dense_in, best_in] = given;
    if (!best_in) return;
    require(values_in && dense_in && has_shape(*values_in, {pattern.count, heads}) &&
                has_shape(*dense_in, {pattern.cols(), like.size(1)}) &&
                has_shape(*best_in, {pattern.rows(), like.size(1)}),
            "the winners must be the values, the dense operand and the result of an extreme");
    for (const OptionalTensor& tensor : given) require_alike(*tensor, like);
    values = compact(*values_in), dense = compact(*dense_in), best = compact(*best_in);
  }

  OptionalTensor values, dense, best;
};

// Valid compressed rows along dimension `dim`. A single number for each entry may move with it.
// Otherwise the values stay where they are, and `order` says where that is.
struct Grouped {
  Entries pattern;
  Tensor values;
  OptionalTensor order;
};

Grouped group(int dim, const Entries& pattern, const Tensor& values, bool may_move) {
  if (pattern.compressed() && dim == 0) {
    require_bounds(pattern);
    return {pattern, values, std::nullopt};
  }
  if (may_move && values.size(1) == 1) {
    const Sparse moved = grouped_by(dim, pattern, values);
    return {moved.pattern, moved.values, std::nullopt};
  }
  const Tensor numbers = new_tensor(values, {pattern.count}, dtype_code<int64_t>());
  std::iota(mutable_data<int64_t>(numbers), mutable_data<int64_t>(numbers) + pattern.count, 0);
  const Sparse order = grouped_by(dim, pattern, numbers);
  return {order.pattern, values, order.values};
}

// Some rows of a grouped matrix, with their entries numbered from 0.
struct Stretch {
  int64_t first, rows, first_entry;
  const int64_t *starts, *cols, *order;

  // The row of the values that belongs to an entry.
  int64_t place(int64_t entry) const {
    return order ? order[first_entry + entry] : first_entry + entry;
  }
  int64_t later(int64_t entry) const { return std::min(entry + kAhead, starts[rows] - 1); }
};

void for_each_stretch(const Grouped& a, int64_t width,
                      const std::function<void(const Stretch&)>& body) {
  const int64_t* const order = a.order ? data<int64_t>(*a.order) : nullptr;
  a.pattern.with_rows([&](const auto& matrix) {
    parallel_rows(matrix, entries_per_task(width), [&](int64_t first, int64_t last) {
      const int64_t begin = matrix.pointers[first], end = matrix.pointers[last];
      const Buffer<int64_t> starts(last - first + 1), cols(end - begin);
      for (int64_t row = first; row <= last; ++row) {
        starts[row - first] = matrix.pointers[row] - begin;
      }
      std::copy(matrix.indices + begin, matrix.indices + end, cols.get());
      body({first, last - first, begin, starts.get(), cols.get(), order});
    });
  });
}

// With one head, this is the usual product.
template <class T>
void multiply_one_head(const Stretch& s, const Grouped& a, const DenseRows& dense, T* out) {
  const Rows<int64_t> matrix{s.starts, s.cols, s.rows, a.pattern.cols(), s.starts[s.rows]};
  RowProduct<T, int64_t> product = product_of<T>(matrix, a.values, dense);
  product.values += s.first_entry;
  product.checked = matrix.count;
  product.out = out + s.first * dense.width;
  multiply_rows(product, 0, s.rows);
}

// Sets each row of `results` to what add_terms(row, entry, sums) adds to zeros for its entries.
// A long row is summed in blocks, and the blocks in double.
template <class T, class F>
void sum_rows(const Stretch s, int64_t width, T* results, F add_terms) {
  const Buffer<double> scratch(width);
  vectorized([=, totals = scratch.get()] {
    for (int64_t row = 0; row < s.rows; ++row) {
      const int64_t begin = s.starts[row], end = s.starts[row + 1];
      T* const out = results + (s.first + row) * width;
      const auto sum_block = [&](int64_t e) {
        std::fill_n(out, width, 0);
        for (const int64_t stop = std::min(end, e + kSumBlock); e < stop; ++e) {
          add_terms(s.first + row, e, out);
        }
      };
      sum_block(begin);
      if (end - begin <= kSumBlock) continue;
      std::copy_n(out, width, totals);
      for (int64_t e = begin + kSumBlock; e < end; e += kSumBlock) {
        sum_block(e);
        for (int64_t c = 0; c < width; ++c) totals[c] += out[c];
      }
      std::copy_n(totals, width, out);
    }
  });
}

template <class T>
void multiply_heads(const Stretch s, const T* values, const T* dense, Spans spans, T* results) {
  sum_rows(s, spans.width(), results, [=](int64_t, int64_t e, T* out) {
    spans.prefetch(dense, s.cols[s.later(e)], values, s.place(s.later(e)));
    const T *x = dense + s.cols[e] * spans.width(), *own = values + s.place(e) * spans.heads;
    spans.for_each(own, own, [=](int64_t c, auto value, auto) {
      store(out + c, load(value, out + c) + value * load(value, x + c));
    });
  });
}

// A losing term is multiplied by 0 and not skipped, so that NaN spreads as in `scatter_reduce`.
template <class T>
void multiply_winners(const Stretch s, const T* values, const T* dense, Spans spans,
                      const Winners& winners, bool transpose, T* results) {
  const T *factors = data<T>(*winners.values), *candidates = data<T>(*winners.dense);
  const T* extremes = data<T>(*winners.best);
  const int64_t width = spans.width();
  sum_rows(s, width, results, [=](int64_t row, int64_t e, T* out) {
    const int64_t col = s.cols[e], at = s.place(e) * spans.heads, later = s.later(e);
    spans.prefetch(dense, s.cols[later], values, s.place(later));
    spans.prefetch(transpose ? extremes : candidates, s.cols[later], factors, s.place(later));
    const T *x = dense + col * width, *candidate = candidates + (transpose ? row : col) * width;
    const T* best = extremes + (transpose ? col : row) * width;
    spans.for_each(values + at, factors + at, [=](int64_t c, auto value, auto factor) {
      const auto wins = factor * load(value, candidate + c) == load(value, best + c);
      const decltype(value) zero{};
      store(out + c, load(value, out + c) + (wins ? value : zero) * load(value, x + c));
    });
  });
}

Tensor head_spmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values_in,
                 Tensor dense_in, bool transpose, OptionalTensor factors, OptionalTensor candidates,
                 OptionalTensor best) {
  const Entries pattern(pointers, indices, std::move(shape));
  require_heads(pattern, values_in, dense_in);
  require_dense(dense_in, pattern.shape[!transpose]);
  const Spans spans{values_in.size(1), dense_in.size(1) / values_in.size(1)};
  const Winners winners(pattern, {factors, candidates, best}, dense_in, spans.heads);
  const bool is_usual = spans.heads == 1 && !best;
  const DenseRows dense(is_usual ? dense_in : compact(dense_in));
  const Grouped a = group(transpose, pattern, compact(values_in), !best);
  Tensor out = new_tensor(a.values, {pattern.shape[transpose], dense.width});
  dispatch_over<float, double>(out, [&](auto tag) {
    using T = decltype(tag);
    const T *values = data<T>(a.values), *x = data<T>(dense.tensor);
    T* const results = mutable_data<T>(out);
    for_each_stretch(a, dense.width, [&](const Stretch& s) {
      if (is_usual) return multiply_one_head(s, a, dense, results);
      if (best) return multiply_winners(s, values, x, spans, winners, transpose, results);
      multiply_heads(s, values, x, spans, results);
    });
  });
  return out;
}

// A minimum is the negated maximum of the negated terms, so `sign` is 1 or -1.
template <class T>
void find_extremes(const Stretch s, const T* values, const T* dense, Spans spans, T sign,
                   const T* initials, T* results, T* counts) {
  const int64_t width = spans.width();
  vectorized([=] {
    for (int64_t row = 0; row < s.rows; ++row) {
      const int64_t begin = s.starts[row], end = s.starts[row + 1], at = (s.first + row) * width;
      T* __restrict best = results + at, * __restrict ties = counts + at;
      const T* __restrict initial = initials + at;
      std::fill_n(best, width, -std::numeric_limits<T>::infinity());
      std::fill_n(ties, width, 0);
      for (int64_t e = begin; e < end; ++e) {
        spans.prefetch(dense, s.cols[s.later(e)], values, s.place(s.later(e)));
        const T *x = dense + s.cols[e] * width, *own = values + s.place(e) * spans.heads;
        spans.for_each(own, own, [=](int64_t c, auto value, auto) {
          using Lanes = decltype(value);
          const Lanes term = sign * value * load(value, x + c), old = load(value, best + c), zero{};
          const Lanes count = term > old ? zero : load(value, ties + c);
          store(ties + c, term != term ? zero : term >= old ? count + 1 : count);
          store(best + c, term != term ? term : term > old ? term : old);
        });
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
  const Tensor dense = compact(dense_in), initial = compact(initial_in);
  const Grouped a = group(0, pattern, compact(values_in), true);
  const Tensor best = new_tensor(dense, {pattern.rows(), width});
  const Tensor ties = new_tensor(dense, {pattern.rows(), width});
  dispatch_over<float, double>(dense, [&](auto tag) {
    using T = decltype(tag);
    T *const results = mutable_data<T>(best), *const counts = mutable_data<T>(ties);
    for_each_stretch(a, width, [&](const Stretch& s) {
      find_extremes<T>(s, data<T>(a.values), data<T>(dense), {heads, width / heads},
                       minimum ? -1 : 1, data<T>(initial), results, counts);
    });
  });
  return {best, ties};
}

// The dot products of `count` entries. Each head of a dense row counts as a row of its own.
template <class T>
void dot_heads(const int64_t* rows, const int64_t* cols, int64_t count, int64_t heads,
               const Tensor& x, const Tensor& y, const Winners& winners, int64_t first, T* out) {
  const int64_t width = x.size(1), span = width / heads, total = count * heads;
  const T *x_rows = data<T>(x), *y_rows = data<T>(y);
  if (span <= 8 && !winners.best) {  // shorter than the usual kernel's vectors
    return with_width(span, [&](auto length) {
      vectorized([=, to = out + first * heads] {
        for (int64_t e = 0; e < count; ++e) {
          const int64_t later = std::min(e + kAhead, count - 1);
          Spans{heads, length}.prefetch(x_rows, rows[later], to, later);
          Spans{heads, length}.prefetch(y_rows, cols[later], to, later);
          const T *a = x_rows + rows[e] * width, *b = y_rows + cols[e] * width;
          for (int64_t head = 0; head < heads; ++head) {
            to[e * heads + head] = short_dot(a + head * length, b + head * length, length);
          }
        }
      });
    });
  }
  const Buffer<int64_t> left(total), right(total);
  for (int64_t e = 0, k = 0; e < count; ++e) {
    for (int64_t head = 0; head < heads; ++head, ++k) {
      left[k] = rows[e] * heads + head, right[k] = cols[e] * heads + head;
    }
  }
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
                  int64_t heads, OptionalTensor factors, OptionalTensor candidates,
                  OptionalTensor best) {
  const Entries pattern(pointers, indices, std::move(shape));
  operands::sddmm(pattern, x_in, y_in);
  require(heads > 0, "expected at least one head");
  Tensor out = new_tensor(x_in, {pattern.count, heads});
  require_heads(pattern, out, x_in);
  const Winners winners(pattern, {factors, candidates, best}, x_in, heads);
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
