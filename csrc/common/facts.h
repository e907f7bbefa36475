// What the caller of a primitive knows about a pattern. torchsparsefix/_primitives/facts.py
// defines the same bits.
#pragma once

#include <cstdint>

namespace sparsefix {

struct Facts {
  static constexpr int64_t kValid = 1;       // pointers and indices are within their bounds
  static constexpr int64_t kSorted = 2;      // no entry comes before the one that precedes it
  static constexpr int64_t kUnique = 4;      // no position is stored twice
  static constexpr int64_t kDisordered = 8;  // it was looked at, and is not canonical
  static constexpr int64_t kFlagged = 16;    // its tensor claims to be canonical, perhaps falsely
  static constexpr int64_t kCanonical = kValid | kSorted | kUnique;
  static constexpr int kLongestShift = 8;  // from here on: the longest row plus one, or 0

  int64_t bits = 0;

  bool has(int64_t wanted) const { return (bits & wanted) == wanted; }
  bool valid() const { return has(kValid); }
  bool canonical() const { return has(kCanonical); }

  // No row has more entries than this. `otherwise` is the bound when none is known.
  int64_t longest(int64_t otherwise) const {
    return bits >> kLongestShift ? (bits >> kLongestShift) - 1 : otherwise;
  }

  // What `_check` returns. A negative `longest` was not measured.
  static Facts found(bool canonical, int64_t longest = -1) {
    return {(canonical ? kCanonical : kValid | kDisordered) | (longest + 1) << kLongestShift};
  }
};

}  // namespace sparsefix
