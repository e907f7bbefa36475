// The plan of a pattern that multiplies many vectors: its rows by length, with narrow columns.
//
// Consecutive rows make a chunk, which is one task. A chunk is a stream of 16-bit words:
//   for each length of row:  the length, and the number of rows that have it
//     for each of those rows:  its number and its first entry, both counted from the chunk's
//       for each entry:  its column, counted from the chunk's least; in two words if it is `wide`
// Rows beyond kLongestPlanned entries list no columns. The values stay where they are.
#pragma once

#include <cstdint>

namespace sparsefix {

inline constexpr int64_t kLongestPlanned = 1024;

// The words that a row of this length takes in a stream.
constexpr int64_t planned_row_words(int64_t length, bool wide) {
  return 2 + (length > kLongestPlanned ? 0 : length * (wide ? 2 : 1));
}

struct PlannedChunk {
  int64_t first_row, last_row;
  int64_t least_column, wide;
  int64_t begin, end;  // in the stream of words
};

}  // namespace sparsefix
