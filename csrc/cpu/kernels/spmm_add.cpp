// _spmm_add: out += alpha * A @ dense, or A^T @ dense, in the rows that have entries. For
// coordinates, time is proportional to the entries times the width, whatever the shape.
//
// The matrix is made canonical first, and whatever shares memory with `out` is copied, so nothing
// can fail or change after the first write. One thread then sums each tile of the product on its
// stack, half precision in double, and adds it to `out`.
#include "../support/primitives.h"
#include "../support/product.h"
#include "../support/touched.h"

namespace sparsefix {
namespace {

constexpr int64_t kTileColumns = 128;
constexpr int64_t kTileBytes = 16 << 10;

template <class T>
struct Destination {
  T* corner;
  int64_t down, across;
  double alpha;
};

// Adds row k of `sums` to the row that starts at corner + places[k], unless that place is negative.
template <class T, class Sum>
void add_tile(const Destination<T> out, const int64_t* places, int64_t rows, int64_t columns,
              const Sum* sums) {
  const auto put = [alpha = out.alpha](T& to, Sum sum) {
    to = convert<T>(add_scaled(convert<Sum>(to), sum, alpha));
  };
  vectorized_if<is_real_float<T>>([=] {
    if (out.across == 1 || columns == 1) {
      for (int64_t k = 0; k < rows; ++k) {
        if (places[k] < 0) continue;
        T* __restrict to = out.corner + places[k];
        for (int64_t c = 0; c < columns; ++c) put(to[c], sums[k * columns + c]);
      }
      return;
    }
    for (int64_t c = 0; c < columns; ++c) {
      T* __restrict to = out.corner + c * out.across;
      for (int64_t k = 0; k < rows; ++k) {
        if (places[k] >= 0) put(to[places[k]], sums[k * columns + c]);
      }
    }
  });
}

// The rows [first, last), which go to the rows `names` of `out`, or to their own if there are none.
template <class T, class I>
void add_rows(const RowProduct<T, I>& whole, const int64_t* names, int64_t first, int64_t last,
              const Destination<T>& out) {
  using Sum = std::conditional_t<is_half<T>, double, T>;
  constexpr int64_t kElements = kTileBytes / sizeof(Sum), kMostRows = 256;
  alignas(64) Sum sums[kElements];
  int64_t places[kMostRows];
  const int64_t height = std::min(kMostRows, kElements / std::min(whole.width, kTileColumns));
  for (int64_t top = first; top < last; top += height) {
    const int64_t rows = std::min(height, last - top);
    RowProduct<T, I> tile = whole;
    tile.pointers += top;
    for (int64_t k = 0; k < rows; ++k) {
      const bool empty = tile.pointers[k] == tile.pointers[k + 1];
      places[k] = empty ? -1 : (names ? names[top + k] : top + k) * out.down;
    }
    for (int64_t left = 0; left < whole.width; left += kTileColumns) {
      tile.dense = whole.dense + left;
      tile.width = std::min(kTileColumns, whole.width - left);
      if constexpr (is_half<T>) {
        multiply_plainly(tile, 0, rows, sums);
      } else {
        tile.out = sums;
        multiply_rows(tile, 0, rows);
      }
      add_tile<T>({out.corner + left * out.across, out.down, out.across, out.alpha}, places, rows,
                  tile.width, sums);
    }
  }
}

template <class I>
void add_product(const Rows<I>& matrix, const int64_t* names, const Tensor& values,
                 const DenseRows& dense, const Tensor& out, double alpha) {
  dispatch_value(values, [&](auto tag) {
    using T = Multiplied<decltype(tag)>;
    require(is_real_float<T> || alpha == 1, "alpha must be 1 for this dtype");
    if (dense.width == 0) return;
    RowProduct<T, I> whole = product_of<T>(matrix, values, dense);
    whole.checked = matrix.count;
    const Destination<T> to{mutable_data<T>(out), out.stride(0), out.stride(1), alpha};
    const int64_t grain = std::max<int64_t>(64, (1 << 19) / (dense.width * sizeof(T) + 64));
    parallel_rows(matrix, grain,
                  [&](int64_t first, int64_t last) { add_rows(whole, names, first, last, to); });
  });
}

}  // namespace

void spmm_add(Tensor out, OptionalTensor pointers, Tensor indices, Shape shape, Tensor values,
              Tensor dense, bool transpose, double alpha, int64_t facts) {
  const Entries given(pointers, indices, std::move(shape), facts);
  operands::spmm_add(out, given, values, dense, transpose);
  const int dim = transpose ? 1 : 0;
  if (overlap(out, values)) values = duplicate(values);
  const bool shared = overlap(out, dense);
  const bool pick = shared ? given.count < dense.size(0) : worth_picking(dense, given.count);
  if (shared && !pick) dense = duplicate(dense);
  if (pick || touches_few_rows(dim, given) || given.overlaps(out)) {
    const TouchedRows a(dim, given, values);
    const Factors factors(a.matrix, dense, pick);
    return add_product(factors.matrix, a.names, *a.values, factors.dense, out, alpha);
  }
  Sparse a =
      given.compressed() && !transpose ? Sparse{given, values} : grouped_by(dim, given, values);
  a = canonical(a.pattern, a.values);
  const DenseRows rows(dense);
  a.pattern.with_rows(
      [&](const auto& matrix) { add_product(matrix, nullptr, a.values, rows, out, alpha); });
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spmm_add", TORCH_BOX(&spmm_add)); }

}  // namespace sparsefix
