// What the kernels on compressed rows share: their operand, their result, and short copies.
// torchsparsefix/_primitives/rows.py declares the kernels.
#pragma once

#include <cstring>

#include "../support/primitives.h"

namespace sparsefix::rows {

// Values (or positions), pointers, indices, and the facts of that pattern.
using Found = std::tuple<Tensor, Tensor, Tensor, int64_t>;

// 64 bytes of T, at any address.
template <class T>
struct LineOf {
  typedef T type __attribute__((vector_size(64), aligned(1), may_alias));
};

// Whether the rows of a coordinate matrix are in bounds and never decrease.
bool has_sorted_rows(const Entries& pattern);

// A matrix of either form as compressed rows. Coordinates have none unless their rows are sorted.
class Operand {
 public:
  explicit Operand(const Entries& pattern);

  bool has_rows() const { return has_rows_; }

  template <class I>
  Rows<I> as_rows() const {
    require(has_rows_, "the rows must be sorted");
    if constexpr (std::is_same_v<I, int64_t>) {
      if (pointers_.get()) return {pointers_.get(), columns_, rows_, cols_, count_};
    }
    return {static_cast<const I*>(given_), reinterpret_cast<const I*>(columns_), rows_, cols_,
            count_};
  }

  template <class F>
  auto with_rows(F&& body) const {
    return narrow_ ? body(as_rows<int32_t>()) : body(as_rows<int64_t>());
  }

 private:
  Buffer<int64_t> pointers_;
  const void* given_ = nullptr;
  const int64_t* columns_;
  int64_t rows_, cols_, count_;
  bool narrow_, has_rows_ = true;
};

// What moves with each entry: its value, or without values its position, for autograd to gather by.
struct Payload {
  Payload(const Entries& pattern, const OptionalTensor& given);

  Tensor new_array(const Tensor& indices, int64_t count) const {
    return new_tensor(indices, {count}, values ? dtype_code(*values) : dtype_code<int64_t>());
  }

  // out[at + k] = the payload of entry base + entries[k].
  void gather(int64_t base, const int32_t* entries, int64_t count, uint8_t* out, int64_t at) const;

  OptionalTensor values;
  const uint8_t* bytes = nullptr;
  int64_t size = sizeof(int64_t);
};

// to[k] = from[k] + shift for k below `length`. Up to `slack` elements past both runs may be read
// and overwritten, so that short runs of any length take the same branches.
template <class T>
inline void copy_run(const T* from, int64_t length, T* to, int64_t slack, T shift = 0) {
  using Unsigned = std::make_unsigned_t<T>;
  using Line = typename LineOf<Unsigned>::type;
  constexpr int64_t kLine = 64 / sizeof(T);
  if (slack < kLine) {
    for (int64_t k = 0; k < length; ++k) to[k] = from[k] + shift;
    return;
  }
  int64_t k = 0;
  do {
    *reinterpret_cast<Line*>(to + k) =
        *reinterpret_cast<const Line*>(from + k) + static_cast<Unsigned>(shift);
  } while ((k += kLine) < length);
}

// Gives each entry of the rows [first, last) the unsigned integer of_row(row).
template <class T, class I, class F>
void fill_rows(const I* pointers, int64_t first, int64_t last, T* out, F of_row) {
  vectorized([=] {
    using Line = typename LineOf<T>::type;
    constexpr int64_t kLine = 64 / sizeof(T);
    for (int64_t row = first, room = pointers[last]; row < last; ++row) {
      const int64_t end = pointers[row + 1];
      const T item = of_row(row);
      int64_t at = pointers[row];
      if (end + 2 * kLine > room) {
        std::fill(out + at, out + end, item);
        continue;
      }
      do {
        Line* target = reinterpret_cast<Line*>(out + at);
        target[0] = target[1] = Line{} + item;
      } while ((at += 2 * kLine) < end);
    }
  });
}

// A matrix in the operand's form, filled by rows. Its pointers come before `allocate`.
template <class I>
class Result {
 public:
  Result(const Entries& like, int64_t rows, int64_t cols)
      : pointer_array_(new_tensor(like.indices, {rows + 1})),
        compressed_(like.compressed()),
        rows_(rows),
        cols_(cols) {
    pointers = mutable_data<I>(pointer_array_);
    pointers[0] = 0;
  }

  void allocate(int64_t count, const Payload& payload) {
    require_fits<I>(count);
    count_ = count;
    index_array_ =
        compressed_ ? new_tensor(pointer_array_, {count}) : new_tensor(pointer_array_, {2, count});
    value_array_ = payload.new_array(pointer_array_, count);
    columns = mutable_data<I>(*index_array_) + (compressed_ ? 0 : count);
    values = mutable_data<uint8_t>(*value_array_);
  }

  Rows<I> as_rows() const { return {pointers, columns, rows_, cols_, count_}; }

  // Writes the row coordinates of `count` rows from `first` on, if the result has any. `starts`
  // are their pointers.
  void label(const I* starts, int64_t first, int64_t count) const {
    if constexpr (std::is_same_v<I, int64_t>) {
      if (compressed_) return;
      fill_rows(starts, 0, count, reinterpret_cast<uint64_t*>(columns - count_),
                [=](int64_t row) { return first + row; });
    }
  }

  Found finish(bool canonical) const {
    return {*value_array_, pointer_array_, *index_array_, Facts::found(canonical).bits};
  }

  I *pointers, *columns = nullptr;
  uint8_t* values = nullptr;

 private:
  Tensor pointer_array_;
  OptionalTensor index_array_, value_array_;
  bool compressed_;
  int64_t rows_, cols_, count_ = 0;
};

// The rows or columns that a selection names, in its order: those of an int64 `index`, which may
// count from the end, those where a Boolean one is true, or else start, start + step, ...
struct Choice {
  Choice(const OptionalTensor& index, const Shape& range, int64_t size);

  Buffer<int64_t> items;
  int64_t count = 0;
  bool in_bounds = true;
};

// What a kernel returns for an operand or an index that it leaves to its reference.
inline Found declined(const Tensor& any) { return {any, any, any, 0}; }

// In the order of `Reduction` in torchsparsefix/_primitives/rows.py.
enum Reduction : int64_t { kSum, kMagnitudes, kSquares, kNonzeros, kEntries, kMaximum, kMinimum };

// The columns [start, start + length) of a canonical matrix, which are one run of each row.
Found select_adjacent_columns(const Entries& pattern, const Payload& payload, int64_t start,
                              int64_t length);

// The kernels that the fast paths run.
Found select_rows(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor values,
                  OptionalTensor index, Shape range, int64_t facts);
std::tuple<Tensor, Tensor> reduce(OptionalTensor pointers, Tensor indices, Shape shape,
                                  Tensor values, int64_t axis, int64_t reduction, bool details,
                                  int64_t facts);

// The number of a row's sorted columns that are below `bound`.
template <class I>
inline int64_t count_below(const I* columns, int64_t length, int64_t bound) {
  if (length == 0) return 0;
  int64_t at = 0;
  for (; length > 1; length -= length / 2) at += columns[at + length / 2] < bound ? length / 2 : 0;
  return at + (columns[at] < bound);
}

}  // namespace sparsefix::rows
