// Merges the keys of two patterns, and checks their order, in time linear in entries and rows.
//
// Bisection cuts the merged order into pieces of equal length, inside a row if need be. A piece is
// merged as one list of keys, so no branch depends on the keys or on the lengths of rows. Each step
// of such a merge waits for the one before it, so a thread advances several pieces in turn.
#include "merge_plan.h"

#include <atomic>
#include <utility>

namespace sparsefix {
namespace {

constexpr int64_t kPieceSize = 3072;
constexpr int kStreams = 4;
constexpr int64_t kCutsPerTask = 64;
constexpr int64_t kPastEveryKey = std::numeric_limits<int64_t>::max();

// The cut with `rank` entries before it, or one more to keep equal keys together. It lies between
// the cuts `low` and `high`.
template <class KeyA, class KeyB>
Cut cut_between(Cut low, Cut high, int64_t rank, KeyA a_key, KeyB b_key) {
  int64_t least = std::max(low.a, rank - high.b), most = std::min(high.a, rank - low.b);
  while (least < most) {
    const int64_t middle = least + (most - least) / 2;
    const bool before = a_key(middle) <= b_key(rank - middle - 1);
    least = before ? middle + 1 : least;
    most = before ? most : middle;
  }
  const int64_t a = least, b = rank - least;
  return {a, b + (a > low.a && b < high.b && a_key(a - 1) == b_key(b)), low.row};
}

template <class I>
Cut cut_rows(const Rows<I>& a, const Rows<I>& b, int64_t rank) {
  const auto start = [&](int64_t row) { return Cut{a.pointers[row], b.pointers[row], row}; };
  int64_t row = 0;
  for (int64_t size = a.rows; size > 1; size -= size / 2) {
    const Cut middle = start(row + size / 2);
    row = middle.a + middle.b <= rank ? middle.row : row;
  }
  return cut_between(
      start(row), start(row + 1), rank, [&](int64_t e) { return a.indices[e]; },
      [&](int64_t e) { return b.indices[e]; });
}

Cut cut_at(const Entries& a, const Entries& b, int64_t rank) {
  const Cut first{0, 0, 0}, last{a.count, b.count, a.compressed() ? a.rows() : 0};
  if (rank == a.count + b.count) return last;
  if (a.compressed()) {
    return a.with_rows([&](const auto& rows) {
      return cut_rows(rows, b.as_rows<IndexOf<std::decay_t<decltype(rows)>>>(), rank);
    });
  }
  return cut_between(
      first, last, rank, [&](int64_t e) { return a.key(e); }, [&](int64_t e) { return b.key(e); });
}

// One piece on its way through a list of keys, in which each side ends with kPastEveryKey.
struct Stream {
  int64_t i, j, a_end, b_end;

