// _select_columns: keeps the entries of the chosen columns, and gives them their new numbers.
//
// A table says what becomes of each column. One pass counts the entries that stay, and another
// moves them; neither branches on an entry. Unless the choice increases, each new row is then
// sorted. The cost is linear in the entries, the columns and the result, besides that sort.
#include "rows.h"

namespace sparsefix::rows {
namespace {

constexpr int64_t kMost = std::numeric_limits<int32_t>::max() - 64;
constexpr int64_t kLanes = 16;

// The new numbers, or labels, of each column: first[column], next[that], ... until -1.
struct Labels {
  Labels(const Choice& choice, int64_t cols) : first(cols), count(choice.count) {
    const int64_t* column = choice.items.get();
    std::fill_n(first.get(), cols, -1);
    increase = increase_strictly(column, count);
    if (!increase) next = Buffer<int32_t>(count);
    for (int64_t label = count; label-- > 0;) {
      const int32_t later = std::exchange(first[column[label]], static_cast<int32_t>(label));
      if (!increase) next[label] = later;
      repeat |= later >= 0;
    }
    if (!repeat) return;
    times = zeros<int32_t>(cols);
    for (int64_t label = 0; label < count; ++label) ++times[column[label]];
  }

  template <class I>
  int64_t results(const I* columns, int64_t length) const {
    int64_t total = 0;
    const int32_t* table = repeat ? times.get() : first.get();
    if (repeat) {
#pragma GCC unroll 8
      for (int64_t e = 0; e < length; ++e) total += table[columns[e]];
      return total;
    }
#pragma GCC unroll 8
    for (int64_t e = 0; e < length; ++e) total += table[columns[e]] >> 31;
    return length + total;
  }

  Buffer<int32_t> first, next, times;
  int64_t count;
  bool increase, repeat = false;
};

// The entries that one task keeps, counted from its first one. before[e] of them precede entry e.
struct Kept {
  Kept(int64_t given, int64_t room) : before(given + 1), entries(room + 1), labels(room + kLanes) {}

