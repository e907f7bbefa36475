// _update_rows: an optimizer's step on the rows of a table that a sparse gradient touches.
//
// The gradient's entries are grouped by row, which checks every index before anything is written.
// Then one task sums a row's repeats and updates its moments and weights. Time and memory are
// linear in the entries, whatever the table's size. torchsparsefix/_optim/rows.py has the rules.
#include <array>
#include <cmath>

#include "../support/primitives.h"
#include "../support/runs.h"

// With `errno` to set, a square root is not vectorised.
#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace sparsefix {
namespace {

// In the order of `Rule` and `Step` in torchsparsefix/_optim/rows.py.
enum Rule { kSgd, kNesterov, kAdagrad, kAdam };

template <class T>
struct Step {
  T rate, scale, decay, shrink, first_kept, first_added, second_kept, second_added, epsilon;
};

constexpr int64_t kStepNumbers = 9, kMostMoments = 3, kAhead = 6;

// `roots` has room for `count` rounded up to a multiple of four.
template <class T>
void take_roots(T* roots, int64_t count) {
#ifdef __x86_64__
  for (int64_t k = 0; k < count; k += 16 / sizeof(T)) {
    if constexpr (std::is_same_v<T, float>) {
      _mm_storeu_ps(roots + k, _mm_sqrt_ps(_mm_loadu_ps(roots + k)));
    } else {
      _mm_storeu_pd(roots + k, _mm_sqrt_pd(_mm_loadu_pd(roots + k)));
    }
  }
#else
  for (int64_t k = 0; k < count; ++k) roots[k] = std::sqrt(roots[k]);
#endif
}

// Updates `count` adjacent weights. `g` holds their gradient, and both it and `roots` are scratch.
template <class T>
void update(Rule rule, const Step<T> s, int64_t count, T* __restrict g, T* __restrict roots,
            T* __restrict w, T* __restrict first, T* __restrict second, T* __restrict largest) {
  const auto each = [count](auto body) {
    for (int64_t k = 0; k < count; ++k) body(k);
  };
  if (s.scale != 1) each([&](int64_t k) { g[k] *= s.scale; });
  if (s.decay != 0) each([&](int64_t k) { g[k] += s.decay * w[k]; });
  if (rule == kAdagrad) {
    each([&](int64_t k) { roots[k] = first[k] += g[k] * g[k]; });
  } else if (rule == kAdam) {
    each([&](int64_t k) {
      roots[k] = second[k] = s.second_kept * second[k] + s.second_added * g[k] * g[k];
      g[k] = first[k] = s.first_kept * first[k] + s.first_added * g[k];
    });
    if (largest) {
      each([&](int64_t k) {
        roots[k] = largest[k] = beats<false>(roots[k], largest[k]) ? roots[k] : largest[k];
      });
    }
  } else if (first) {
    each([&](int64_t k) {
      first[k] = s.first_kept * first[k] + s.first_added * g[k];
      g[k] = rule == kNesterov ? g[k] + s.first_kept * first[k] : first[k];
    });
  }
  if (rule == kAdagrad || rule == kAdam) {
    take_roots(roots, count);
    each([&](int64_t k) { g[k] /= roots[k] + s.epsilon; });
  }
  each([&](int64_t k) { w[k] = s.shrink * w[k] - s.rate * g[k]; });
}

// `tables` are the weights and then the moments, of which the last may be null.
template <class T>
void update_runs(Rule rule, const Step<T> step, const Runs& runs, int64_t begin, int64_t end,
                 const DenseRows& gradient, const std::array<T*, 1 + kMostMoments> tables) {
  const int64_t width = gradient.width, stride = gradient.stride;
  const int64_t *keys = runs.keys, *order = runs.order, *offsets = runs.offsets;
  const T* values = data<T>(gradient.tensor);
  vectorized([=] {
    const auto prefetch = [=](const T* row) {
      for (int64_t k = 0; k < std::min(width, kRunColumns); k += 64 / sizeof(T)) {
        __builtin_prefetch(row + k);
      }
    };
    const int64_t last_entry = offsets[end] - 1;
    T sums[kRunColumns], roots[kRunColumns] = {};
    for (int64_t run = begin; run < end; ++run) {
      for (const T* table : tables) {
        if (table) prefetch(table + keys[std::min(run + kAhead, end - 1)] * width);
      }
      for (int64_t left = 0; left < width; left += kRunColumns) {
        const int64_t count = std::min(kRunColumns, width - left), at = keys[run] * width + left;
        const auto row = [&](int64_t e) {
          prefetch(values + order[std::min(e + kAhead, last_entry)] * stride);
          return values + order[e] * stride + left;
        };
        sum_run<T>(offsets[run], offsets[run + 1], count, row,
                   [&](int64_t k, T sum) { sums[k] = sum; });
        const auto in = [&](int table) { return tables[table] ? tables[table] + at : nullptr; };
        update(rule, step, count, sums, roots, in(0), in(1), in(2), in(3));
      }
    }
  });
}

void update_rows(Tensor weights, std::vector<Tensor> moments, Tensor indices, Tensor values,
                 int64_t rule, std::vector<double> numbers) {
  const auto sizes = weights.sizes();
  require(indices.dim() == 2 && indices.size(0) <= weights.dim(),
          "indices must have a row for each sparse dimension of the weights");
  const Entries pattern(std::nullopt, indices,
                        Shape(sizes.begin(), sizes.begin() + indices.size(0)));
  require_values(pattern, values);
  require_alike(weights, values);
  const Shape shape = with_tail(pattern.shape, values);
  const size_t least = rule == kAdam ? 2 : rule != kSgd, most = rule == kAdam ? kMostMoments : 1;
  require(rule >= kSgd && rule <= kAdam && numbers.size() == kStepNumbers &&
              moments.size() >= least && moments.size() <= most,
          "the moments and numbers do not fit the rule");
  moments.insert(moments.begin(), weights);
  for (const Tensor& table : moments) {
    require_alike(table, values);
    require(table.is_contiguous() && has_shape(table, shape),
            "the weights and moments must be contiguous, and of the gradient's shape");
  }
  const Runs runs(pattern);
  if (values.numel() == 0) return;
  const DenseRows gradient(values);
  dispatch_over<float, double>(weights, [&](auto tag) {
    using T = decltype(tag);
    std::array<T*, 1 + kMostMoments> tables{};
    std::transform(moments.begin(), moments.end(), tables.begin(), mutable_data<T>);
    const auto n = [&](int k) { return static_cast<T>(numbers[k]); };
    const Step<T> step{n(0), n(1), n(2), n(3), n(4), n(5), n(6), n(7), n(8)};
    const int64_t grain = items_per_task(4 * kGrain, gradient.width + 16);
    parallel_rows(runs.as_rows(), grain, [&](int64_t begin, int64_t end) {
      update_runs<T>(Rule(rule), step, runs, begin, end, gradient, tables);
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_update_rows", TORCH_BOX(&update_rows)); }

}  // namespace sparsefix
