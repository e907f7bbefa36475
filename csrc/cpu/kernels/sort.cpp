// _sort: the distinct keys of a pattern in order, the stable sorting order, and its runs.
//
// Each entry becomes one integer, its key above its position, so that sorting the integers is a
// stable sort of the keys. They fall into buckets that fit the cache: the rows of a compressed
// pattern, or the highest bits of coordinates. Buckets are sorted and counted in parallel, and then
// written out. Time and memory are linear in the entries and rows, whatever the shape.
#include <numeric>
#include <utility>

#include "../support/primitives.h"
#include "../support/radix.h"

namespace sparsefix {
namespace {

constexpr int64_t kBucketSize = 4096;
constexpr int kMaxBucketBits = 11;

// Room to sort in, which grows to the longest array that one worker meets.
template <class Item>
class Spare {
 public:
  Item* get(int64_t count) {
    if (count > size_) items_ = Buffer<Item>(size_ = std::max(count, 2 * size_));
    return items_.get();
  }

 private:
  Buffer<Item> items_;
  int64_t size_ = 0;
};

// The items of one sort. Those of 64 bits live in the array that becomes the order.
template <class Item>
class Items {
 public:
  explicit Items(const Entries& pattern)
      : low(bits_for(pattern.count)),
        order(new_tensor(pattern.indices, {pattern.count}, dtype_code<int64_t>())),
        own_(sizeof(Item) > 8 ? pattern.count : 0),
        items_(sizeof(Item) > 8 ? own_.get() : mutable_data<Item>(order)) {}

  Item* get() const { return items_; }

  const int low;  // the bits of a position
  const Tensor order;

