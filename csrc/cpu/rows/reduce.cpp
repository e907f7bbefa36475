// _reduce: one number for each row or column of a matrix: a sum of terms, or an extreme.
//
// Values are first turned into 64-bit terms, a window at a time, so that three folds serve every
// dtype and operator: a sum of doubles, a sum of integers, and a maximum of keys that are ordered
// as the values are. One task folds each row. Columns are scattered into a number of partial
// results that depends on the sizes alone. The cost is linear in the entries and the result.
#include "terms.h"

namespace sparsefix::rows {
namespace {

constexpr int64_t kWindow = 2048, kShort = 16, kMostParts = 8;

// kMasks + kShort - n has n ones and then zeros. Every fold starts from a term of zero bits.
constexpr uint64_t kOnes = ~uint64_t{0};
constexpr uint64_t kMasks[2 * kShort] = {kOnes, kOnes, kOnes, kOnes, kOnes, kOnes, kOnes, kOnes,
                                         kOnes, kOnes, kOnes, kOnes, kOnes, kOnes, kOnes, kOnes};

// Each fold may read kShort terms past the end.
template <bool Maximum>
struct IntegerFold {
  static uint64_t pair(uint64_t a, uint64_t b) { return Maximum ? std::max(a, b) : a + b; }

  static uint64_t run(const uint64_t* terms, int64_t count) {
    uint64_t total = 0;
    const int64_t body = std::max<int64_t>(count - 1, 0) & -kShort;
    for (int64_t k = 0; k < body; ++k) total = pair(total, terms[k]);
    const uint64_t* mask = kMasks + kShort - (count - body);
#pragma GCC unroll 1
    for (int k = 0; k < kShort; ++k) total = pair(total, terms[body + k] & mask[k]);
    return total;
  }
};

struct RealFold {
  static uint64_t pair(uint64_t a, uint64_t b) {
    return same_bits<uint64_t>(same_bits<double>(a) + same_bits<double>(b));
  }

