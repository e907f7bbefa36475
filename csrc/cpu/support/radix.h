// Sorts unsigned integers on one thread, by the bits in which they differ.
//
// An array that fits the cache and needs few digits is sorted from the lowest digit up, which has
// no unpredictable branch. Any other is split by its highest digit first.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sparsefix {

using uint128_t = unsigned __int128;

// The number of bits up to the highest one that is set.
inline int bit_length(uint64_t x) { return x == 0 ? 0 : 64 - __builtin_clzll(x); }
inline int bit_length(uint32_t x) { return bit_length(uint64_t{x}); }
inline int bit_length(uint128_t x) {
  const auto high = static_cast<uint64_t>(x >> 64);
  return high != 0 ? 64 + bit_length(high) : bit_length(static_cast<uint64_t>(x));
}

// An entry's key above its position, which has `low` bits. Sorting these sorts the keys stably.
template <class Item>
Item make_item(int64_t key, int64_t position, int low) {
  return static_cast<Item>(key) << low | static_cast<Item>(position);
}

template <class Item>
int64_t position_of(Item item, int low) {
  return static_cast<int64_t>(item & ((Item{1} << low) - 1));
}

namespace radix {

inline constexpr int kMaxDigitBits = 11;
inline constexpr int kMaxPasses = 4;
inline constexpr int kSplitBits = 8;
inline constexpr int64_t kShort = 32;
inline constexpr int64_t kCached = 1 << 16;

template <class Item>
void insertion_sort(Item* items, int64_t count) {
  for (int64_t k = 1; k < count; ++k) {
    const Item item = items[k];
    int64_t slot = k;
    for (; slot > 0 && item < items[slot - 1]; --slot) items[slot] = items[slot - 1];
    items[slot] = item;
  }
}

// A stable counting sort by one digit. Leaves the end of each digit's run in `ends`.
template <class Item, class Count>
void distribute(const Item* from, Item* to, int64_t count, int shift, int bits, Count* ends) {
  const size_t mask = (size_t{1} << bits) - 1;
  std::fill(ends, ends + mask + 1, 0);
#pragma GCC unroll 4
  for (int64_t k = 0; k < count; ++k) ++ends[static_cast<size_t>(from[k] >> shift) & mask];
  Count total = 0;
#pragma GCC unroll 4
  for (size_t digit = 0; digit <= mask; ++digit) {
    const Count size = ends[digit];
    ends[digit] = total;
    total += size;
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < count; ++k) {
    const Item item = from[k];
    to[ends[static_cast<size_t>(item >> shift) & mask]++] = item;
  }
}

template <class Item>
__attribute__((noinline)) void sort_upward(Item* items, Item* spare, int64_t count, int low,
                                           int bits, int passes) {
  uint32_t ends[1 << kMaxDigitBits];
  const int digit = (bits + passes - 1) / passes;
  Item *from = items, *to = spare;
  for (int done = 0; done < bits; done += digit) {
    distribute(from, to, count, low + done, std::min(digit, bits - done), ends);
    std::swap(from, to);
  }
  if (from != items) std::copy(from, from + count, items);
}

}  // namespace radix

// Sorts `items`. Those that agree from bit `low` up must be in increasing order already.
template <class Item>
void radix_sort(Item* items, Item* spare, int64_t count, int low) {
  using namespace radix;
  if (count <= kShort) return insertion_sort(items, count);
  Item differing = 0;
  for (int64_t k = 1; k < count; ++k) differing |= items[k] ^ items[0];
  const int bits = bit_length(differing) - low;
  if (bits <= 0) return;
  const int digit = std::min(bits_for(count) + 1, kMaxDigitBits);
  const int passes = (bits + digit - 1) / digit;
  if (passes <= kMaxPasses && count <= kCached) {
    return sort_upward(items, spare, count, low, bits, passes);
  }
  int64_t ends[1 << kSplitBits];
  const int split = std::min({bits, digit, kSplitBits});
  distribute(items, spare, count, low + bits - split, split, ends);
  std::copy(spare, spare + count, items);
  for (int64_t run = 0, begin = 0; run < (1 << split); begin = ends[run++]) {
    if (ends[run] - begin > 1) radix_sort(items + begin, spare, ends[run] - begin, low);
  }
}

}  // namespace sparsefix
