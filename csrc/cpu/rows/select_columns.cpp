// _select_columns: keeps the entries of the chosen columns, and gives them their new numbers.
//
// A table says what becomes of each column. One pass checks the entries and marks those that stay,
// a bit for each, and another moves the marked ones. Unless the choice increases, each new row is
// then sorted. The cost is linear in the entries, the columns and the result, besides that sort.
#include <atomic>

#include "rows.h"

namespace sparsefix::rows {
namespace {

constexpr int64_t kMost = std::numeric_limits<int32_t>::max() - 64;
constexpr int64_t kLanes = 16;

// The new numbers, or labels, of each column: first[column], next[that], ... until -1.
struct Labels {
  Labels(const Choice& choice, int64_t cols)
      : first(cols), is_kept(zeros<uint8_t>(cols)), count(choice.count) {
    const int64_t* column = choice.items.get();
    std::fill_n(first.get(), cols, -1);
    increase = increase_strictly(column, count);
    if (!increase) next = Buffer<int32_t>(count);
    for (int64_t label = count; label-- > 0;) {
      const int32_t later = std::exchange(first[column[label]], static_cast<int32_t>(label));
      if (!increase) next[label] = later;
      repeat |= later >= 0;
      is_kept[column[label]] = 1;
    }
    if (!repeat) return;
    times = zeros<int32_t>(cols);
    for (int64_t label = 0; label < count; ++label) ++times[column[label]];
  }

  // Sets a bit of `marks` for each entry that stays, and returns how many results they give.
  // Meanwhile it fetches as many columns from `next` on, for the task after this one.
  template <class I>
  int64_t mark(const I* columns, int64_t length, const I* next, uint64_t* marks) const {
    int64_t total = vectorized([=, table = is_kept.get()] {
      int64_t marked = 0;
      for (int64_t at = 0; at <= length; at += 64) {
        uint64_t word = 0;
        if (at + 64 <= length) {
          for (size_t k = 0; k < 64; k += 64 / sizeof(I)) __builtin_prefetch(next + at + k);
#pragma GCC unroll 64
          for (int bit = 0; bit < 64; ++bit) word |= uint64_t{table[columns[at + bit]]} << bit;
        } else {
          for (int64_t e = at; e < length; ++e) word |= uint64_t{table[columns[e]]} << (e - at);
        }
        marks[at / 64] = word, marked += __builtin_popcountll(word);
      }
      return marked;
    });
    for (int64_t e = 0; repeat && e < length; ++e) total += std::max(times[columns[e]] - 1, 0);
    return total;
  }

  Buffer<int32_t> first, next, times;
  Buffer<uint8_t> is_kept;
  int64_t count;
  bool increase, repeat = false;
};

// The entries that one task keeps, counted from its first one.
struct Kept {
  explicit Kept(int64_t room) : entries(room), labels(room + kLanes) {}