  static uint64_t run(const uint64_t* terms, int64_t count) {
    using Bits = LineOf<uint64_t>::type;
    using Reals = LineOf<double>::type;
    Reals even{}, odd{};
    for (; count > kShort; count -= kShort, terms += kShort) {
      even += reinterpret_cast<const Reals*>(terms)[0];
      odd += reinterpret_cast<const Reals*>(terms)[1];
    }
    const Bits* rest = reinterpret_cast<const Bits*>(terms);
    const Bits* mask = reinterpret_cast<const Bits*>(kMasks + kShort - count);
    const Reals x = (even + Reals(rest[0] & mask[0])) + (odd + Reals(rest[1] & mask[1]));
    using Quad = double __attribute__((vector_size(32)));
    const Quad y = Quad{x[0], x[1], x[2], x[3]} + Quad{x[4], x[5], x[6], x[7]};
    return same_bits<uint64_t>((y[0] + y[2]) + (y[1] + y[3]));
  }
};

// Folds the rows [first, last). A row's result does not depend on where its window starts.
template <class Fold, class I>
void fold_rows(const I* pointers, int64_t first, int64_t last, const Terms& terms, uint64_t* out) {
  alignas(64) uint64_t window[kWindow + kShort];
  const auto load = [&](int64_t begin, int64_t count) {
    terms.load(begin, count, window);
    std::fill_n(window + count, kShort, 0);
  };
  vectorized([&, pointers, out, last] {
    for (int64_t row = first; row < last;) {
      const int64_t begin = pointers[row];
      const int64_t fit =
          count_below(pointers + row + 1, std::min(last - row, kWindow), begin + kWindow + 1);
      if (fit > 0) {
        load(begin, pointers[row + fit] - begin);
        for (const int64_t stop = row + fit; row < stop; ++row) {
          out[row] = Fold::run(window + (pointers[row] - begin), pointers[row + 1] - pointers[row]);
        }
        continue;
      }
      uint64_t total = 0;
      for (int64_t at = begin, end = pointers[row + 1]; at < end; at += kWindow) {
        load(at, std::min(kWindow, end - at));
        total = Fold::pair(total, Fold::run(window, std::min(kWindow, end - at)));
      }
      out[row++] = total;
    }
  });
}

// Each line's folded terms and, if wanted, its number of entries.
struct Folded {
  Buffer<uint64_t> totals;
  Buffer<int64_t> counts;
};

template <class Fold>
Folded along_rows(const Entries& pattern, const Operand& operand, const Terms& terms,
                  bool counted) {
  Folded out{Buffer<uint64_t>(pattern.rows()), Buffer<int64_t>(counted * pattern.rows())};
  operand.with_rows([&](const auto& matrix) {
    parallel_rows(matrix, 2 * kGrain, [&](int64_t first, int64_t last) {
      fold_rows<Fold>(matrix.pointers, first, last, terms, out.totals.get());
      for (int64_t row = first; counted && row < last; ++row) {
        out.counts[row] = matrix.pointers[row + 1] - matrix.pointers[row];
      }
    });
  });
  return out;
}

template <class Fold>
Folded scattered(const Entries& pattern, int axis, const Terms& terms, bool counted) {
  const int64_t size = pattern.shape[axis], count = pattern.count;
  int64_t parts = 1;
  while (parts < kMostParts && count / parts / (parts > 1 ? 32 : 2) >= std::max(size, kGrain / 2)) {
    parts *= 2;
  }
  Folded out{Buffer<uint64_t>(parts * size), Buffer<int64_t>(counted * parts * size)};
  uint64_t* const totals = out.totals.get();
  int64_t* const counts = out.counts.get();
  const char* indices =
      reinterpret_cast<const char*>(pattern.axis(pattern.compressed() ? 0 : axis));
  const char* values = static_cast<const char*>(terms.values);
  const int64_t index_bytes = element_bytes(pattern.indices), value_bytes = terms.bytes;
  parallel_tasks(parts, [=, &pattern, &terms](int64_t part) {
    uint64_t *own = totals + part * size, window[kBlock];
    int64_t *own_counts = counts + counted * part * size, scratch[kBlock];
    std::fill_n(own, size, 0);
    std::fill_n(own_counts, counted * size, 0);
    const int64_t end = part_start(count, parts, part + 1);
    for (int64_t begin = part_start(count, parts, part); begin < end; begin += kBlock) {
      const int64_t length = std::min(kBlock, end - begin);
      const int64_t* line = pattern.coordinate(axis, begin, begin + length, scratch);
      terms.load(begin, length, window);
      // The next block arrives from memory while this one is scattered.
      const auto ahead = [=, next = std::min(begin + kBlock, end - length)](int64_t k) {
        __builtin_prefetch(indices + (next + k) * index_bytes);
        __builtin_prefetch(values + (next + k) * value_bytes);
      };
      const auto add = [&](int64_t k) { own[line[k]] = Fold::pair(own[line[k]], window[k]); };
      if (counted) {
        for_each_line(length, ahead, [&](int64_t k) { add(k), ++own_counts[line[k]]; });
      } else {
        for_each_line(length, ahead, add);
      }
    }
  });
  parallel_ranges(parts > 1 ? size : 0, 2 * kGrain, [=](int64_t first, int64_t last) {
    for (int64_t from = size; from < parts * size; from += size) {
      for (int64_t k = first; k < last; ++k) totals[k] = Fold::pair(totals[k], totals[from + k]);
      for (int64_t k = first; counted && k < last; ++k) counts[k] += counts[from + k];
    }
  });
  return out;
}

template <class Fold>
Folded fold(const Entries& pattern, int axis, const Terms& terms, bool counted) {
  if (axis == 0) {
    const Operand operand(pattern);
    if (operand.has_rows()) return along_rows<Fold>(pattern, operand, terms, counted);
  }
  return scattered<Fold>(pattern, axis, terms, counted);
}

// The first position in each line that holds its extreme. Where that is zero, it is the first one
// that no other value takes, which the entries of a canonical pattern reach in order.
void find_first(const Entries& pattern, int axis, const Terms& terms, const uint64_t* tops,
                uint64_t zero, int64_t* first) {
  const int64_t length = pattern.shape[1 - axis];
  for (int64_t k = 0; k < pattern.shape[axis]; ++k) first[k] = tops[k] == zero ? 0 : length;
  const auto visit = [&](int64_t begin, int64_t end) {
    uint64_t keys[kBlock];
    int64_t scratch[2][kBlock];
    for (; begin < end; begin += kBlock) {
      const int64_t stop = std::min(end, begin + kBlock);
      const int64_t* line = pattern.coordinate(axis, begin, stop, scratch[0]);
      const int64_t* position = pattern.coordinate(1 - axis, begin, stop, scratch[1]);
      terms.load(begin, stop - begin, keys);
      for (int64_t k = 0; k < stop - begin; ++k) {
        const uint64_t top = tops[line[k]];
        if (keys[k] == top) {
          first[line[k]] = std::min(first[line[k]], position[k]);
        } else if (top == zero) {
          first[line[k]] += first[line[k]] == position[k];
        }
      }
    }
  };
  if (axis == 1) return visit(0, pattern.count);
  Operand(pattern).with_rows([&](const auto& matrix) {
    parallel_rows(matrix, kGrain, [&](int64_t low, int64_t high) {
      visit(matrix.pointers[low], matrix.pointers[high]);
    });
  });
}

// Moves the totals of the lines that have entries to the front, and returns those lines.
Tensor drop_empty_lines(const Folded& folded, int64_t size, const Tensor& like) {
  uint64_t* const totals = folded.totals.get();
  int64_t* const lines = folded.counts.get();
  int64_t kept = 0;
  for (int64_t line = 0; line < size; ++line) {
    const bool has_entries = lines[line] > 0;
    totals[kept] = totals[line], lines[kept] = line;
    kept += has_entries;
  }
  const Tensor found = new_tensor(like, {kept}, dtype_code<int64_t>());
  std::copy_n(lines, kept, mutable_data<int64_t>(found));
  return found;
}

}  // namespace

// The result has the values' dtype if that is floating-point, and otherwise int64, as counts do.
// `details` asks for a second result. For an extreme, that is where it lies in each line. For a
// sum, it lists the lines that have entries, and the first result then leaves out the others.
std::tuple<Tensor, Tensor> reduce(OptionalTensor pointers, Tensor indices, Shape shape,
                                  Tensor given, int64_t axis, int64_t reduction, bool details,
                                  int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require_matrix(pattern, given);
  require(below(axis, 2) && below(reduction, kMinimum + 1), "no such axis or reduction");
  require_room(pattern.shape[axis], sizeof(uint64_t));
  const bool is_extreme = reduction >= kMaximum;
  const bool is_count = reduction == kNonzeros || reduction == kEntries;
  const bool is_real = (holds<float>(given) || holds<double>(given)) && !is_count;
  require(is_real || (reduction != kMagnitudes && reduction != kSquares), "expected real values");
  if (is_extreme && details) require_canonical(pattern);
  const Tensor values = compact(given);
  const Terms terms = terms_of(values, reduction);
  const Folded folded = is_extreme ? fold<IntegerFold<true>>(pattern, axis, terms, true)
                        : is_real  ? fold<RealFold>(pattern, axis, terms, details)
                                   : fold<IntegerFold<false>>(pattern, axis, terms, details);
  const int32_t int64 = dtype_code<int64_t>();
  const int64_t lines = pattern.shape[axis], length = pattern.shape[1 - axis];
  const Tensor extra = details && !is_extreme ? drop_empty_lines(folded, lines, values)
                                              : new_tensor(values, {details * lines}, int64);
  const int64_t size = details ? extra.numel() : lines;
  const Tensor out = new_tensor(values, {size}, is_real ? dtype_code(values) : int64);

  const uint64_t flip = -uint64_t{reduction == kMinimum};
  const uint64_t zero = is_real ? key_of(0.0, flip) : key_of(0, flip);
  uint64_t* const totals = folded.totals.get();
  dispatch_over<float, double, int64_t>(out, [&](auto tag) {
    using T = decltype(tag);
    T* to = mutable_data<T>(out);
    parallel_ranges(size, 4 * kGrain, [&](int64_t first, int64_t last) {
      vectorized([=, counts = folded.counts.get()] {
        for (int64_t k = first; is_extreme && k < last; ++k) {
          totals[k] = std::max(totals[k], counts[k] < length ? zero : 0);
          to[k] = value_of<T>(totals[k], flip);
        }
        for (int64_t k = first; !is_extreme && k < last; ++k) {
          to[k] = static_cast<T>(same_bits<Wide<T>>(totals[k]));
        }
      });
    });
  });
  if (details && is_extreme) {
    find_first(pattern, axis, terms, totals, zero, mutable_data<int64_t>(extra));
  }
  return {out, extra};
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_reduce", TORCH_BOX(&reduce)); }

}  // namespace sparsefix::rows