  int64_t steps_at_least() const { return std::max(a_end - i, b_end - j); }
};

// Takes `steps` steps in each of Count streams. For a union, notes[k] becomes the step that took
// key k. For an intersection, notes[i] becomes how far b had come when a's key i was taken.
template <bool Intersect, int Count>
void advance(Stream* streams, const int64_t* keys, uint16_t* notes, int64_t step, int64_t steps) {
  int64_t i[Count], j[Count];
  for (int s = 0; s < Count; ++s) i[s] = streams[s].i, j[s] = streams[s].j;
  for (const int64_t stop = step + steps; step < stop; ++step) {
#pragma GCC unroll 4
    for (int s = 0; s < Count; ++s) {
      const uint64_t x = keys[i[s]], y = keys[j[s]];
      notes[i[s]] = static_cast<uint16_t>(Intersect ? j[s] : step);
      if (!Intersect) notes[j[s]] = static_cast<uint16_t>(step);
      i[s] += x <= y;
      j[s] += y <= x;
    }
  }
  for (int s = 0; s < Count; ++s) streams[s].i = i[s], streams[s].j = j[s];
}

// Runs the streams to their ends, and gives the number of steps that each took.
template <bool Intersect>
void run_streams(Stream* streams, int count, const int64_t* keys, uint16_t* notes, int64_t* taken) {
  int64_t together = 0;
  while (count == kStreams) {
    int64_t steps = streams[0].steps_at_least();
    for (int s = 1; s < kStreams; ++s) steps = std::min(steps, streams[s].steps_at_least());
    if (steps == 0) break;
    advance<Intersect, kStreams>(streams, keys, notes, together, steps);
    together += steps;
  }
  for (int s = 0; s < count; ++s) {
    taken[s] = together;
    while (const int64_t steps = streams[s].steps_at_least()) {
      advance<Intersect, 1>(streams + s, keys, notes, taken[s], steps);
      taken[s] += steps;
    }
  }
}

// Lists the pairs of equal keys, and turns each note of a into the number of pairs before its key.
void list_pairs(Piece& piece, int64_t a_at, const int64_t* keys, uint16_t* notes) {
  const int64_t count = piece.a_count(), b_at = a_at + count + 1;
  uint16_t *a_map = piece.a_map, *b_map = piece.b_map;
  int64_t pairs = 0;
  for (int64_t k = 0; k < count; ++k) {
    const int64_t j = notes[a_at + k];
    a_map[pairs] = static_cast<uint16_t>(k);
    b_map[pairs] = static_cast<uint16_t>(j - b_at);
    notes[a_at + k] = static_cast<uint16_t>(pairs);
    pairs += keys[a_at + k] == keys[j];
  }
  piece.size = pairs;
}

// A row starts where its first entry of either side goes.
template <class I>
void write_pointers(const Rows<I>& a, const Rows<I>& b, const Piece piece, bool intersect,
                    const uint16_t* a_notes, const uint16_t* b_notes, I* pointers) {
  for (int64_t row = piece.begin.row + 1; row <= piece.end.row; ++row) {
    const uint16_t from_a = a_notes[a.pointers[row] - piece.begin.a];
    pointers[row] = intersect ? from_a : std::min(from_a, b_notes[b.pointers[row] - piece.begin.b]);
  }
}

// The keys of the entries [begin, end), and whether they increase strictly from the one before.
bool read_keys(const Entries& pattern, int64_t begin, int64_t end, int64_t* keys) {
  keys[-1] = -1;
  const int64_t before = begin > 0;
  pattern.keys(begin - before, end, keys - before);
  keys[end - begin] = kPastEveryKey;
  return pattern.facts.canonical() || increase_strictly(keys - 1, end - begin + 1);
}

bool merge_pieces(const Entries& a, const Entries& b, bool intersect, Piece* pieces, int count,
                  void* pointers) {
  int64_t length = 1;
  Stream streams[kStreams];
  for (int s = 0; s < count; ++s) {
    const int64_t a_end = length + pieces[s].a_count(), b_end = a_end + 1 + pieces[s].b_count();
    streams[s] = {length, a_end + 1, a_end, b_end};
    length = b_end + 1;
  }
  const Buffer<int64_t> keys(length);
  const Buffer<uint16_t> notes(length);
  for (int s = count - 1; s >= 0; --s) {  // backwards, as each list borrows the slot before it
    if (!read_keys(b, pieces[s].begin.b, pieces[s].end.b, &keys[streams[s].j]) ||
        !read_keys(a, pieces[s].begin.a, pieces[s].end.a, &keys[streams[s].i])) {
      return false;
    }
  }
  int64_t taken[kStreams];
  (intersect ? run_streams<true> : run_streams<false>)(streams, count, keys.get(), notes.get(),
                                                       taken);
  for (int s = 0; s < count; ++s) {
    Piece& piece = pieces[s];
    const int64_t a_end = streams[s].a_end, a_at = a_end - piece.a_count(), b_at = a_end + 1;
    if (intersect) {
      list_pairs(piece, a_at, keys.get(), notes.get());
    } else {
      piece.size = taken[s];
      std::copy_n(&notes[a_at], piece.a_count(), piece.a_map);
      std::copy_n(&notes[b_at], piece.b_count(), piece.b_map);
    }
    if (!a.compressed()) continue;
    notes[a_end] = notes[streams[s].b_end] = static_cast<uint16_t>(piece.size);
    a.with_rows([&](const auto& rows) {
      using I = IndexOf<std::decay_t<decltype(rows)>>;
      write_pointers(rows, b.as_rows<I>(), piece, intersect, &notes[a_at], &notes[b_at],
                     static_cast<I*>(pointers));
    });
  }
  return true;
}

}  // namespace

MergePlan::MergePlan(const Entries& a, const Entries& b, bool intersect, const Tensor& pointers)
    : maps_(a.count + (intersect ? a.count : b.count)) {
  static_assert(kStreams * (kPieceSize + 3) < std::numeric_limits<uint16_t>::max());
  const int64_t total = a.count + b.count;
  const int streams = total > kPieceSize / 8 ? kStreams : 1;
  const int64_t tasks = std::max<int64_t>(1, ceil_div(total, kPieceSize * kStreams));
  const int64_t count = tasks * streams;
  pieces.resize(count);
  parallel_ranges(count, kCutsPerTask, [&](int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k)
      pieces[k].end = cut_at(a, b, part_start(total, count, k + 1));
  });
  Cut cut{0, 0, 0};
  for (Piece& piece : pieces) {
    piece.begin = std::exchange(cut, piece.end);
    valid &= piece.a_count() >= 0 && piece.b_count() >= 0;
    piece.a_map = maps_.get() + piece.begin.a;
    piece.b_map = maps_.get() + a.count + (intersect ? piece.begin.a : piece.begin.b);
  }
  void* const row_starts = pointers.mutable_data_ptr();
  std::atomic<bool> in_order{valid};
  parallel_tasks(tasks, [&](int64_t task) {
    if (in_order && !merge_pieces(a, b, intersect, &pieces[task * streams], streams, row_starts)) {
      in_order = false;
    }
  });
  valid = in_order;
  for (Piece& piece : pieces) {
    piece.offset = size;
    size += piece.size;
  }
}

}  // namespace sparsefix
