// _merge: the union of two patterns with sums, or their intersection with products.
//
// merge_plan.cpp finds the size of the result and where everything goes, and this file moves the
// indices and values there. An operand that proves not to be canonical is coalesced first. Time and
// memory are linear in the operands.
#include "merge_plan.h"
#include "primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kPiecesPerTask = 4;

template <class I>
void move_indices(const Piece piece, bool intersect, const I* a, const I* b, I* out) {
  a += piece.begin.a, b += piece.begin.b, out += piece.offset;
  const int64_t a_count = piece.a_count(), b_count = piece.b_count();
  if (intersect) {
#pragma GCC unroll 4
    for (int64_t k = 0; k < piece.size; ++k) out[k] = a[piece.a_map[k]];
    return;
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < a_count; ++k) out[piece.a_map[k]] = a[k];
#pragma GCC unroll 4
  for (int64_t k = 0; k < b_count; ++k) out[piece.b_map[k]] = b[k];
}

// `width` is an integer, or the constant 1.
template <class T, class Width>
void combine(const Piece piece, bool intersect, Width width, const T* a, const T* b, T* out) {
  a += piece.begin.a * width, b += piece.begin.b * width, out += piece.offset * width;
  if (intersect) {
    for (int64_t k = 0; k < piece.size; ++k) {
      const T *x = a + piece.a_map[k] * width, *y = b + piece.b_map[k] * width;
      for (int64_t c = 0; c < width; ++c) out[k * width + c] = mul(x[c], y[c]);
    }
    return;
  }
  std::fill_n(out, piece.size * width, T{});
  for (int64_t k = 0; k < piece.a_count(); ++k) {
    T* to = out + piece.a_map[k] * width;
    for (int64_t c = 0; c < width; ++c) to[c] = a[k * width + c];
  }
  for (int64_t k = 0; k < piece.b_count(); ++k) {
    T* to = out + piece.b_map[k] * width;
    for (int64_t c = 0; c < width; ++c) to[c] = add(to[c], b[k * width + c]);
  }
}

using Combine = void (*)(const Piece&, bool, int64_t, const void*, const void*, void*);

template <class T>
void combine_values(const Piece& piece, bool intersect, int64_t width, const void* a, const void* b,
                    void* out) {
  const auto run = [&](auto elements) {
    combine(piece, intersect, elements, static_cast<const T*>(a), static_cast<const T*>(b),
            static_cast<T*>(out));
  };
  width == 1 ? run(std::integral_constant<int64_t, 1>{}) : run(width);
}

void move_pattern(const Entries& a, const Entries& b, const Piece& piece, bool intersect,
                  int64_t size, void* pointers, void* indices) {
  if (!a.compressed()) {
    for (int64_t dim = 0; dim < a.dims(); ++dim) {
      move_indices(piece, intersect, a.axis(dim), b.axis(dim),
                   static_cast<int64_t*>(indices) + dim * size);
    }
    return;
  }
  a.with_rows([&](const auto& rows) {
    using I = IndexOf<std::decay_t<decltype(rows)>>;
    move_indices(piece, intersect, rows.indices, b.as_rows<I>().indices, static_cast<I*>(indices));
    I* const starts = static_cast<I*>(pointers);
    const auto offset = static_cast<I>(piece.offset);
    if (piece.begin.a + piece.begin.b == 0) starts[0] = 0;
    for (int64_t row = piece.begin.row + 1, last = piece.end.row; row <= last; ++row) {
      starts[row] += offset;
    }
  });
}

using Merged = std::tuple<Tensor, Tensor, Tensor>;

// Gives nothing unless both operands are canonical.
std::optional<Merged> merge_canonical(const Sparse& a, const Sparse& b, bool intersect) {
  // An intersection walks its first operand once more, so that is the shorter one.
  if (intersect && b.pattern.count < a.pattern.count) return merge_canonical(b, a, true);
  const Entries& pattern = a.pattern;
  const Tensor pointers =
      new_tensor(pattern.indices, {pattern.compressed() ? pattern.rows() + 1 : 0});
  const MergePlan plan(pattern, b.pattern, intersect, pointers);
  if (!plan.valid) return std::nullopt;
  if (holds<int32_t>(pointers)) require_fits<int32_t>(plan.size);
  const Tensor indices = new_tensor(pattern.indices, pattern.index_shape(plan.size));
  const Tensor values = new_tensor(a.values, with_tail({plan.size}, a.values));

  Combine combine_piece = nullptr;
  dispatch_value(values, [&](auto tag) { combine_piece = combine_values<decltype(tag)>; });
  const int64_t width = entry_width(values);
  const void *a_values = a.values.const_data_ptr(), *b_values = b.values.const_data_ptr();
  void *to_pointers = pointers.mutable_data_ptr(), *to_indices = indices.mutable_data_ptr();
  void* to_values = values.mutable_data_ptr();
  const int64_t grain = items_per_task(kPiecesPerTask, width);
  parallel_ranges(plan.pieces.size(), grain, [&](int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k) {
      const Piece& piece = plan.pieces[k];
      move_pattern(pattern, b.pattern, piece, intersect, plan.size, to_pointers, to_indices);
      combine_piece(piece, intersect, width, a_values, b_values, to_values);
    }
  });
  return Merged{pointers, indices, values};
}

Merged merge(OptionalTensor a_pointers, Tensor a_indices, Shape a_shape, Tensor a_values,
             OptionalTensor b_pointers, Tensor b_indices, Shape b_shape, Tensor b_values,
             bool intersect) {
  const Entries a(a_pointers, a_indices, std::move(a_shape));
  const Entries b(b_pointers, b_indices, std::move(b_shape));
  require_alike(a, b);
  require_alike(a_values, b_values);
  require_values(a, a_values);
  require_values(b, b_values);
  require(a.shape == b.shape && has_shape(b_values, with_tail({b.count}, a_values)),
          "the operands must have the same shape");
  auto merged = merge_canonical({a, packed(a_values)}, {b, packed(b_values)}, intersect);
  if (!merged) merged = merge_canonical(canonical(a, a_values), canonical(b, b_values), intersect);
  require(merged.has_value(), "the indices changed while in use");
  return *merged;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_merge", TORCH_BOX(&merge)); }

}  // namespace sparsefix