  Buffer<int32_t> before, entries, labels;
  int64_t count = 0;
};

template <class I>
Kept filtered(const I* columns, int64_t length, const int32_t* label_of, int64_t room) {
  Kept kept(length, length);
  int32_t *before = kept.before.get(), *entries = kept.entries.get(), *labels = kept.labels.get();
  int64_t count = 0;
#pragma GCC unroll 4
  for (int64_t e = 0; e < length; ++e) {
    const int32_t label = label_of[columns[e]];
    before[e] = static_cast<int32_t>(count);
    entries[count] = static_cast<int32_t>(e), labels[count] = label;
    count += label >= 0;
  }
  require(count <= room, "the indices changed while in use");
  before[length] = static_cast<int32_t>(kept.count = count);
  return kept;
}

// Lists each entry once for each of its labels.
Kept repeated(const Kept& once, const int32_t* next, int64_t room) {
  Kept kept(once.count, room);
  int64_t count = 0;
  for (int64_t k = 0; k < once.count; ++k) {
    kept.before[k] = static_cast<int32_t>(count);
    for (int32_t label = once.labels[k]; label >= 0 && count < room; label = next[label]) {
      kept.entries[count] = once.entries[k], kept.labels[count++] = label;
    }
  }
  kept.before[once.count] = static_cast<int32_t>(kept.count = count);
  return kept;
}

// places[k] = start + the rank of labels[k] among `length` distinct labels. Three ways follow.
// This one compares all pairs, and may write a line past the end.
inline void rank_by_pairs(const int32_t* labels, int64_t length, int32_t start, int32_t* places) {
  using Line = LineOf<int32_t>::type;
  for (int64_t k = 0; k < length; k += kLanes) {
    const Line own = *reinterpret_cast<const Line*>(labels + k);
    Line place = Line{} + start;
    for (int64_t other = 0; other < length; ++other) place -= (labels[other] - own) >> 31;
    *reinterpret_cast<Line*>(places + k) = place;
  }
}

// Counts the lower bits in a set of all labels. `bits` has room for two numbers a word.
inline void rank_by_bits(const int32_t* labels, int64_t length, int32_t start, int32_t* places,
                         uint64_t* bits, int64_t words) {
  uint64_t* before = bits + words;
  std::fill_n(bits, words, 0);
  for (int64_t k = 0; k < length; ++k) bits[labels[k] >> 6] |= uint64_t{1} << (labels[k] & 63);
  for (int64_t word = 0, total = start; word < words; ++word) {
    before[word] = total;
    total += __builtin_popcountll(bits[word]);
  }
  for (int64_t k = 0; k < length; ++k) {
    const uint64_t lower = bits[labels[k] >> 6] & ((uint64_t{1} << (labels[k] & 63)) - 1);
    places[k] = static_cast<int32_t>(before[labels[k] >> 6] + __builtin_popcountll(lower));
  }
}

__attribute__((noinline)) void rank_by_sorting(const int32_t* labels, int64_t length, int32_t start,
                                               int32_t* places) {
  const Buffer<int64_t> keys(length);
  for (int64_t k = 0; k < length; ++k) keys[k] = int64_t{labels[k]} << 32 | k;
  std::sort(keys.get(), keys.get() + length);
  for (int64_t k = 0; k < length; ++k) {
    places[keys[k] & 0xffffffff] = static_cast<int32_t>(start + k);
  }
}

// Sorts each of `rows` rows by label. Row r is the entries from starts[r] to starts[r + 1].
Kept sorted(const Kept& kept, const int32_t* starts, int64_t rows, int64_t label_count) {
  const int64_t words = ceil_div(label_count, 64);
  const Buffer<int32_t> place_buffer(kept.count + kLanes);
  const Buffer<uint64_t> bit_buffer(std::min(2 * words, 64 * kept.count));
  std::fill_n(kept.labels.get() + kept.count, kLanes, 0);
  int32_t* places = place_buffer.get();
  vectorized([=, labels = kept.labels.get(), bits = bit_buffer.get()] {
    for (int64_t row = 0; row < rows; ++row) {
      const int32_t start = starts[row];
      const int64_t length = starts[row + 1] - start, lines = length / kLanes;
      if (lines <= 32 && lines * length <= 2 * words + 4 * length) {
        rank_by_pairs(labels + start, length, start, places + start);
      } else if (words <= 32 * length) {
        rank_by_bits(labels + start, length, start, places + start, bits, words);
      } else {
        rank_by_sorting(labels + start, length, start, places + start);
      }
    }
  });
  Kept out(0, kept.count);
  for (int64_t k = 0; k < kept.count; ++k) {
    out.entries[places[k]] = kept.entries[k], out.labels[places[k]] = kept.labels[k];
  }
  out.count = kept.count;
  return out;
}

template <class I>
Found select(const Entries& pattern, const Rows<I>& matrix, const Payload& payload,
             const Labels& labels) {
  const RowRanges<I> ranges(matrix, kGrain / 2);
  std::vector<int64_t> totals(ranges.count + 1);
  parallel_tasks(ranges.count, [&](int64_t task) {
    const auto [first, last] = ranges[task];
    const int64_t begin = matrix.pointers[first], length = matrix.pointers[last] - begin;
    totals[task + 1] = length > kMost ? length : labels.results(matrix.indices + begin, length);
  });
  if (*std::max_element(totals.begin(), totals.end()) > kMost) return declined(pattern.indices);
  std::partial_sum(totals.begin(), totals.end(), totals.begin());
  Result<I> out(pattern, matrix.rows, labels.count);
  out.allocate(totals.back(), payload);

  parallel_tasks(ranges.count, [&](int64_t task) {
    const auto [first, last] = ranges[task];
    const int64_t rows = last - first, at = totals[task], room = totals[task + 1] - at;
    const int64_t begin = matrix.pointers[first], length = matrix.pointers[last] - begin;
    Kept kept = filtered(matrix.indices + begin, length, labels.first.get(), room);
    const Buffer<int32_t> starts(rows + 1);
    for (int64_t r = 0; r <= rows; ++r) starts[r] = kept.before[matrix.pointers[first + r] - begin];
    if (labels.repeat) {
      kept = repeated(kept, labels.next.get(), room);
      for (int64_t r = 0; r <= rows; ++r) starts[r] = kept.before[starts[r]];
    }
    if (!labels.increase) kept = sorted(kept, starts.get(), rows, labels.count);
    const Buffer<I> pointers(rows + 1);  // with the first, which another task writes to the result
    for (int64_t r = 0; r <= rows; ++r) pointers[r] = static_cast<I>(at + starts[r]);
    std::copy_n(pointers.get() + 1, rows, out.pointers + first + 1);
    std::copy_n(kept.labels.get(), kept.count, out.columns + at);
    out.label(pointers.get(), first, rows);
    payload.gather(begin, kept.entries.get(), kept.count, out.values, at);
  });
  return out.finish(true);
}

Found select_columns(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor values,
                     OptionalTensor index, Shape range, int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require_canonical(pattern);
  const Operand operand(pattern);
  const Payload payload(pattern, values);
  const Choice choice(index, range, pattern.cols());
  if (!choice.in_bounds || choice.count > kMost) return declined(indices);
  const Labels labels(choice, pattern.cols());
  return operand.with_rows(
      [&](const auto& matrix) { return select(pattern, matrix, payload, labels); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_select_columns", TORCH_BOX(&select_columns));
}

}  // namespace sparsefix::rows
