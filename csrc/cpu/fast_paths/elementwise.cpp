// The commonest elementwise calls and conversions, from PyTorch's tensors to PyTorch's tensors.
//
// On a few thousand entries the Python around a primitive costs more than the primitive. Each of
// these gives what its operator in torchsparsefix/_operators gives, or nothing, and then that runs.
#include <atomic>

#include "../support/dense.h"
#include "../support/primitives.h"
#include "sparse_tensors.h"

namespace sparsefix {
namespace {

template <class F>
bool with_real_float(const Tensor& tensor, F&& body) {
  if (!holds_real_float(tensor)) return false;
  dispatch_over<float, double, BFloat16, Half>(tensor, body);
  return true;
}

bool is_dense_twin(const Tensor& dense, const SparseTensor& sparse) {
  return layout_of(dense) == Layout::dense && dense.is_contiguous() &&
         dtype_code(dense) == dtype_code(sparse.values) && has_shape(dense, sparse.sizes);
}

// A copy of a compressed pattern's indices. Their bounds are checked, and their order is not.
Tensor checked_indices(const Entries& pattern) {
  const Tensor out = pattern.new_indices(pattern.count);
  pattern.with_rows([&](const auto& matrix) {
    auto* const copied = mutable_data<IndexOf<std::decay_t<decltype(matrix)>>>(out);
    parallel_ranges(pattern.count, 4 * kGrain, [&](int64_t begin, int64_t end) {
      require_in_bounds(vectorized([=, from = matrix.indices, cols = matrix.cols] {
        auto* __restrict to = copied;
        int64_t outside = 0;
        for (int64_t e = begin; e < end; ++e) outside |= !below(to[e] = from[e], cols);
        return outside == 0;
      }));
    });
  });
  return out;
}

// New values on a checked copy of the pattern of `tensor`.
Tensor on_pattern_of(const Tensor& tensor, const SparseTensor& a, const Tensor& values) {
  if (a.layout != Layout::coo) {
    const Tensor indices = checked_indices(a.pattern());
    return put_together(a.layout, a.sizes, duplicate(*a.pointers), indices, values, false);
  }
  const auto [pointers, indices, facts] = copy(a.pointers, a.indices, a.grid);
  const bool flagged = Facts{facts}.canonical() && is_flagged(tensor);
  return put_together(a.layout, a.sizes, pointers, indices, values, flagged);
}

// How far `dense` moves along each dimension of the pattern, once it is broadcast to the shape of
// `a`. Nothing if it has another dtype, would enlarge `a`, or varies along a dense dimension.
std::optional<Shape> steps_of(const Tensor& dense, const SparseTensor& a) {
  const int64_t dims = a.sizes.size(), missing = dims - dense.dim(), sparse_dims = a.grid.size();
  if (layout_of(dense) != Layout::dense || dtype_code(dense) != dtype_code(a.values) ||
      missing < 0) {
    return std::nullopt;
  }
  Shape steps(sparse_dims, 0);
  for (int64_t dim = missing; dim < dims; ++dim) {
    const int64_t size = dense.size(dim - missing);
    if (size == 1) continue;
    if (size != a.sizes[dim] || size == 0 || a.values.dim() > 1) return std::nullopt;
    steps[a.layout == Layout::csc ? 1 - dim : dim] = dense.stride(dim - missing);
  }
  return steps;
}

// The elements of a dense tensor at the entries [begin, end), which are a block at most.
template <class T>
void sample(const Entries& pattern, const T* dense, const Shape& steps, int64_t begin, int64_t end,
            Compute<T>* out) {
  int64_t offsets[kBlock], scratch[kBlock];
  const int64_t count = end - begin;
  std::fill_n(offsets, count, 0);
  for (int dim = 0; dim < pattern.dims(); ++dim) {
    if (steps[dim] == 0) continue;
    vectorized([&, line = pattern.coordinate(dim, begin, end, scratch), step = steps[dim]] {
      for (int64_t k = 0; k < count; ++k) offsets[k] += line[k] * step;
    });
  }
  for (int64_t k = 0; k < count; ++k) out[k] = convert<Compute<T>>(dense[offsets[k]]);
}

// Multiplies or divides the stored values by `dense`, or without one by `number`.
OptionalTensor scaled(Tensor tensor, OptionalTensor dense, double number, bool divides) {
  const auto a = taken_apart(tensor);
  const auto steps = a && dense ? steps_of(*dense, *a) : Shape{};
  OptionalTensor out;
  if (!a || !steps) return out;
  with_real_float(a->values, [&](auto tag) {
    using T = decltype(tag);
    using C = Compute<T>;
    const Entries pattern = a->pattern();
    require_values(pattern, a->values);
    const Tensor given = compact(a->values), values = new_values(given, pattern.count);
    const T *from = data<T>(given), *elements = dense ? data<T>(*dense) : nullptr;
    T* to = mutable_data<T>(values);
    const bool varies = std::any_of(steps->begin(), steps->end(), [](int64_t x) { return x; });
    std::atomic<bool> meets_zero{false};
    parallel_ranges(given.numel(), 4 * kGrain, [&](int64_t begin, int64_t end) {
      C factors[kBlock];
      std::fill_n(factors, std::min(kBlock, end - begin),
                  elements ? convert<C>(*elements) : static_cast<C>(number));
      for (; begin < end; begin += kBlock) {
        const int64_t count = std::min(kBlock, end - begin);
        if (varies) sample(pattern, elements, *steps, begin, begin + count, factors);
        const int zeros = vectorized([=, x = from + begin, y = &factors[0], z = to + begin] {
          int found = 0;
          if (divides) {
            for (int64_t k = 0; k < count; ++k) z[k] = convert<T>(convert<C>(x[k]) / y[k]);
            for (int64_t k = 0; k < count; ++k) found |= y[k] == 0;
          } else {
            for (int64_t k = 0; k < count; ++k) z[k] = convert<T>(convert<C>(x[k]) * y[k]);
          }
          return found;
        });
        if (zeros) meets_zero = true;
      }
    });
    // Duplicates of opposite signs would give infinities that add up to NaN.
    if (!meets_zero || is_canonical(pattern)) out = on_pattern_of(tensor, *a, values);
  });
  return out;
}

OptionalTensor merged(const Tensor& left, const Tensor& right, bool intersect) {
  const Layout layout = layout_of(left);
  if (layout != layout_of(right) || dtype_code(left) != dtype_code(right)) return std::nullopt;
  if (layout == Layout::coo && !intersect && !is_flagged(left) && !is_flagged(right)) {
    return std::nullopt;  // they may be concatenated
  }
  const auto a = taken_apart(left), b = taken_apart(right);
  if (!a || !b || a->sizes != b->sizes || a->grid != b->grid || a->count() == 0 ||
      b->count() == 0 || dtype_code(a->indices) != dtype_code(b->indices)) {
    return std::nullopt;
  }
  const auto [values, pointers, indices] =
      merge(a->pointers, a->indices, a->grid, a->values, b->pointers, b->indices, b->grid,
            b->values, intersect, 0, 0);
  return put_together(layout, a->sizes, pointers, indices, values, true);
}

OptionalTensor product(Tensor a, Tensor b) {
  if (layout_of(a) == Layout::dense) return scaled(b, a, 1, false);
  return layout_of(b) == Layout::dense ? scaled(a, b, 1, false) : merged(a, b, true);
}

// dense + alpha * sparse, into `dense` itself or into a copy of it.
OptionalTensor scattered(const Tensor& dense, const Tensor& tensor, double alpha, bool in_place) {
  const auto b = taken_apart(tensor);
  if (!b || b->layout == Layout::csc || !is_dense_twin(dense, *b) || !holds_real_float(dense)) {
    return std::nullopt;
  }
  const Tensor out = in_place ? dense : duplicate(dense);
  scatter_add(out, b->pointers, b->indices, b->grid, b->values, alpha, 0);
  return out;
}

OptionalTensor sum(Tensor a, Tensor b, double alpha) {
  if (layout_of(a) == Layout::dense) return scattered(a, b, alpha, false);
  return alpha == 1 ? merged(a, b, false) : std::nullopt;
}

bool add_into(Tensor out, Tensor b, double alpha) {
  return scattered(out, b, alpha, true).has_value();
}

OptionalTensor dense_form(Tensor tensor) {
  const auto a = taken_apart(tensor);
  if (!a || a->layout == Layout::csc) return std::nullopt;
  return to_dense(a->pointers, a->indices, a->grid, a->values, 0);
}

OptionalTensor coalesced_form(Tensor tensor) {
  const auto a = taken_apart(tensor);
  if (!a) return std::nullopt;
  const bool may_stay = a->layout != Layout::coo || is_flagged(tensor);
  if (may_stay && is_canonical(a->pattern())) return tensor;
  const auto [values, pointers, indices] = coalesce(a->pointers, a->indices, a->grid, a->values, 0);
  return put_together(a->layout, a->sizes, pointers, indices, values, true);
}

bool is_known_canonical(Tensor tensor) {
  if (layout_of(tensor) == Layout::coo && !is_flagged(tensor)) return false;
  try {
    const auto a = taken_apart(tensor);
    return a && is_canonical(a->pattern());
  } catch (const std::runtime_error&) {
    return false;  // the operator's function names the fault
  }
}

// Of a canonical CSR matrix, with its values.
OptionalTensor coordinate_form(Tensor tensor) {
  const auto a = taken_apart(tensor);
  if (!a || a->layout != Layout::csr) return std::nullopt;
  const Entries pattern = a->pattern();
  if (!is_canonical(pattern)) return std::nullopt;
  const Tensor coords = new_tensor(a->indices, {2, pattern.count}, dtype_code<int64_t>());
  int64_t *rows = mutable_data<int64_t>(coords), *cols = rows + pattern.count;
  pattern.with_rows([&](const auto& matrix) {
    parallel_ranges(pattern.count, kGrain, [&](int64_t begin, int64_t end) {
      matrix.expand(begin, end, rows + begin);
      std::copy(matrix.indices + begin, matrix.indices + end, cols + begin);
    });
  });
  return put_together(Layout::coo, a->sizes, coords, coords, a->values, true);
}

// Of a canonical COO matrix that says so, with its columns and values.
OptionalTensor compressed_form(Tensor tensor) {
  const auto a = taken_apart(tensor);
  if (!a || a->layout != Layout::coo || !a->is_matrix() || a->indices.stride(1) != 1 ||
      a->sizes[0] == INT64_MAX || !is_flagged(tensor)) {
    return std::nullopt;
  }
  const Entries pattern = a->pattern();
  if (!is_canonical(pattern)) return std::nullopt;
  const Tensor pointers = new_tensor(a->indices, {pattern.rows() + 1});
  compress(pattern.axis(0), pattern.count, pattern.rows(), true, mutable_data<int64_t>(pointers));
  return put_together(Layout::csr, a->sizes, pointers, torch::stable::select(a->indices, 0, 1),
                      alias(a->values), true);
}

// With values of its own, and a view of `ids`.
OptionalTensor embedding_gradient(Tensor grad, Tensor ids, int64_t rows) {
  if (layout_of(grad) != Layout::dense || layout_of(ids) != Layout::dense || grad.numel() == 0 ||
      grad.dim() == 0 || !holds<int64_t>(ids) || !ids.is_contiguous()) {
    return std::nullopt;
  }
  const int64_t width = grad.size(grad.dim() - 1);
  if (grad.numel() / width != ids.numel()) return std::nullopt;
  const Tensor values = torch::stable::view(duplicate(grad), {ids.numel(), width});
  const Tensor coords = torch::stable::view(duplicate(ids), {1, ids.numel()});
  return put_together(Layout::coo, {rows, width}, coords, coords, values, false);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_fast_add", TORCH_BOX(&sum));
  m.impl("_fast_add_", TORCH_BOX(&add_into));
  m.impl("_fast_mul", TORCH_BOX(&product));
  m.impl("_fast_scale", TORCH_BOX(&scaled));
  m.impl("_fast_to_dense", TORCH_BOX(&dense_form));
  m.impl("_fast_coalesce", TORCH_BOX(&coalesced_form));
  m.impl("_fast_is_canonical", TORCH_BOX(&is_known_canonical));
  m.impl("_fast_to_coo", TORCH_BOX(&coordinate_form));
  m.impl("_fast_to_csr", TORCH_BOX(&compressed_form));
  m.impl("_fast_embedding_gradient", TORCH_BOX(&embedding_gradient));
}

}  // namespace sparsefix
