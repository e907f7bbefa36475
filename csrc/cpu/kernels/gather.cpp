// _gather: out[k] = values[positions[k]], or zeros where the position is -1.
// It moves bytes, so it depends on the size of a dtype alone. The cost is linear in the result.
#include "../support/dense.h"
#include "../support/entries.h"

namespace sparsefix {
namespace {

int64_t checked(int64_t position, int64_t count) {
  require(position >= -1 && position < count, "a position is out of bounds for ", count,
          " entries");
  return position;
}

template <class T, class I>
void gather_range(const T* values, int64_t count, int64_t stride, int64_t width, const I* positions,
                  int64_t begin, int64_t end, T* out) {
  static constexpr T kZero{};
  if (width == 1 && all_below(positions + begin, end - begin, count)) {
#pragma GCC unroll 4
    for (int64_t k = begin; k < end; ++k) out[k] = values[positions[k] * stride];
    return;
  }
  for (int64_t k = begin; k < end; ++k) {
    const int64_t at = checked(positions[k], count);
    if (width == 1) {
      const T* const choices[] = {&kZero, values + std::max<int64_t>(at, 0) * stride};
      out[k] = *choices[at >= 0];
    } else if (at < 0) {
      std::fill_n(out + k * width, width, kZero);
    } else {
      std::copy_n(values + at * stride, width, out + k * width);
    }
  }
}

// For a few of the rows of `values`, which are not contiguous.
template <class I>
Tensor gather_few(const Tensor& values, const I* positions, int64_t wanted) {
  const Buffer<int64_t> rows(wanted);
  const int64_t count = values.size(0);
  for (int64_t k = 0; k < wanted; ++k) rows[k] = checked(positions[k], count);
  return picked_rows(values, rows.get(), wanted);
}

Tensor gather(Tensor values, Tensor positions_in) {
  operands::gather(values, positions_in);
  const Tensor positions = compact(positions_in);
  if (const int64_t wanted = positions.numel(); worth_picking(values, wanted)) {
    return holds<int32_t>(positions) ? gather_few(values, data<int32_t>(positions), wanted)
                                     : gather_few(values, data<int64_t>(positions), wanted);
  }
  const DenseRows rows(values);
  const int64_t count = values.size(0);
  Tensor out = new_values(values, positions.numel());
  dispatch_index(positions, [&](auto index) {
    dispatch_size(values, [&](auto tag) {
      using T = decltype(tag);
      const auto* at = data<decltype(index)>(positions);
      const T* from = data<T>(rows.tensor);
      T* to = mutable_data<T>(out);
      const int64_t grain = items_per_task(4 * kGrain, rows.width + 3);
      parallel_ranges(positions.numel(), grain, [&](int64_t begin, int64_t end) {
        gather_range(from, count, rows.stride, rows.width, at, begin, end, to);
      });
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_gather", TORCH_BOX(&gather)); }

}  // namespace sparsefix
