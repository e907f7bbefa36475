// The commonest products of a sparse and a dense tensor, as whole calls. See elementwise.cpp.
#include "../support/dense.h"
#include "../support/primitives.h"
#include "sparse_tensors.h"

namespace sparsefix {
namespace {

using torch::stable::view;

// Beyond this many entries, a product and then a sum is faster than adding row by row.
constexpr int64_t kMostAdded = 4096;

// Up to this many elements, a copy or a plain loop costs less than the way through Python.
constexpr int64_t kMostCopied = 1 << 15;

bool is_dense_like(const Tensor& dense, const Tensor& other) {
  return layout_of(dense) == Layout::dense && dtype_code(dense) == dtype_code(other);
}

// The left factor, if it is a sparse matrix that fits `dense`, which has `dims` dimensions.
std::optional<SparseTensor> left_factor(const Tensor& tensor, const Tensor& dense, int64_t dims) {
  if (!is_dense_like(dense, tensor) || dense.dim() != dims) return std::nullopt;
  auto a = taken_apart(tensor);
  return a && a->is_matrix() && a->sizes[1] == dense.size(0) ? a : std::nullopt;
}

Tensor times(const SparseTensor& a, const Tensor& dense) {
  return spmm(a.pointers, a.indices, a.grid, a.values, dense, a.layout == Layout::csc, 0);
}

OptionalTensor mm(Tensor tensor, Tensor dense) {
  const auto a = left_factor(tensor, dense, 2);
  return a ? OptionalTensor(times(*a, dense)) : std::nullopt;
}

OptionalTensor mv(Tensor tensor, Tensor vector) {
  const auto a = left_factor(tensor, vector, 1);
  if (!a) return std::nullopt;
  return spmv(a->pointers, a->indices, a->grid, a->values, vector, a->layout == Layout::csc, 0);
}

bool takes_product(const Tensor& out, const SparseTensor& a, const Tensor& dense) {
  return is_dense_like(out, dense) && out.is_contiguous() &&
         has_shape(out, {a.sizes[0], dense.size(1)});
}

bool mm_into(Tensor out, Tensor tensor, Tensor dense) {
  const auto a = out.numel() <= kMostCopied ? left_factor(tensor, dense, 2) : std::nullopt;
  if (!a || !takes_product(out, *a, dense)) return false;
  torch::stable::copy_(out, times(*a, dense));
  return true;
}

void accumulate(const Tensor& out, const SparseTensor& a, const Tensor& dense) {
  spmm_add(out, a.pointers, a.indices, a.grid, a.values, dense, a.layout == Layout::csc, 1, 0);
}

bool addmm_into(Tensor out, Tensor tensor, Tensor dense) {
  const auto a = left_factor(tensor, dense, 2);
  if (!a || a->count() > kMostAdded || !takes_product(out, *a, dense)) return false;
  accumulate(out, *a, dense);
  return true;
}

OptionalTensor addmm(Tensor addend, Tensor tensor, Tensor dense) {
  if (!is_dense_like(addend, dense) || addend.dim() > 2) return std::nullopt;
  const auto a = left_factor(tensor, dense, 2);
  if (!a || a->count() > kMostAdded) return std::nullopt;
  const Shape shape{a->sizes[0], dense.size(1)};
  for (int64_t dim = 0; dim < addend.dim(); ++dim) {
    const int64_t size = addend.size(dim);
    if (size != 1 && size != shape[dim + 2 - addend.dim()]) return std::nullopt;
  }
  Tensor out = new_tensor(dense, shape);
  accumulate(torch::stable::copy_(out, addend), *a, dense);
  return out;
}

// Sums in float and rounds once, reading `dense` where it lies.
template <class T>
Tensor half_mean(const SparseTensor& a, const Tensor& dense) {
  const Entries pattern = a.pattern();
  require_bounds(pattern);
  const int64_t width = dense.size(1), down = dense.stride(0), across = dense.stride(1);
  const Tensor values = compact(a.values), out = new_tensor(dense, {pattern.rows(), width});
  const T *scales = data<T>(values), *x = data<T>(dense);
  T* const means = mutable_data<T>(out);
  const Buffer<float> scratch(width);
  pattern.with_rows([&](const auto& matrix) {
    vectorized([=, sums = scratch.get()] {
      for (int64_t row = 0; row < matrix.rows; ++row) {
        const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
        std::fill_n(sums, width, 0.0f);
        for (int64_t e = begin; e < end; ++e) {
          const T* from = x + matrix.indices[e] * down;
          for (int64_t k = 0; k < width; ++k)
            sums[k] = add_product(sums[k], scales[e], from[k * across]);
        }
        const float count = std::max<int64_t>(end - begin, 1);
        for (int64_t k = 0; k < width; ++k) means[row * width + k] = convert<T>(sums[k] / count);
      }
    });
  });
  return out;
}

// Of a CSR matrix in floating point.
OptionalTensor mean(Tensor tensor, Tensor dense) {
  const auto a = left_factor(tensor, dense, 2);
  if (!a || a->layout != Layout::csr) return std::nullopt;
  if ((a->count() + a->sizes[0]) * dense.size(1) <= kMostCopied) {
    if (holds<BFloat16>(dense)) return half_mean<BFloat16>(*a, dense);
    if (holds<Half>(dense)) return half_mean<Half>(*a, dense);
  }
  if (!(holds<float>(dense) || holds<double>(dense))) return std::nullopt;
  const Tensor out = times(*a, dense);
  const int64_t width = out.size(1);
  dispatch_over<float, double>(out, [&](auto tag) {
    using T = decltype(tag);
    T* sums = mutable_data<T>(out);
    a->pattern().with_rows([&](const auto& matrix) {
      parallel_ranges(matrix.rows, items_per_task(4 * kGrain, width),
                      [&](int64_t first, int64_t last) {
                        vectorized([=, starts = matrix.pointers] {
                          for (int64_t row = first; row < last; ++row) {
                            const T count = starts[row + 1] - starts[row];
                            for (int64_t k = 0; count > 1 && k < width; ++k)
                              sums[row * width + k] /= count;
                          }
                        });
                      });
    });
  });
  return out;
}

// The matrices of a COO batch are stacked. They multiply one dense matrix, or a stack of them.
OptionalTensor bmm(Tensor tensor, Tensor dense) {
  if (!is_dense_like(dense, tensor) || dense.dim() != 3 || dense.numel() == 0) return std::nullopt;
  const bool is_expanded = dense.stride(0) == 0;
  const auto a = is_expanded || dense.is_contiguous() ? taken_apart(tensor) : std::nullopt;
  if (!a || a->grid.size() != 3 || a->sizes.size() != 3 || a->sizes[0] != dense.size(0) ||
      a->sizes[2] != dense.size(1)) {
    return std::nullopt;
  }
  const Entries batch = a->pattern();
  require_bounds(batch);
  const int64_t count = batch.count, rows = a->sizes[1], inner = a->sizes[2], width = dense.size(2);
  const Tensor coords = new_tensor(a->indices, {2, count});
  int64_t* stacked = mutable_data<int64_t>(coords);
  for (int64_t e = 0; e < count; ++e) {
    stacked[e] = batch.axis(0)[e] * rows + batch.axis(1)[e];
    stacked[count + e] = (is_expanded ? 0 : batch.axis(0)[e] * inner) + batch.axis(2)[e];
  }
  const Tensor right =
      is_expanded ? torch::stable::select(dense, 0, 0) : view(dense, {a->sizes[0] * inner, width});
  const Tensor out = spmm(std::nullopt, coords, {a->sizes[0] * rows, right.size(0)}, a->values,
                          right, false, Facts::kValid);
  return view(out, {a->sizes[0], rows, width});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_whole_mm", TORCH_BOX(&mm));
  m.impl("_whole_mm_out", TORCH_BOX(&mm_into));
  m.impl("_whole_mv", TORCH_BOX(&mv));
  m.impl("_whole_addmm", TORCH_BOX(&addmm));
  m.impl("_whole_addmm_", TORCH_BOX(&addmm_into));
  m.impl("_whole_mean", TORCH_BOX(&mean));
  m.impl("_whole_bmm", TORCH_BOX(&bmm));
}

}  // namespace sparsefix
