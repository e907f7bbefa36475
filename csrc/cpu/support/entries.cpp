// Decodes and checks ranges of entries, in time linear in the entries and rows of the range.
// No loop here branches on the length of a row, which short rows would make unpredictable.
#include "entries.h"

namespace sparsefix {
namespace {

// The least unsigned value of an index of type I that is out of bounds. Negative ones lie above it.
template <class I>
std::make_unsigned_t<I> unsigned_bound(int64_t bound) {
  return std::min<uint64_t>(bound, uint64_t{std::numeric_limits<I>::max()} + 1);
}

template <class I>
void require_pointers(const Rows<I>& matrix) {
  const I* pointers = matrix.pointers;
  bool valid = pointers[0] == 0 && pointers[matrix.rows] == matrix.count;
  require(valid, "pointers must run from 0 to the number of entries, ", matrix.count);
  parallel_ranges(matrix.rows, 8 * kGrain, [=](int64_t first, int64_t last) {
    const I descents = vectorized([=] {
      I found = 0;
      for (int64_t row = first; row < last; ++row) found += pointers[row + 1] < pointers[row];
      return found;
    });
    require(descents == 0, "pointers must not decrease");
  });
}

}  // namespace

template <class I>
bool all_below(const I* indices, int64_t count, int64_t bound) {
  using Unsigned = std::make_unsigned_t<I>;
  const Unsigned limit = unsigned_bound<I>(bound);
  return vectorized([=] {
    Unsigned outside = 0;
    for (int64_t k = 0; k < count; ++k) outside |= static_cast<Unsigned>(indices[k]) >= limit;
    return outside == 0;
  });
}

bool increase_strictly(const int64_t* keys, int64_t count) {
  return vectorized([=] {
    int64_t descents = 0;
    for (int64_t k = 1; k < count; ++k) descents += keys[k] <= keys[k - 1];
    return descents == 0;
  });
}

// Counts the places where the indices fail to increase; all of them must be starts of rows.
template <class I>
bool Rows<I>::canonical(int64_t first, int64_t last, I* copy) const {
  using Unsigned = std::make_unsigned_t<I>;
  const int64_t begin = pointers[first], end = pointers[last];
  if (begin == end) return true;
  const Unsigned limit = unsigned_bound<I>(cols);
  return vectorized([=, starts = pointers, at = indices] {
    Unsigned outside = static_cast<Unsigned>(at[begin]) >= limit, descents = 0;
    const auto look = [&](int64_t e) {
      outside |= static_cast<Unsigned>(at[e]) >= limit;
      descents += at[e] <= at[e - 1];
    };
    if (I* __restrict to = copy) {
      to[begin] = at[begin];
      for (int64_t e = begin + 1; e < end; ++e) look(e), to[e] = at[e];
    } else {
      for (int64_t e = begin + 1; e < end; ++e) look(e);
    }
    int64_t low = first, high = last;
    while (starts[low] == begin) ++low;
    while (high > low && starts[high - 1] == end) --high;
    for (int64_t row = low; row < high; ++row) {
      const I start = starts[row];
      descents -= (start != starts[row - 1]) & (at[start] <= at[start - 1]);
    }
    return (outside | descents) == 0;
  });
}

// Marks where each row starts, then takes running sums. Among mostly empty rows it searches
// instead.
template <class I>
void Rows<I>::expand(int64_t begin, int64_t end, int64_t* out) const {
  if (begin == end) return;
  const I* starts = pointers;
  int64_t row = row_of(begin);
  if (count < rows / 32) {
    for (int64_t e = begin; e < end; ++e) {
      int64_t reach = 1;
      for (; row + reach < rows && starts[row + reach] <= e; reach *= 2) row += reach;
      for (int64_t size = std::min(reach, rows - row); size > 1; size -= size / 2) {
        row += starts[row + size / 2] <= e ? size / 2 : 0;
      }
      out[e - begin] = row;
    }
    return;
  }
  int64_t sum = row;
  std::fill(out, out + (end - begin), 0);
  while (starts[++row] < end) ++out[starts[row] - begin];
  const I* const wanted_next = indices + begin;
  for_each_line(
      end - begin, [=](int64_t k) { __builtin_prefetch(wanted_next + k); },
      [&](int64_t k) { out[k] = sum += out[k]; });
}

template bool all_below(const int32_t*, int64_t, int64_t);
template bool all_below(const int64_t*, int64_t, int64_t);
template struct Rows<int32_t>;
template struct Rows<int64_t>;

Entries::Entries(Pattern pattern)
    : Pattern(std::move(pattern)),
      pointers_(compressed() ? pointers->const_data_ptr() : nullptr),
      indices_(indices.const_data_ptr()),
      pitch_(compressed() || count == 0 ? 0 : indices.stride(0)),
      narrow_(holds<int32_t>(indices)) {
  if (compressed() && !facts.valid())
    with_rows([](const auto& matrix) { require_pointers(matrix); });
}

void Entries::keys(int64_t begin, int64_t end, const Shape& radices, int64_t* out) const {
  const int64_t length = end - begin;
  // out = out * radix + index. It is unsigned because a bad index may overflow.
  const auto append = [=](const auto* index, uint64_t radix, uint64_t size) {
    require_in_bounds(vectorized([=] {
      uint64_t outside = 0;
      for (int64_t k = 0; k < length; ++k) {
        const auto next = static_cast<uint64_t>(index[k]);
        outside |= next >= size;
        out[k] = out[k] * radix + next;
      }
      return outside == 0;
    }));
  };
  if (compressed()) {
    with_rows([&](const auto& matrix) {
      matrix.expand(begin, end, out);
      append(matrix.indices + begin, radices[1], cols());
    });
  } else if (dims() == 2) {
    const uint64_t height = rows(), width = cols(), radix = radices[1];
    require_in_bounds(vectorized([=, row = axis(0) + begin, col = axis(1) + begin] {
      uint64_t outside = 0;
      for (int64_t k = 0; k < length; ++k) {
        const uint64_t i = row[k], j = col[k];
        outside |= (i >= height) | (j >= width);
        out[k] = i * radix + j;
      }
      return outside == 0;
    }));
  } else {
    std::fill(out, out + length, 0);
    for (int64_t dim = 0; dim < dims(); ++dim) append(axis(dim) + begin, radices[dim], shape[dim]);
  }
}

const int64_t* Entries::coordinate(int dim, int64_t begin, int64_t end, int64_t* scratch) const {
  if (compressed() && dim == 0) {
    with_rows([&](const auto& matrix) { matrix.expand(begin, end, scratch); });
    return scratch;
  }
  const int64_t* found = scratch;
  if (narrow_) {
    const int32_t* index = as_rows<int32_t>().indices;
    vectorized([=] { std::copy(index + begin, index + end, scratch); });
  } else {
    found = axis(compressed() ? 0 : dim) + begin;
  }
  require_in_bounds(facts.valid() || all_below(found, end - begin, shape[dim]));
  return found;
}

}  // namespace sparsefix
