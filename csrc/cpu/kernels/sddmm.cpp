// _sddmm: out[e] = x[i] . y[j] for each entry (i, j), in time proportional to the entries times the
// width.
//
// Entries are independent, so tasks take equal numbers of them whatever the rows. A long dot
// product is summed in spans, and the spans in double.
#include "../support/primitives.h"
#include "../support/product.h"

namespace sparsefix {
namespace {

constexpr int64_t kSpan = 512;

template <class T>
void dot_block(RowDots<T> dots, T* out) {
  const int64_t width = dots.width, count = dots.count;
  if constexpr (is_real_float<T>) {
    const auto dot = static_cast<const DotKernel<T>&>(vector_kernels().dots).dot;
    Compute<T> sums[kBlock];
    dots.out = sums;
    if (width <= kSpan) {
      dot(dots);
      vectorized([=, from = dots.out] {
        for (int64_t k = 0; k < count; ++k) out[k] = convert<T>(from[k]);
      });
      return;
    }
    double totals[kBlock];
    std::fill_n(totals, count, 0);
    for (int64_t left = 0; left < width; left += dots.width) {
      dots.width = std::min(kSpan, width - left);
      dot(dots);
      dots.x += dots.width, dots.y += dots.width;
      for (int64_t k = 0; k < count; ++k) totals[k] += sums[k];
    }
    for (int64_t k = 0; k < count; ++k) out[k] = convert<T>(totals[k]);
  } else {
    for (int64_t k = 0; k < count; ++k) {
      const T* x = dots.x + dots.rows[k] * dots.x_stride;
      const T* y = dots.y + dots.cols[k] * dots.y_stride;
      Wide<T> sum{};
      for (int64_t c = 0; c < width; ++c) sum = add_product(sum, x[c], y[c]);
      out[k] = convert<T>(sum);
    }
  }
}

}  // namespace

Tensor sddmm(OptionalTensor pointers, Tensor indices, Shape shape, Tensor x_in, Tensor y_in,
             int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  operands::sddmm(pattern, x_in, y_in);
  Tensor out = new_tensor(x_in, {pattern.count});
  const bool picked[] = {worth_picking(x_in, pattern.count), worth_picking(y_in, pattern.count)};
  const DenseRows x(picked[0] ? pattern.pick(0, x_in) : x_in);
  const DenseRows y(picked[1] ? pattern.pick(1, y_in) : y_in);
  dispatch_value(out, [&](auto tag) {
    using T = decltype(tag);
    const T *x_rows = data<T>(x.tensor), *y_rows = data<T>(y.tensor);
    T* results = mutable_data<T>(out);
    const bool prefetch = !picked[1] && worth_prefetching(pattern.cols(), y.stride, sizeof(T));
    const int64_t grain = std::max<int64_t>(16, (1 << 20) / (x.width * sizeof(T) + 128));
    parallel_ranges(pattern.count, grain, [&](int64_t begin, int64_t end) {
      int64_t scratch[2][kBlock];
      for (; begin < end; begin += kBlock) {
        const int64_t stop = std::min(end, begin + kBlock);
        const auto index = [&](int dim) -> const int64_t* {
          if (!picked[dim]) return pattern.coordinate(dim, begin, stop, scratch[dim]);
          std::iota(scratch[dim], scratch[dim] + (stop - begin), begin);
          return scratch[dim];
        };
        const int64_t *rows = index(0), *cols = index(1);
        dot_block<T>({rows, cols, stop - begin, x_rows, y_rows, x.stride, y.stride, x.width,
                      nullptr, prefetch},
                     results + begin);
      }
    });
  });
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_sddmm", TORCH_BOX(&sddmm)); }

}  // namespace sparsefix