 private:
  Buffer<Item> own_;
  Item* items_;
};

template <class Item>
int64_t count_runs(const Item* items, int64_t count, int low) {
  int64_t runs = count > 0;
  for (int64_t k = 1; k < count; ++k) runs += (items[k] ^ items[k - 1]) >> low != 0;
  return runs;
}

// Writes where each of the `runs` runs of the sorted items from `begin` on starts.
template <class Item>
void find_runs(const Item* items, int64_t begin, int64_t runs, int low, int64_t* offsets) {
  if (runs > 0) offsets[0] = begin;
  for (int64_t k = begin + 1, run = 1; run < runs; ++k) {
    offsets[run] = k;
    run += (items[k] ^ items[k - 1]) >> low != 0;
  }
}

template <class Item>
void write_order(const Item* items, int64_t begin, int64_t end, int low, int64_t* order) {
  for (int64_t k = begin; k < end; ++k) order[k] = position_of(items[k], low);
}

Sorted new_result(const Entries& pattern, Tensor pointers, Tensor order, int64_t runs) {
  Tensor offsets = new_tensor(order, {runs + 1});
  mutable_data<int64_t>(offsets)[runs] = pattern.count;
  return {pointers, pattern.new_indices(runs), order, offsets};
}

template <class Item, class I>
Sorted sort_rows(const Entries& pattern, const Rows<I>& matrix) {
  const Items<Item> store(pattern);
  Item* const items = store.get();
  const int low = store.low;
  const I* const starts = matrix.pointers;
  const Tensor pointers = pattern.new_pointers();
  I* const runs = mutable_data<I>(pointers);
  parallel_rows(matrix, kBucketSize, [&](int64_t first, int64_t last) {
    const int64_t begin = starts[first], end = starts[last];
    require_in_bounds(pattern.facts.valid() ||
                      all_below(matrix.indices + begin, end - begin, matrix.cols));
    for (int64_t e = begin; e < end; ++e) items[e] = make_item<Item>(matrix.indices[e], e, low);
    Spare<Item> spare;
    for (int64_t row = first; row < last; ++row) {
      Item* const own = items + starts[row];
      const int64_t length = starts[row + 1] - starts[row];
      if (length <= radix::kShort) {
        radix::insertion_sort(own, length);
      } else if (!std::is_sorted(own, own + length)) {
        radix_sort(own, spare.get(length), length, low);
      }
      runs[row + 1] = static_cast<I>(count_runs(own, length, low));
    }
  });
  runs[0] = 0;
  std::partial_sum(runs, runs + matrix.rows + 1, runs);

  const Sorted out = new_result(pattern, pointers, store.order, runs[matrix.rows]);
  I* const indices = mutable_data<I>(out.indices);
  int64_t* const order = mutable_data<int64_t>(out.order);
  int64_t* const offsets = mutable_data<int64_t>(out.offsets);
  parallel_rows(matrix, kGrain, [&](int64_t first, int64_t last) {
    const int64_t begin = starts[first], end = starts[last];
    if (runs[last] - runs[first] == end - begin) {
      std::iota(offsets + runs[first], offsets + runs[last], begin);
    } else {
      for (int64_t row = first; row < last; ++row) {
        find_runs(items, starts[row], runs[row + 1] - runs[row], low, offsets + runs[row]);
      }
    }
    for (int64_t run = runs[first], stop = runs[last]; run < stop; ++run) {
      indices[run] = static_cast<I>(items[offsets[run]] >> low);
    }
    write_order(items, begin, end, low, order);
  });
  return out;
}

// Fills `items` bucket by bucket, each in order of position, and returns where the buckets start.
template <class Item>
std::vector<int64_t> fill_buckets(const Entries& pattern, const Shape& radices, int key_bits,
                                  Item* items, int low) {
  const int64_t count = pattern.count;
  const int bits = std::min({bits_for(ceil_div(count, kBucketSize)), key_bits, kMaxBucketBits});
  const int shift = key_bits - bits;
  const int64_t buckets = int64_t{1} << bits, parts = worker_count(count / kBucketSize);
  const int64_t pitch = buckets + 8;  // a cache line apart
  std::vector<int64_t> slots(parts * pitch), starts(buckets + 1);
  const auto for_each_key = [&](auto visit) {
    parallel_tasks(parts, [&](int64_t part) {
      int64_t keys[kBlock];
      int64_t* const own = slots.data() + part * pitch;
      const int64_t end = part_start(count, parts, part + 1);
      for (int64_t begin = part_start(count, parts, part); begin < end; begin += kBlock) {
        const int64_t length = std::min(kBlock, end - begin);
        pattern.keys(begin, begin + length, radices, keys);
        vectorized([=, key = keys + 0] {
#pragma GCC unroll 4
          for (int64_t k = 0; k < length; ++k) visit(own[key[k] >> shift], key[k], begin + k);
        });
      }
    });
  };
  if (buckets > 1 || parts > 1) for_each_key([](int64_t& slot, int64_t, int64_t) { ++slot; });
  for (int64_t bucket = 0, total = 0; bucket < buckets; ++bucket) {
    starts[bucket] = total;
    for (int64_t part = 0; part < parts; ++part) {
      total += std::exchange(slots[part * pitch + bucket], total);
    }
  }
  starts[buckets] = count;
  for_each_key([=](int64_t& slot, int64_t key, int64_t position) {
    items[slot++] = make_item<Item>(key, position, low);
  });
  return starts;
}

// Items of 64 bits hold each coordinate in a field of bits, and `radices` are the powers of two
// that say so. Wider items hold the plain key, and their coordinates are fetched by position.
template <class Item>
Sorted sort_coordinates(const Entries& pattern, const Shape& radices, int key_bits) {
  const Items<Item> store(pattern);
  Item* const items = store.get();
  const int low = store.low;
  const std::vector<int64_t> starts = fill_buckets(pattern, radices, key_bits, items, low);
  const auto buckets = static_cast<int64_t>(starts.size()) - 1;
  const int workers = worker_count(buckets);
  std::vector<Spare<Item>> spares(workers);
  std::vector<int64_t> runs(buckets + 1);
  parallel_workers(buckets, workers, [&](int64_t bucket, int worker) {
    Item* const own = items + starts[bucket];
    const int64_t length = starts[bucket + 1] - starts[bucket];
    radix_sort(own, spares[worker].get(length), length, low);
    runs[bucket + 1] = vectorized([=] { return count_runs(own, length, low); });
  });
  std::partial_sum(runs.begin(), runs.end(), runs.begin());

  const int64_t total = runs[buckets];
  const Sorted out = new_result(pattern, pattern.new_pointers(), store.order, total);
  int64_t* const indices = mutable_data<int64_t>(out.indices);
  int64_t* const order = mutable_data<int64_t>(out.order);
  int64_t* const offsets = mutable_data<int64_t>(out.offsets);
  parallel_tasks(buckets, [&](int64_t bucket) {
    const int64_t first = runs[bucket], last = runs[bucket + 1];
    const int64_t begin = starts[bucket], end = starts[bucket + 1];
    find_runs(items, begin, last - first, low, offsets + first);
    int shift = low;
    for (int64_t dim = pattern.dims() - 1; dim >= 0; shift += bits_for(radices[dim--])) {
      int64_t* const axis = indices + dim * total;
      const int64_t* const source = pattern.axis(dim);
      const int64_t mask = radices[dim] - 1;
      for (int64_t run = first; run < last; ++run) {
        const Item item = items[offsets[run]];
        axis[run] = sizeof(Item) > 8 ? source[position_of(item, low)]
                                     : static_cast<int64_t>(item >> shift) & mask;
      }
    }
    vectorized([=] { write_order(items, begin, end, low, order); });
  });
  return out;
}

// The result for a pattern that is canonical already.
Sorted copy_of(const Entries& pattern) {
  const int64_t count = pattern.count, bytes = element_bytes(pattern.indices);
  const Tensor pointers = pattern.new_pointers();
  if (pattern.compressed()) {
    std::copy_n(data<char>(*pattern.pointers), pointers.numel() * bytes,
                mutable_data<char>(pointers));
  }
  const Tensor identity = new_tensor(pattern.indices, {count}, dtype_code<int64_t>());
  const Sorted out = new_result(pattern, pointers, identity, count);
  const char* const from = data<char>(pattern.indices);
  char* const to = mutable_data<char>(out.indices);
  int64_t* const order = mutable_data<int64_t>(out.order);
  int64_t* const offsets = mutable_data<int64_t>(out.offsets);
  const int64_t pitch = pattern.indices.stride(0);
  const int64_t axes = pattern.compressed() ? 1 : pattern.dims();
  parallel_ranges(count, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t axis = 0; axis < axes; ++axis) {
      std::copy_n(from + (axis * pitch + begin) * bytes, (end - begin) * bytes,
                  to + (axis * count + begin) * bytes);
    }
    std::iota(order + begin, order + end, begin);
    std::iota(offsets + begin, offsets + end, begin);
  });
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sort(OptionalTensor pointers, Tensor indices,
                                                Shape shape, int64_t facts) {
  const Sorted out = sort_entries(Entries(pointers, indices, std::move(shape), facts));
  return {out.pointers, out.indices, out.order, out.offsets};
}

}  // namespace

Sorted sort_entries(const Entries& pattern) {
  if (is_canonical(pattern)) return copy_of(pattern);
  const int room = 63 - bits_for(pattern.count);
  if (pattern.compressed()) {
    return pattern.with_rows([&](const auto& matrix) {
      return bits_for(matrix.cols) <= room ? sort_rows<uint64_t>(pattern, matrix)
                                           : sort_rows<uint128_t>(pattern, matrix);
    });
  }
  int field_bits = 0;
  for (int64_t size : pattern.shape) field_bits += bits_for(size);
  if (field_bits > std::min(room, 62)) {
    return sort_coordinates<uint128_t>(pattern, pattern.shape, bits_for(pattern.positions()));
  }
  Shape radices;
  for (int64_t size : pattern.shape) radices.push_back(int64_t{1} << bits_for(size));
  return sort_coordinates<uint64_t>(pattern, radices, field_bits);
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_sort", TORCH_BOX(&sort)); }

}  // namespace sparsefix
