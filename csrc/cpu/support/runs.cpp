// Sorts each entry's key above its position, as one integer, in time linear in the entries.
// A few entries are sorted here, in one block of scratch, and many by sort.cpp.
#include "runs.h"

#include "primitives.h"
#include "radix.h"

namespace sparsefix {
namespace {

// Returns the number of runs. `items` and `spare` may be `order` and `offsets`.
template <class Item>
int64_t sort_into(const int64_t* unsorted, int64_t entries, Item* items, Item* spare, int64_t* keys,
                  int64_t* order, int64_t* offsets) {
  const int low = bits_for(entries);
  for (int64_t e = 0; e < entries; ++e) items[e] = make_item<Item>(unsorted[e], e, low);
  radix_sort(items, spare, entries, low);
  int64_t runs = 0;
  for (int64_t k = 0, previous = -1; k < entries; ++k) {
    const auto key = static_cast<int64_t>(items[k] >> low);
    order[k] = position_of(items[k], low);
    keys[runs] = key;
    offsets[runs] = k;
    runs += key != previous;
    previous = key;
  }
  offsets[runs] = entries;
  return runs;
}

}  // namespace

Runs::Runs(const int64_t* unsorted, int64_t entries, int64_t bound) : arrays_(3 * entries + 1) {
  sort(unsorted, entries, bound);
}

Runs::Runs(const Entries& pattern) {
  if (pattern.count <= kFewEntries) {
    arrays_ = Buffer<int64_t>(3 * pattern.count + 1);
    pattern.keys(0, pattern.count, arrays_.get());
    sort(arrays_.get(), pattern.count, pattern.positions());
    return;
  }
  const Sorted sorted = sort_entries(pattern);
  const Entries distinct = pattern.canonical_like(sorted.pointers, sorted.indices);
  count = distinct.count;
  arrays_ = Buffer<int64_t>(count);
  parallel_ranges(count, kGrain, [&](int64_t begin, int64_t end) {
    distinct.keys(begin, end, arrays_.get() + begin);
  });
  order_ = sorted.order, offsets_ = sorted.offsets;
  keys = arrays_.get(), order = data<int64_t>(*order_), offsets = data<int64_t>(*offsets_);
}

void Runs::sort(const int64_t* unsorted, int64_t entries, int64_t bound) {
  int64_t *const first = arrays_.get(), *const second = first + entries;
  int64_t* const third = second + entries;
  keys = first, order = second, offsets = third;
  if (bits_for(bound) + bits_for(entries) <= 64) {
    count = sort_into(unsorted, entries, reinterpret_cast<uint64_t*>(second),
                      reinterpret_cast<uint64_t*>(third), first, second, third);
  } else {
    const Buffer<uint128_t> items(2 * entries);
    count = sort_into(unsorted, entries, items.get(), items.get() + entries, first, second, third);
  }
}

}  // namespace sparsefix
