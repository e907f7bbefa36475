// _merge: the union of two patterns with sums, or their intersection with products.
//
// merge_plan.cpp finds the size of the result and where everything goes, and this file moves the
// indices and values there. An operand that proves not to be canonical is coalesced first. Time and
// memory are linear in the operands. Two operands with the same entries need no plan.
#include <atomic>
#include <cstring>

#include "../support/merge_plan.h"
#include "../support/primitives.h"

namespace sparsefix {
namespace {

constexpr int64_t kPiecesPerTask = 4;
constexpr int64_t kAhead = 256;  // entries between a prefetch and its use

// out[map[k]] = from[k]. The processor's own prefetching does not keep up with so short a loop.
template <class T>
void spread(const T* from, const uint16_t* map, int64_t count, T* out) {
  const auto ahead = [=](int64_t k) {
    __builtin_prefetch(from + k + kAhead);
    __builtin_prefetch(out + map[k] + kAhead);
  };
  for_each_line(count, ahead, [=](int64_t k) { out[map[k]] = from[k]; });
}

template <class I>
void move_indices(const Piece piece, bool intersect, const I* a, const I* b, I* out) {
  a += piece.begin.a, b += piece.begin.b, out += piece.offset;
  if (intersect) {
    const auto ahead = [=](int64_t k) { __builtin_prefetch(a + piece.a_map[k] + kAhead); };
    for_each_line(piece.size, ahead, [=](int64_t k) { out[k] = a[piece.a_map[k]]; });
  } else {
    spread(a, piece.a_map, piece.a_count(), out);
    spread(b, piece.b_map, piece.b_count(), out);
  }
}

template <class T>
void combine_scalars(const Piece piece, bool intersect, const T* a, const T* b, T* out) {
  const uint16_t *a_map = piece.a_map, *b_map = piece.b_map;
  if (intersect) {
    for (int64_t k = 0; k < piece.size; ++k) out[k] = mul(a[a_map[k]], b[b_map[k]]);
    return;
  }
  std::fill_n(out, piece.size, T{});
  spread(a, a_map, piece.a_count(), out);
  for_each_line(
      piece.b_count(), [=](int64_t k) { __builtin_prefetch(b + k + kAhead); },
      [=](int64_t k) { out[b_map[k]] = add(out[b_map[k]], b[k]); });
}

template <class T>
void combine_rows(const Piece piece, bool intersect, int64_t width, const T* a, const T* b,
                  T* out) {
  if (intersect) {
    for (int64_t k = 0; k < piece.size; ++k) {
      const T *x = a + piece.a_map[k] * width, *y = b + piece.b_map[k] * width;
      for (int64_t c = 0; c < width; ++c) out[k * width + c] = mul(x[c], y[c]);
    }
    return;
  }
  for (int64_t k = 0, i = 0, j = 0; k < piece.size; ++k, out += width) {
    const bool in_a = i < piece.a_count() && piece.a_map[i] == k;
    const bool in_b = j < piece.b_count() && piece.b_map[j] == k;
    const T *x = a + i * width, *y = b + j * width;
    if (in_a && in_b) {
      for (int64_t c = 0; c < width; ++c) out[c] = add(x[c], y[c]);
    } else {
      std::copy_n(in_a ? x : y, width, out);
    }
    i += in_a, j += in_b;
  }
}

using Combine = void (*)(const Piece&, bool, int64_t, const void*, const void*, void*);

template <class T>
void combine(const Piece& piece, bool intersect, int64_t width, const void* a_values,
             const void* b_values, void* values) {
  const T* a = static_cast<const T*>(a_values) + piece.begin.a * width;
  const T* b = static_cast<const T*>(b_values) + piece.begin.b * width;
  T* out = static_cast<T*>(values) + piece.offset * width;
  if (width == 1) return combine_scalars(piece, intersect, a, b, out);
  combine_rows(piece, intersect, width, a, b, out);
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
std::optional<Merged> merge_canonical(const Entries& a, const Tensor& a_given, const Entries& b,
                                      const Tensor& b_given, bool intersect) {
  // An intersection walks its first operand once more, so that is the shorter one.
  if (intersect && b.count < a.count) return merge_canonical(b, b_given, a, a_given, true);
  const Tensor pointers = a.new_pointers();
  const MergePlan plan(a, b, intersect, pointers);
  if (!plan.valid) return std::nullopt;
  if (holds<int32_t>(pointers)) require_fits<int32_t>(plan.size);
  const Tensor indices = a.new_indices(plan.size);
  const Tensor values = new_values(a_given, plan.size);
  const Tensor a_packed = compact(a_given), b_packed = compact(b_given);

  Combine combine_piece = nullptr;
  dispatch_value(values, [&](auto tag) { combine_piece = combine<decltype(tag)>; });
  const int64_t width = entry_width(values);
  const void *a_values = a_packed.const_data_ptr(), *b_values = b_packed.const_data_ptr();
  void *to_pointers = pointers.mutable_data_ptr(), *to_indices = indices.mutable_data_ptr();
  void* to_values = values.mutable_data_ptr();
  const int64_t grain = items_per_task(kPiecesPerTask, width);
  parallel_ranges(plan.pieces.size(), grain, [&](int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k) {
      const Piece& piece = plan.pieces[k];
      move_pattern(a, b, piece, intersect, plan.size, to_pointers, to_indices);
      combine_piece(piece, intersect, width, a_values, b_values, to_values);
    }
  });
  return Merged{values, pointers, indices};
}

bool have_equal_bytes(const void* a, const void* b, int64_t bytes) {
  std::atomic<bool> equal{true};
  const auto compare = [&](int64_t begin, int64_t end) {
    const auto *x = static_cast<const char*>(a), *y = static_cast<const char*>(b);
    if (equal && std::memcmp(x + begin, y + begin, end - begin) != 0) equal = false;
  };
  if (a == b || bytes == 0) return true;
  compare(0, std::min(bytes, kBlock));  // most patterns differ here, and wake no thread
  if (equal && bytes > kBlock) parallel_ranges(bytes, 32 * kGrain, compare);
  return equal;
}

bool have_same_entries(const Entries& a, const Entries& b) {
  if (a.count != b.count) return false;
  if (!a.compressed()) {
    for (int64_t dim = 0; dim < a.dims(); ++dim) {
      if (!have_equal_bytes(a.axis(dim), b.axis(dim), a.count * sizeof(int64_t))) return false;
    }
    return true;
  }
  return a.with_rows([&](const auto& x) {
    using I = IndexOf<std::decay_t<decltype(x)>>;
    const auto y = b.as_rows<I>();
    return have_equal_bytes(x.indices, y.indices, x.count * sizeof(I)) &&
           have_equal_bytes(x.pointers, y.pointers, (x.rows + 1) * sizeof(I));
  });
}

// Pairs the values of two operands on one pattern by position. Gives nothing unless it is
// canonical.
std::optional<Merged> merge_alike(const Entries& pattern, const Tensor& a_given,
                                  const Tensor& b_given, bool intersect) {
  const auto [pointers, indices, facts] = copy(pattern.pointers, pattern.indices, pattern.shape);
  if (!Facts{facts}.canonical()) return std::nullopt;
  const Tensor values = new_values(a_given, pattern.count);
  const Tensor a_packed = compact(a_given), b_packed = compact(b_given);
  dispatch_value(values, [&](auto tag) {
    using T = decltype(tag);
    const T *a = data<T>(a_packed), *b = data<T>(b_packed);
    T* out = mutable_data<T>(values);
    parallel_ranges(values.numel(), 4 * kGrain, [=](int64_t begin, int64_t end) {
      if (intersect) {
        for (int64_t k = begin; k < end; ++k) out[k] = mul(a[k], b[k]);
      } else {
        for (int64_t k = begin; k < end; ++k) out[k] = add(a[k], b[k]);
      }
    });
  });
  return Merged{values, pointers, indices};
}

}  // namespace

Merged merge(OptionalTensor a_pointers, Tensor a_indices, Shape a_shape, Tensor a_values,
             OptionalTensor b_pointers, Tensor b_indices, Shape b_shape, Tensor b_values,
             bool intersect, int64_t a_facts, int64_t b_facts) {
  const Entries a(a_pointers, a_indices, std::move(a_shape), a_facts);
  const Entries b(b_pointers, b_indices, std::move(b_shape), b_facts);
  operands::merge(a, a_values, b, b_values);
  // A short pattern is checked in less time than a failed attempt takes.
  const auto promising = [](const Entries& pattern) {
    return pattern.count <= kBlock / 4 ? is_canonical(pattern)
                                       : !pattern.facts.has(Facts::kDisordered);
  };
  std::optional<Merged> merged;
  if (promising(a) && promising(b)) {
    merged = have_same_entries(a, b) ? merge_alike(a, a_values, b_values, intersect)
                                     : merge_canonical(a, a_values, b, b_values, intersect);
  }
  if (!merged) {
    const Sparse left = canonical(a, a_values), right = canonical(b, b_values);
    merged = merge_canonical(left.pattern, left.values, right.pattern, right.values, intersect);
  }
  require(merged.has_value(), "the indices changed while in use");
  return std::move(*merged);
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_merge", TORCH_BOX(&merge)); }

}  // namespace sparsefix
