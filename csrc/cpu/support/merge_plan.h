// The part of _merge that depends on the patterns alone: which entries of two canonical patterns
// meet, and where each goes in their union or intersection.
#pragma once

#include "entries.h"

namespace sparsefix {

// A place in the merged order: the entries of each pattern before it, and the row that it lies in.
struct Cut {
  int64_t a, b, row;
};

// A stretch of the merged order, short enough for 16 bits to number its entries.
struct Piece {
  Cut begin, end;
  int64_t size;    // its entries in the result
  int64_t offset;  // where they start

  // Union: where each entry of a, and of b, goes among the piece's results.
  // Intersection: which of the piece's entries of a, and of b, each result comes from.
  uint16_t *a_map, *b_map;

  int64_t a_count() const { return end.a - begin.a; }
  int64_t b_count() const { return end.b - begin.b; }
};

struct MergePlan {
  // For compressed patterns this also fills `pointers`, of the rows (begin.row, end.row] of each
  // piece, counting from that piece's offset.
  MergePlan(const Entries& a, const Entries& b, bool intersect, const Tensor& pointers);

  std::vector<Piece> pieces;
  int64_t size = 0;
  bool valid = true;  // false, and nothing else holds, unless both patterns are canonical

 private:
  Buffer<uint16_t> maps_;
};

}  // namespace sparsefix
