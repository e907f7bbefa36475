// One thread's set of the columns that a row of a sparse product meets, which it lists in order.
//
// A column is marked by a plain store, so that no step waits for the one before it. A second level
// of marks tells which lines of the first to read. Where even those are too many, it sorts instead.
#pragma once

#include <numeric>

#include "../../common/counts.h"
#include "../../vector/kernels.h"
#include "buffers.h"
#include "radix.h"

namespace sparsefix {

class ColumnSet {
 public:
  using Column = uint32_t;

  // For rows of up to `longest` distinct columns below `cols`.
  ColumnSet(int64_t cols, int64_t longest)
      : lines_(ceil_div(cols, kMarkLine)),
        pages_(ceil_div(lines_, kMarkLine)),
        fine_(zeros<uint8_t>(lines_ * kMarkLine)),
        coarse_(zeros<uint8_t>(pages_ * kMarkLine)),
        numbers_(lines_),
        list_(zeros<Column>(longest + kSlack)),
        spare_(longest + kSlack) {
    std::iota(numbers_.get(), numbers_.get() + lines_, 0);
  }

  // The `count` distinct columns that walk(visit) calls visit(column) on, in increasing order.
  // bounds() gives the least and the greatest of them.
  template <class Walk, class Bounds>
  const Column* sorted(int64_t count, Walk walk, Bounds bounds) const {
    const auto take = vector_kernels().take_marks;
    uint8_t *const fine = fine_.get(), *const coarse = coarse_.get();
    Column *const list = list_.get(), *const spare = spare_.get();
    if (2 * lines_ <= count) {
      walk([=](Column col) { fine[col] = 1; });
      take(fine, numbers_.get(), lines_, list);
      return list;
    }
    int64_t first = 0, pages = pages_;
    if (pages > count) {
      const auto [least, most] = bounds();
      first = least / kPage, pages = most / kPage + 1 - first;
    }
    if (pages <= count) {
      walk([=](Column col) { fine[col] = coarse[col / kMarkLine] = 1; });
      take(fine, spare, take(coarse, numbers_.get() + first, pages, spare), list);
      return list;
    }
    Column* next = list;
    walk([=, &next](Column col) { *next = col, next += !std::exchange(fine[col], 1); });
    for (int64_t k = 0; k < count; ++k) fine[list[k]] = 0;
    if (count <= kMostRanked) return rank_sort(list, count, spare);
    radix_sort(list, spare, count, 0);
    return list;
  }

 private:
  static constexpr int64_t kPage = kMarkLine * kMarkLine, kMostRanked = 96;

  // Counts the columns below each. That is quadratic, but in vectors and without a branch.
  static const Column* rank_sort(const Column* cols, int64_t count, Column* out) {
    vectorized([=] {
      for (int64_t first = 0; first < count; first += kSlack) {
        int32_t own[kSlack], ranks[kSlack] = {};
        std::copy_n(cols + first, kSlack, own);
        for (int64_t k = 0; k < count; ++k) {
          const auto other = static_cast<int32_t>(cols[k]);
#pragma GCC unroll 1
          for (int lane = 0; lane < kSlack; ++lane) ranks[lane] += other < own[lane];
        }
        const int64_t lanes = std::min(kSlack, count - first);
        for (int64_t lane = 0; lane < lanes; ++lane) out[ranks[lane]] = own[lane];
      }
    });
    return out;
  }

  const int64_t lines_, pages_;
  const Buffer<uint8_t> fine_, coarse_;
  const Buffer<Column> numbers_, list_, spare_;
};

}  // namespace sparsefix