  Buffer<int32_t> entries, labels;
  int64_t count = 0;
};

// Lists the marked entries of the rows [first, last), and sets where each row starts among them.
template <class I>
Kept marked(const Rows<I>& matrix, int64_t first, int64_t last, const uint64_t* marks,
            const int32_t* label_of, int64_t room, int32_t* starts) {
  const int64_t begin = matrix.pointers[first], words = (matrix.pointers[last] - begin) / 64 + 1;
  const Buffer<int32_t> before_word(words);
  Kept kept(room);
  kept.count = vectorized(
      [=, entries = kept.entries.get(), labels = kept.labels.get(), before = before_word.get()] {
        int32_t count = 0;
        for (int64_t at = 0; at < words; ++at) {
          before[at] = count;
          for (uint64_t word = marks[at]; word; word &= word - 1) {
            const int64_t e = at * 64 + __builtin_ctzll(word);
            entries[count] = static_cast<int32_t>(e);
            labels[count++] = label_of[matrix.indices[begin + e]];
          }
        }
        for (int64_t row = first; row <= last; ++row) {
          const int64_t e = matrix.pointers[row] - begin;
          const uint64_t earlier = marks[e / 64] & ((uint64_t{1} << (e & 63)) - 1);
          starts[row - first] = before[e / 64] + __builtin_popcountll(earlier);
        }
        return count;
      });
  return kept;
}

// Lists each entry once for each of its labels, and moves the starts of `rows` rows to match.
Kept repeated(const Kept& once, const int32_t* next, int64_t room, int32_t* starts, int64_t rows) {
  Kept kept(room);
  const Buffer<int32_t> before(once.count + 1);
  int64_t count = 0;
  for (int64_t k = 0; k < once.count; ++k) {
    before[k] = static_cast<int32_t>(count);
    for (int32_t label = once.labels[k]; label >= 0 && count < room; label = next[label]) {
      kept.entries[count] = once.entries[k], kept.labels[count++] = label;
    }
  }
  before[once.count] = static_cast<int32_t>(kept.count = count);
  for (int64_t row = 0; row <= rows; ++row) starts[row] = before[starts[row]];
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
  Kept out(kept.count);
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
  const Buffer<uint64_t> all_marks(matrix.count / 64 + ranges.count + 1);
  const auto marks_of = [&](int64_t task, int64_t begin) { return &all_marks[begin / 64 + task]; };
  std::atomic<bool> is_served{true};
  parallel_tasks(ranges.count, [&](int64_t task) {
    const auto [first, last] = ranges[task];
    const int64_t begin = matrix.pointers[first], length = matrix.pointers[last] - begin;
    if (!is_served || !(pattern.facts.canonical() || matrix.canonical(first, last))) {
      return is_served.store(false);
    }
    const I* next = matrix.indices + std::min(begin + length, matrix.count - length);
    totals[task + 1] = labels.mark(matrix.indices + begin, length, next, marks_of(task, begin));
    if (std::max(length, totals[task + 1]) > kMost) is_served = false;
  });
  if (!is_served) return declined(pattern.indices);
  std::partial_sum(totals.begin(), totals.end(), totals.begin());
  Result<I> out(pattern, matrix.rows, labels.count);
  out.allocate(totals.back(), payload);

  parallel_tasks(ranges.count, [&](int64_t task) {
    const auto [first, last] = ranges[task];
    const int64_t rows = last - first, at = totals[task], room = totals[task + 1] - at;
    const int64_t begin = matrix.pointers[first];
    const Buffer<int32_t> starts(rows + 1);
    Kept kept =
        marked(matrix, first, last, marks_of(task, begin), labels.first.get(), room, starts.get());
    if (labels.repeat) kept = repeated(kept, labels.next.get(), room, starts.get(), rows);
    if (!labels.increase) kept = sorted(kept, starts.get(), rows, labels.count);
    const Buffer<I> pointers(rows + 1);  // with the first, which another task writes to the result
    for (int64_t r = 0; r <= rows; ++r) pointers[r] = static_cast<I>(at + starts[r]);
    std::copy_n(pointers.get() + 1, rows, out.pointers + first + 1);
    vectorized([from = kept.labels.get(), count = kept.count, to = out.columns + at] {
      std::copy_n(from, count, to);
    });
    out.label(pointers.get(), first, rows);
    payload.gather(begin, kept.entries.get(), kept.count, out.values, at);
  });
  return out.finish(true);
}

Found select_columns(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor values,
                     OptionalTensor index, Shape range, int64_t facts) {
  Entries pattern(pointers, indices, std::move(shape), facts);
  require(pattern.dims() == 2, "expected the pattern of a matrix");
  const Payload payload(pattern, values);
  const bool is_run = !index && range.size() == 3 && range[1] == 1 && range[2] > 0;
  const bool has_long_rows = pattern.count / 16 >= pattern.rows();  // worth searching in
  if (is_run && has_long_rows && below(range[0], pattern.cols()) &&
      range[2] <= pattern.cols() - range[0]) {
    if (!is_canonical(pattern)) return declined(indices);
    pattern.facts = {Facts::kCanonical};
    return select_adjacent_columns(pattern, payload, range[0], range[2]);
  }
  const Operand operand(pattern);
  if (!operand.has_rows()) return declined(indices);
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
