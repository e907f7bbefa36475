// The commonest calls along the rows or columns of a compressed matrix, as whole calls. See
// elementwise.cpp.
#include <atomic>

#include "../support/primitives.h"
#include "sparse_tensors.h"

namespace sparsefix {
namespace {

// A CSR or CSC matrix, if `dim` is one of its dimensions. Then `dim` is made to count from 0.
std::optional<SparseTensor> compressed_matrix(const Tensor& tensor, int64_t& dim) {
  if (layout_of(tensor) == Layout::coo || dim < -2 || dim > 1) return std::nullopt;
  dim &= 1;
  return taken_apart(tensor);
}

// The dimension that the pointers run along.
int64_t compressed_dim(const SparseTensor& a) { return a.layout == Layout::csc; }

bool is_float_or_double(const Tensor& tensor) {
  return holds<float>(tensor) || holds<double>(tensor);
}

OptionalTensor sum_along(Tensor tensor, int64_t dim) {
  const auto a = is_float_or_double(tensor) ? compressed_matrix(tensor, dim) : std::nullopt;
  if (!a) return std::nullopt;
  const Tensor one = new_tensor(a->values, {1});
  dispatch_over<float, double>(one, [&](auto tag) { *mutable_data<decltype(tag)>(one) = 1; });
  const Tensor ones = restrided(one, {a->sizes[dim]}, {0});
  return spmv(a->pointers, a->indices, a->grid, a->values, ones, dim == compressed_dim(*a), 0);
}

OptionalTensor softmax_along(Tensor tensor, int64_t dim, bool log) {
  const auto a = is_float_or_double(tensor) ? compressed_matrix(tensor, dim) : std::nullopt;
  if (!a || dim == compressed_dim(*a)) return std::nullopt;
  const auto [pointers, indices, facts] = copy(a->pointers, a->indices, a->grid);
  if (!Facts{facts}.canonical()) return std::nullopt;
  const Tensor values = softmax(pointers, indices, a->grid, a->values, log, facts);
  return put_together(a->layout, a->sizes, pointers, indices, values, true);
}

// Fills `starts` and `pointers` for the wanted rows. False if a number or a pointer is out of
// bounds. It reads no other row's pointers.
template <class I>
bool measure_rows(const Rows<I>& matrix, const int64_t* wanted, int64_t count, int64_t* starts,
                  I* pointers) {
  int64_t total = pointers[0] = 0;
  for (int64_t k = 0; k < count; ++k) {
    const int64_t row = wanted[k] + (wanted[k] < 0 ? matrix.rows : 0);
    if (!below(row, matrix.rows)) return false;
    const int64_t begin = starts[k] = matrix.pointers[row], end = matrix.pointers[row + 1];
    if (begin < 0 || end < begin || end > matrix.count) return false;
    total += end - begin;
    if (total > std::numeric_limits<I>::max() / 2) return false;
    pointers[k + 1] = static_cast<I>(total);
  }
  return true;
}

// Copies in runs of a fixed length, where what lies past a row is free to be overwritten.
template <class T, class I>
void copy_rows(const Rows<I>& out, const int64_t* starts, int64_t first, int64_t last,
               const T* from, int64_t available, T* to) {
  constexpr int64_t kRun = 64 / sizeof(T), kAhead = 8;
  vectorized([=, pointers = out.pointers] {
    for (int64_t row = first, room = pointers[last]; row < last; ++row) {
      __builtin_prefetch(from + starts[std::min(row + kAhead, last - 1)]);
      const int64_t begin = pointers[row], length = pointers[row + 1] - begin;
      if (begin + length + kRun > room || starts[row] + length + kRun > available) {
        std::copy_n(from + starts[row], length, to + begin);
        continue;
      }
      int64_t k = 0;
      do {
        std::memcpy(to + begin + k, from + starts[row] + k, kRun * sizeof(T));
      } while ((k += kRun) < length);
    }
  });
}

// Rows of CSR or columns of CSC, if those are canonical. The others are not read.
OptionalTensor take(Tensor tensor, int64_t dim, Tensor index) {
  if (layout_of(index) != Layout::dense || index.dim() != 1 || !holds<int64_t>(index)) return {};
  const auto a = compressed_matrix(tensor, dim);
  if (!a || dim != compressed_dim(*a) || !a->values.is_contiguous() ||
      !a->indices.is_contiguous() || !a->pointers->is_contiguous()) {
    return std::nullopt;
  }
  const int64_t count = index.numel();
  const Tensor wanted = compact(index), pointers = new_tensor(a->indices, {count + 1});
  const Buffer<int64_t> starts(count);
  const Entries unchecked(a->pointers, a->indices, a->grid, Facts::kValid);
  return unchecked.with_rows([&](const auto& matrix) -> OptionalTensor {
    using I = IndexOf<std::decay_t<decltype(matrix)>>;
    I* const offsets = mutable_data<I>(pointers);
    if (!measure_rows(matrix, data<int64_t>(wanted), count, starts.get(), offsets)) return {};
    const int64_t total = offsets[count];
    const Tensor indices = new_tensor(pointers, {total}), values = new_tensor(a->values, {total});
    I* const columns = mutable_data<I>(indices);
    const Rows<I> out{offsets, columns, count, matrix.cols, total};
    std::atomic<bool> in_order{true};
    dispatch_size(values, [&](auto tag) {
      using T = decltype(tag);
      const T* from = data<T>(a->values);
      T* to = mutable_data<T>(values);
      parallel_rows(out, kGrain / 2, [&](int64_t first, int64_t last) {
        copy_rows(out, starts.get(), first, last, matrix.indices, matrix.count, columns);
        if (!out.canonical(first, last)) in_order = false;
        copy_rows(out, starts.get(), first, last, from, matrix.count, to);
      });
    });
    if (!in_order) return {};
    Shape sizes = a->sizes;
    sizes[dim] = count;
    return put_together(a->layout, sizes, pointers, indices, values, true);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_whole_sum", TORCH_BOX(&sum_along));
  m.impl("_whole_softmax", TORCH_BOX(&softmax_along));
  m.impl("_whole_take", TORCH_BOX(&take));
}

}  // namespace sparsefix
