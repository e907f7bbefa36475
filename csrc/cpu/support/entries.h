// Reading a pattern of either form. A *key* is an entry's position in row-major order.
#pragma once

#include <functional>
#include <numeric>
#include <utility>

#include "../../common/operands.h"
#include "../../vector/simd.h"
#include "buffers.h"
#include "dense.h"
#include "parallel.h"

namespace sparsefix {

// Entries are decoded this many at a time, into arrays on the stack.
inline constexpr int64_t kBlock = 1024;

// The entries in a task that spends a few cycles on each.
inline constexpr int64_t kGrain = 16 * kBlock;

inline bool below(int64_t index, int64_t bound) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(bound);
}

// Calls body(k) for every k below `count`, and before each eight of them ahead(k), to prefetch.
template <class Ahead, class F>
void for_each_line(int64_t count, Ahead ahead, F body) {
  int64_t k = 0;
  for (; k + 8 <= count; k += 8) {
    ahead(k);
#pragma GCC unroll 8
    for (int step = 0; step < 8; ++step) body(k + step);
  }
  for (; k < count; ++k) body(k);
}

inline void require_in_bounds(bool in_bounds) { require(in_bounds, "an index is out of bounds"); }

// Whether 0 <= indices[k] < bound for every k below `count`.
template <class I>
bool all_below(const I* indices, int64_t count, int64_t bound);

bool increase_strictly(const int64_t* keys, int64_t count);

// A compressed pattern with valid pointers. Its indices are not checked yet.
template <class I>
struct Rows {
  const I* pointers;
  const I* indices;
  int64_t rows, cols, count;

  // The row that holds an entry.
  int64_t row_of(int64_t entry) const {
    return std::upper_bound(pointers, pointers + rows, entry) - pointers - 1;
  }

  // The first row with at least `cost` entries and rows before it.
  int64_t row_at_cost(int64_t cost) const {
    int64_t low = 0, high = rows;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      const bool before = pointers[middle] + middle < cost;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    return low;
  }

  // Whether the indices of rows [first, last) are in bounds, and increase strictly in each row.
  // If there is a `copy`, those indices are written to their places in it on the way.
  bool canonical(int64_t first, int64_t last, I* copy = nullptr) const;

  // out[k] = the row of entry begin + k, for the entries [begin, end).
  void expand(int64_t begin, int64_t end, int64_t* out) const;
};

// Ranges of rows with about `grain` entries and rows each, which start at multiples of `step`.
// Some may be empty.
template <class I>
struct RowRanges {
  RowRanges(const Rows<I>& matrix_in, int64_t grain, int64_t step_in = 1)
      : matrix(matrix_in), step(step_in), count(ceil_div(matrix.count + matrix.rows, grain)) {}

  std::pair<int64_t, int64_t> operator[](int64_t range) const {
    return {start(range), start(range + 1)};
  }

  int64_t start(int64_t range) const {
    if (range == 0 || range == count) return range == 0 ? 0 : matrix.rows;
    const int64_t row = matrix.row_at_cost(part_start(matrix.count + matrix.rows, count, range));
    return step > 1 ? row / step * step : row;
  }

  const Rows<I>& matrix;
  const int64_t step, count;
};

// Calls body(first, last) on each of those ranges that has a row.
template <class I, class F>
void parallel_rows(const Rows<I>& matrix, int64_t grain, const F& body) {
  const RowRanges<I> ranges(matrix, grain);
  parallel_tasks(ranges.count, [&](int64_t task) {
    const auto [first, last] = ranges[task];
    if (first < last) body(first, last);
  });
}

// A pattern whose pointers, if it has any, are valid. Its indices are checked as they are decoded.
class Entries : public Pattern {
 public:
  explicit Entries(Pattern pattern);
  Entries(const OptionalTensor& pointers_in, const Tensor& indices_in, Shape shape_in,
          int64_t known = 0)
      : Entries(Pattern(pointers_in, indices_in, std::move(shape_in), known, adjacent)) {}

  // A pattern of this form and shape, from arrays that a kernel has made canonical.
  Entries canonical_like(const OptionalTensor& new_pointers, const Tensor& new_indices) const {
    return {compressed() ? new_pointers : std::nullopt, new_indices, shape, Facts::kCanonical};
  }

  // The arrays of a result of this form and shape. Coordinates have empty pointers.
  Tensor new_pointers() const { return new_tensor(indices, {compressed() ? rows() + 1 : 0}); }
  Tensor new_indices(int64_t entries) const {
    return compressed() ? new_tensor(indices, {entries}) : new_tensor(indices, {dims(), entries});
  }

  // The number of keys that the shape allows.
  int64_t positions() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  }

  bool overlaps(const Tensor& other) const {
    return overlap(other, indices) || (compressed() && overlap(other, *pointers));
  }

  template <class I>
  Rows<I> as_rows() const {
    return {static_cast<const I*>(pointers_), static_cast<const I*>(indices_), rows(), cols(),
            count};
  }

  // Calls body(Rows<I>) on a compressed pattern.
  template <class F>
  auto with_rows(F&& body) const {
    require(compressed(), "expected a compressed pattern");
    return narrow_ ? body(as_rows<int32_t>()) : body(as_rows<int64_t>());
  }

  // One dimension of a coordinate pattern.
  const int64_t* axis(int64_t dim) const {
    return static_cast<const int64_t*>(indices_) + dim * pitch_;
  }

  // The keys of the entries [begin, end). Throws if an index is out of bounds.
  void keys(int64_t begin, int64_t end, int64_t* out) const { keys(begin, end, shape, out); }

  // The same, as if the pattern had the shape `radices`, which is no smaller than its own.
  void keys(int64_t begin, int64_t end, const Shape& radices, int64_t* out) const;

  // The key of one entry of a coordinate pattern; any number if it is out of bounds.
  int64_t key(int64_t entry) const {
    uint64_t key = 0;
    for (int64_t dim = 0; dim < dims(); ++dim) key = key * shape[dim] + axis(dim)[entry];
    return static_cast<int64_t>(key);
  }

  // One coordinate of the entries [begin, end) of a matrix, either in place or in `scratch`.
  // Throws if it is out of bounds.
  const int64_t* coordinate(int dim, int64_t begin, int64_t end, int64_t* scratch) const;

  // For each entry of a matrix, the row of `dense` that its coordinate `dim` names.
  Tensor pick(int dim, const Tensor& dense) const {
    const Buffer<int64_t> scratch(count);
    return picked_rows(dense, coordinate(dim, 0, count, scratch.get()), count);
  }

 private:
  // PyTorch's own coalesce leaves gaps between the rows of coordinates. Those are read in place.
  static Tensor adjacent(const Tensor& array) {
    return array.dim() == 2 && array.stride(1) == 1 ? array : compact(array);
  }

  const void* pointers_;
  const void* indices_;
  int64_t pitch_;  // from one dimension's coordinates to the next
  bool narrow_;
};

template <class R>
using IndexOf = std::remove_const_t<std::remove_pointer_t<decltype(R::indices)>>;

}  // namespace sparsefix
