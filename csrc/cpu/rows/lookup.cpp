// _find: where a canonical matrix stores each (row, column), or -1, by bisection in that row.
// _spread: out[e] = vector[the row, or the column, of entry e].
// _align: the union of two canonical patterns, with each operand's values on it.
#include "../support/merge_plan.h"
#include "rows.h"

namespace sparsefix::rows {
namespace {

constexpr int64_t kGroup = 16;  // searches that advance in turn, so that their loads overlap

template <class I>
void find_group(const Rows<I>& matrix, const int64_t* row, const int64_t* column, int64_t count,
                int64_t* out) {
  int64_t at[kGroup], length[kGroup], longest = 0;
  for (int64_t k = 0; k < count; ++k) {
    const int64_t begin = matrix.pointers[row[k]];
    length[k] = matrix.pointers[row[k] + 1] - begin;
    at[k] = std::min(begin, matrix.count - 1);
    longest = std::max(longest, length[k]);
  }
  for (; longest > 1; longest -= longest / 2) {
    for (int64_t k = 0; k < count; ++k) {
      const int64_t half = length[k] >> 1;
      at[k] += half & -static_cast<int64_t>(matrix.indices[at[k] + half] <= column[k]);
      length[k] -= half;
    }
  }
  for (int64_t k = 0; k < count; ++k) {
    out[k] = at[k] | -static_cast<int64_t>((length[k] == 0) | (matrix.indices[at[k]] != column[k]));
  }
}

Tensor find(OptionalTensor pointers, Tensor indices, Shape shape, Tensor rows_in, Tensor columns_in,
            int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require_canonical(pattern);
  const Operand operand(pattern);
  const int64_t count = rows_in.numel();
  require(holds<int64_t>(rows_in) && holds<int64_t>(columns_in) && has_shape(rows_in, {count}) &&
              has_shape(columns_in, {count}),
          "rows and columns must be int64 vectors of one length");
  const Tensor rows = compact(rows_in), columns = compact(columns_in);
  const Tensor out = new_tensor(rows, {count});
  const int64_t *row = data<int64_t>(rows), *column = data<int64_t>(columns);
  int64_t* positions = mutable_data<int64_t>(out);
  operand.with_rows([&](const auto& matrix) {
    parallel_ranges(count, kGrain / 16, [&](int64_t begin, int64_t end) {
      require_in_bounds(all_below(row + begin, end - begin, matrix.rows));
      if (matrix.count == 0) return std::fill(positions + begin, positions + end, -1);
      for (int64_t k = begin; k < end; k += kGroup) {
        find_group(matrix, row + k, column + k, std::min(kGroup, end - k), positions + k);
      }
    });
  });
  return out;
}

Tensor spread(OptionalTensor pointers, Tensor indices, Shape shape, Tensor given, int64_t axis,
              int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require(pattern.dims() == 2 && below(axis, 2) && has_shape(given, {pattern.shape[axis]}),
          "expected a matrix, and one element for each of its rows or columns");
  const int64_t stride = given.stride(0);
  const Tensor out = new_tensor(given, {pattern.count});
  dispatch_size(out, [&](auto tag) {
    using T = decltype(tag);
    const T* vector = data<T>(given);
    T* to = mutable_data<T>(out);
    if constexpr (sizeof(T) == 4 || sizeof(T) == 8) {
      if (pointers && axis == 0) {
        return pattern.with_rows([&](const auto& matrix) {
          parallel_rows(matrix, 4 * kGrain, [&](int64_t first, int64_t last) {
            fill_rows(matrix.pointers, first, last, to,
                      [=](int64_t row) { return vector[row * stride]; });
          });
        });
      }
    }
    parallel_ranges(pattern.count, 2 * kGrain, [=, &pattern](int64_t begin, int64_t end) {
      int64_t scratch[kBlock];
      for (; begin < end; begin += kBlock) {
        const int64_t length = std::min(kBlock, end - begin);
        const int64_t* line = pattern.coordinate(axis, begin, begin + length, scratch);
#pragma GCC unroll 4
        for (int64_t k = 0; k < length; ++k) to[begin + k] = vector[line[k] * stride];
      }
    });
  });
  return out;
}

template <class T>
void scatter(const T* from, const uint16_t* map, int64_t count, T* out) {
#pragma GCC unroll 8
  for (int64_t k = 0; k < count; ++k) out[map[k]] = from[k];
}

// Writes one operand's share of a piece of the union: zeros elsewhere, or positions and -1.
void place(const Payload& payload, int64_t begin, int64_t count, const uint16_t* map,
           const Piece& piece, uint8_t* out) {
  out += piece.offset * payload.size;
  std::fill_n(out, piece.size * payload.size, payload.values ? 0 : 0xff);
  if (!payload.values) {
    for (int64_t k = 0; k < count; ++k) reinterpret_cast<int64_t*>(out)[map[k]] = begin + k;
    return;
  }
  dispatch_size(*payload.values, [&](auto tag) {
    using T = decltype(tag);
    scatter(reinterpret_cast<const T*>(payload.bytes) + begin, map, count,
            reinterpret_cast<T*>(out));
  });
}

void place_pattern(const Entries& a, const Entries& b, const Piece& piece, int64_t size,
                   void* pointers, void* indices) {
  const auto both = [&](const auto* from_a, const auto* from_b, auto* to) {
    scatter(from_a + piece.begin.a, piece.a_map, piece.a_count(), to + piece.offset);
    scatter(from_b + piece.begin.b, piece.b_map, piece.b_count(), to + piece.offset);
  };
  if (!a.compressed()) {
    for (int64_t dim = 0; dim < a.dims(); ++dim) {
      both(a.axis(dim), b.axis(dim), static_cast<int64_t*>(indices) + dim * size);
    }
    return;
  }
  a.with_rows([&](const auto& matrix) {
    using I = IndexOf<std::decay_t<decltype(matrix)>>;
    both(matrix.indices, b.as_rows<I>().indices, static_cast<I*>(indices));
    I* const starts = static_cast<I*>(pointers);
    if (piece.begin.a + piece.begin.b == 0) starts[0] = 0;
    for (int64_t row = piece.begin.row + 1; row <= piece.end.row; ++row) {
      starts[row] += static_cast<I>(piece.offset);
    }
  });
}

// The last result is false, and the others mean nothing, unless both patterns are canonical.
std::tuple<Tensor, Tensor, Tensor, Tensor, bool> align(OptionalTensor a_pointers, Tensor a_indices,
                                                       OptionalTensor a_values,
                                                       OptionalTensor b_pointers, Tensor b_indices,
                                                       OptionalTensor b_values, Shape shape,
                                                       int64_t a_facts, int64_t b_facts) {
  const Entries a(a_pointers, a_indices, shape, a_facts), b(b_pointers, b_indices, shape, b_facts);
  require_alike(a, b);
  const Payload left(a, a_values), right(b, b_values);
  const Tensor pointers = a.new_pointers();
  const MergePlan plan(a, b, false, pointers);
  if (!plan.valid) return {pointers, pointers, pointers, pointers, false};
  if (holds<int32_t>(pointers)) require_fits<int32_t>(plan.size);
  const Tensor indices = a.new_indices(plan.size);
  const Tensor x = left.new_array(indices, plan.size), y = right.new_array(indices, plan.size);
  void *to_pointers = pointers.mutable_data_ptr(), *to_indices = indices.mutable_data_ptr();
  uint8_t *to_x = mutable_data<uint8_t>(x), *to_y = mutable_data<uint8_t>(y);
  parallel_ranges(plan.pieces.size(), 4, [&](int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k) {
      const Piece& piece = plan.pieces[k];
      place_pattern(a, b, piece, plan.size, to_pointers, to_indices);
      place(left, piece.begin.a, piece.a_count(), piece.a_map, piece, to_x);
      place(right, piece.begin.b, piece.b_count(), piece.b_map, piece, to_y);
    }
  });
  return {x, y, pointers, indices, true};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_find", TORCH_BOX(&find));
  m.impl("_spread", TORCH_BOX(&spread));
  m.impl("_align", TORCH_BOX(&align));
}

}  // namespace sparsefix::rows
