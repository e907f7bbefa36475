// _join: canonical matrices below each other, beside each other, or along a diagonal.
//
// The pointers of the result follow from those of the pieces, so one pass checks and copies the
// entries. It declines pieces that are not canonical.
#include <atomic>

#include "rows.h"

namespace sparsefix::rows {
namespace {

template <class I>
struct Piece {
  Rows<I> matrix;
  const Payload* payload;
  int64_t row, column, entry;  // how many of each the pieces before it have
  bool is_known;               // to be canonical

  bool canonical(int64_t first, int64_t last) const {
    return is_known || matrix.canonical(first, last);
  }
};

// Copies the entries [begin, begin + length) of a piece to `at`. The result is free up to `room`.
template <class I>
inline void copy_entries(const Piece<I>& piece, int64_t begin, int64_t length, I* columns,
                         uint8_t* values, int64_t at, int64_t room) {
  const int64_t slack = std::min(room - at, piece.matrix.count - begin) - length;
  const int64_t size = piece.payload->size;
  copy_run(piece.matrix.indices + begin, length, columns + at, slack, static_cast<I>(piece.column));
  if (const uint8_t* from = piece.payload->bytes) {
    copy_run(from + begin * size, length * size, values + at * size, slack * size);
  } else {
    int64_t* positions = reinterpret_cast<int64_t*>(values) + at;
    std::iota(positions, positions + length, piece.entry + begin);
  }
}

template <class I>
bool place_below(const std::vector<Piece<I>>& pieces, const Result<I>& out) {
  for (const Piece<I>& piece : pieces) {
    const I *from = piece.matrix.pointers + 1, before = static_cast<I>(piece.entry);
    I* to = out.pointers + piece.row + 1;
    parallel_ranges(piece.matrix.rows, 4 * kGrain, [=](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) to[row] = from[row] + before;
    });
  }
  std::atomic<bool> in_order{true};
  parallel_rows(out.as_rows(), kGrain, [&](int64_t first, int64_t last) {
    const auto ends_before = [=](const Piece<I>& p) { return p.row + p.matrix.rows <= first; };
    auto piece = std::partition_point(pieces.begin(), pieces.end(), ends_before);
    for (int64_t row = first; row < last && in_order; ++piece) {
      const int64_t stop = std::min(last, piece->row + piece->matrix.rows);
      if (!piece->canonical(row - piece->row, stop - piece->row)) return in_order.store(false);
      vectorized([=, &out, at = int64_t{out.pointers[row]}, end = int64_t{out.pointers[stop]}] {
        copy_entries(*piece, at - piece->entry, end - at, out.columns, out.values, at, end);
      });
      row = stop;
    }
    out.label(out.pointers + first, first, last - first);
  });
  return in_order;
}

template <class I>
bool place_beside(const std::vector<Piece<I>>& pieces, const Result<I>& out) {
  I* const pointers = out.pointers;
  parallel_ranges(out.as_rows().rows, kGrain, [&](int64_t first, int64_t last) {
    std::fill(pointers + first + 1, pointers + last + 1, 0);
    for (const Piece<I>& piece : pieces) {
      const I* from = piece.matrix.pointers;
      for (int64_t row = first + 1; row <= last; ++row) pointers[row] += from[row];
    }
  });
  std::atomic<bool> in_order{true};
  parallel_rows(out.as_rows(), kGrain, [&](int64_t first, int64_t last) {
    for (const Piece<I>& piece : pieces) {
      if (!in_order || !piece.canonical(first, last)) return in_order.store(false);
    }
    vectorized([=, &pieces, columns = out.columns, values = out.values] {
      for (int64_t row = first, at = pointers[first], room = pointers[last]; row < last; ++row) {
        for (const Piece<I>& piece : pieces) {
          const int64_t begin = piece.matrix.pointers[row];
          const int64_t length = piece.matrix.pointers[row + 1] - begin;
          copy_entries(piece, begin, length, columns, values, at, room);
          at += length;
        }
      }
    });
    out.label(pointers + first, first, last - first);
  });
  return in_order;
}

// `pointers` is empty for coordinates, and `values` for positions. `shapes` has two sizes a piece.
// A piece starts below the one before it if `down`, and to its right if `across`.
Found join(std::vector<Tensor> pointers, std::vector<Tensor> indices, Shape shapes,
           std::vector<Tensor> values, bool down, bool across, Shape facts) {
  const size_t count = indices.size();
  require(count > 0 && shapes.size() == 2 * count && facts.size() == count && (down || across) &&
              (pointers.empty() || pointers.size() == count) &&
              (values.empty() || values.size() == count),
          "expected the same arguments for every piece");
  std::vector<Entries> patterns;
  std::vector<Operand> operands;
  std::vector<Payload> payloads;
  for (size_t k = 0; k < count; ++k) {
    const Entries& pattern =
        patterns.emplace_back(pointers.empty() ? OptionalTensor() : pointers[k], indices[k],
                              Shape{shapes[2 * k], shapes[2 * k + 1]}, facts[k]);
    require_alike(patterns[0], pattern);
    require((down || pattern.rows() == shapes[0]) && (across || pattern.cols() == shapes[1]),
            "the sizes of the pieces must match");
    if (!values.empty()) require_alike(values[0], values[k]);
    if (!operands.emplace_back(pattern).has_rows()) return declined(indices[0]);
    payloads.emplace_back(pattern, values.empty() ? OptionalTensor() : values[k]);
  }
  return operands[0].with_rows([&](const auto& leading) {
    using I = IndexOf<std::decay_t<decltype(leading)>>;
    std::vector<Piece<I>> pieces;
    int64_t rows = 0, cols = 0, entries = 0;
    for (size_t k = 0; k < count; ++k) {
      const Rows<I> matrix = operands[k].as_rows<I>();
      pieces.push_back({matrix, &payloads[k], down ? rows : 0, across ? cols : 0, entries,
                        patterns[k].facts.canonical()});
      rows = pieces[k].row + matrix.rows, entries += matrix.count;
      if (__builtin_add_overflow(pieces[k].column, matrix.cols, &cols) ||
          cols > std::numeric_limits<I>::max()) {
        return declined(indices[0]);
      }
    }
    Result<I> out(patterns[0], rows, cols);
    out.allocate(entries, payloads[0]);
    const bool in_order = down ? place_below(pieces, out) : place_beside(pieces, out);
    return in_order ? out.finish(true) : declined(indices[0]);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_join", TORCH_BOX(&join)); }

}  // namespace sparsefix::rows
