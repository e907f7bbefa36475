// _may_repeat: false if an unsorted pattern stores no position twice, found without a sort.
//
// Each key is scrambled by a one-to-one function. Chunks of entries are grouped by the leading bits
// of that, and each group then goes through a hash table that fits the cache. The cost is linear in
// the entries.
#include <atomic>

#include "rows.h"

namespace sparsefix::rows {
namespace {

constexpr int64_t kGroupSize = 2048;
constexpr int kMostGroupBits = 12;

// Never 0, which marks a free slot.
inline uint64_t scrambled(int64_t key) {
  const uint64_t x = (static_cast<uint64_t>(key) + 1) * 0x9e3779b97f4a7c15;
  return (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
}

// Writes the scrambled keys of the entries [begin, end) by group, and where each group starts.
void group_chunk(const Entries& pattern, int64_t begin, int64_t end, int bits, uint64_t* out,
                 uint16_t* starts) {
  const int64_t count = end - begin, groups = int64_t{1} << bits;
  const Buffer<int64_t> keys(count);
  pattern.keys(begin, end, keys.get());
  uint64_t* const hashes = reinterpret_cast<uint64_t*>(keys.get());
  vectorized([=] {
    for (int64_t k = 0; k < count; ++k) hashes[k] = scrambled(static_cast<int64_t>(hashes[k]));
  });
  std::fill_n(starts, groups + 1, 0);
  for (int64_t k = 0; k < count; ++k) ++starts[hashes[k] >> (64 - bits)];
  std::partial_sum(starts, starts + groups + 1, starts);
  for (int64_t k = 0; k < count; ++k) out[--starts[hashes[k] >> (64 - bits)]] = hashes[k];
}

bool may_repeat(OptionalTensor pointers, Tensor indices, Shape shape, int64_t facts) {
  static_assert(kGrain <= std::numeric_limits<uint16_t>::max());
  const Entries pattern(pointers, indices, std::move(shape), facts);
  const int64_t count = pattern.count, chunks = ceil_div(count, kGrain);
  const int bits = std::clamp(bits_for(count / kGroupSize), 1, kMostGroupBits);
  const int64_t groups = int64_t{1} << bits;
  const Buffer<uint64_t> hashes(count);
  const Buffer<uint16_t> starts(chunks * (groups + 1));
  parallel_tasks(chunks, [&](int64_t chunk) {
    const int64_t begin = chunk * kGrain;
    group_chunk(pattern, begin, std::min(count, begin + kGrain), bits, &hashes[begin],
                &starts[chunk * (groups + 1)]);
  });

  std::atomic<bool> found{false};
  parallel_ranges(groups, 4, [&](int64_t first, int64_t last) {
    for (int64_t group = first; group < last && !found; ++group) {
      const auto bounds = [&](int64_t chunk) { return &starts[chunk * (groups + 1) + group]; };
      int64_t size = 0;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) size += bounds(chunk)[1] - bounds(chunk)[0];
      // Only copies make a group so large. The caller sorts in any case, and learns the truth.
      if (size > 4 * (count / groups + kGroupSize)) return found.store(true);
      const uint64_t mask = (uint64_t{8} << bits_for(size)) - 1;  // so few slots collide
      const Buffer<uint64_t> table = zeros<uint64_t>(mask + 1);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const uint64_t* own = &hashes[chunk * kGrain];
        __builtin_prefetch(&hashes[std::min(chunk + 1, chunks - 1) * kGrain] +
                           bounds(std::min(chunk + 1, chunks - 1))[0]);
        for (int64_t k = bounds(chunk)[0], end = bounds(chunk)[1]; k < end; ++k) {
          uint64_t slot = own[k] >> 16 & mask;
          for (; table[slot] != 0; slot = (slot + 1) & mask) {
            if (table[slot] == own[k]) return found.store(true);
          }
          table[slot] = own[k];
        }
      }
    }
  });
  return found;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_may_repeat", TORCH_BOX(&may_repeat)); }

}  // namespace sparsefix::rows
