// Solves a triangular system by substitution, in one pass over a CSR or CSC matrix.
//
// Entries of the other triangle are skipped. Columns may be unsorted or repeated. As for a dense
// matrix, a zero on the diagonal gives infinities or NaN. It costs entries x right sides.
#include <complex>

#include "sparse_tensors.h"

namespace sparsefix {
namespace {

// The right sides that one task solves.
constexpr int64_t kStrip = 32;

template <class T>
using Number = std::conditional_t<std::is_same_v<T, Complex<float>>, std::complex<float>,
                                  std::conditional_t<is_complex<T>, std::complex<double>, T>>;

// Which entries of the stored rows count, and whether those rows are the system's columns.
struct Triangle {
  bool is_upper, is_transposed, has_unit_diagonal;
};

// Turns `width` right sides, whose rows are `stride` apart, into their solutions. A `Width` other
// than 0 fixes the width when compiling.
template <int Width, class T, class I>
void substitute(const Rows<I>& a, const T* values, Triangle triangle, T* x, int64_t width,
                int64_t stride) {
  if (Width) width = Width;
  T row_of_x[Width ? Width : kStrip];
  for (int64_t step = 0; step < a.rows; ++step) {
    const int64_t row = triangle.is_upper == triangle.is_transposed ? step : a.rows - 1 - step;
    const int64_t first = a.pointers[row], last = a.pointers[row + 1];
    const auto counts = [=](int64_t col) { return triangle.is_upper ? col > row : col < row; };
    for (int64_t k = 0; k < width; ++k) row_of_x[k] = x[row * stride + k];
    T diagonal{};
    for (int64_t e = first; e < last; ++e) {
      const int64_t col = a.indices[e];
      require_in_bounds(below(col, a.cols));
      if (col == row) {
        diagonal += values[e];
      } else if (!triangle.is_transposed && counts(col)) {
        for (int64_t k = 0; k < width; ++k) row_of_x[k] -= values[e] * x[col * stride + k];
      }
    }
    for (int64_t k = 0; k < width && !triangle.has_unit_diagonal; ++k) row_of_x[k] /= diagonal;
    for (int64_t k = 0; k < width; ++k) x[row * stride + k] = row_of_x[k];
    for (int64_t e = first; e < last && triangle.is_transposed; ++e) {
      const int64_t col = a.indices[e];
      if (!counts(col) || !below(col, a.cols)) continue;
      for (int64_t k = 0; k < width; ++k) x[col * stride + k] -= values[e] * row_of_x[k];
    }
  }
}

OptionalTensor triangular_solve(Tensor tensor, Tensor b, bool upper, bool transpose, bool unit) {
  const bool is_served =
      holds<float>(b) || holds<double>(b) || holds<Complex<float>>(b) || holds<Complex<double>>(b);
  if (!is_served || layout_of(b) != Layout::dense || b.dim() != 2 || b.numel() == 0 ||
      dtype_code(b) != dtype_code(tensor)) {
    return std::nullopt;
  }
  const auto a = taken_apart(tensor);
  if (!a || a->layout == Layout::coo || !a->is_matrix() || a->count() == 0 ||
      a->sizes[0] != a->sizes[1] || a->sizes[0] != b.size(0)) {
    return std::nullopt;
  }
  const Entries pattern = a->pattern();
  require(pattern.count == a->count(), "values and indices differ in length");
  const bool by_columns = a->layout == Layout::csc;
  const Triangle triangle{upper != by_columns, transpose != by_columns, unit};
  const Tensor values = compact(a->values), x = duplicate(b);
  const int64_t width = x.size(1);
  dispatch_over<float, double, Complex<float>, Complex<double>>(x, [&](auto tag) {
    using T = Number<decltype(tag)>;
    const T* entries = data<T>(values);
    T* sides = mutable_data<T>(x);
    pattern.with_rows([&](const auto& rows) {
      if (width == 1) return substitute<1>(rows, entries, triangle, sides, 1, 1);
      parallel_ranges(width, kStrip, [&](int64_t first, int64_t last) {
        substitute<0>(rows, entries, triangle, sides + first, last - first, width);
      });
    });
  });
  return x;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_fast_triangular_solve", TORCH_BOX(&triangular_solve));
}

}  // namespace sparsefix
