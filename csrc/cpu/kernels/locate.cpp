// _locate: the position of each of a query's keys among the keys of a canonical pattern, or -1.
//
// A table on the highest bits of the keys narrows each search to a bucket, and bisection finishes
// it. The cost is linear in both patterns, times the logarithm of the fullest bucket.
#include "../support/primitives.h"
#include "../support/radix.h"

namespace sparsefix {
namespace {

class KeyTable {
 public:
  // The table has about one bucket for each query, and no more than there are keys.
  KeyTable(const Entries& pattern, int64_t queries) : count_(pattern.count), keys_(count_) {
    parallel_ranges(count_, kGrain / 4, [&](int64_t begin, int64_t end) {
      pattern.keys(begin, end, keys_.get() + begin);
    });
    if (count_ == 0) return;
    least_ = keys_[0];
    span_ = keys_[count_ - 1] - least_ + 1;
    shift_ = std::max(0, bits_for(span_) - bits_for(std::min(count_, queries)));
    const int64_t buckets = bucket_of(keys_[count_ - 1]) + 1;
    starts_ = Buffer<int64_t>(buckets + 1);
    parallel_ranges(buckets, kGrain, [&](int64_t first, int64_t last) { index(first, last); });
    starts_[buckets] = count_;
  }

  int64_t find(int64_t key) const {
    if (!below(key - least_, span_)) return -1;
    const int64_t bucket = bucket_of(key);
    int64_t at = starts_[bucket];
    for (int64_t size = starts_[bucket + 1] - at; size > 1; size -= size / 2) {
      at += keys_[at + size / 2] <= key ? size / 2 : 0;
    }
    return at | -static_cast<int64_t>(keys_[at] != key);
  }

 private:
  int64_t bucket_of(int64_t key) const { return (key - least_) >> shift_; }

  int64_t start_of(int64_t bucket) const {
    const int64_t* keys = keys_.get();
    const auto before = [&](int64_t key) { return bucket_of(key) < bucket; };
    return std::partition_point(keys, keys + count_, before) - keys;
  }

  // Finds the first key at or after each of the buckets [first, last).
  void index(int64_t first, int64_t last) {
    const int64_t begin = start_of(first), end = start_of(last);
    int64_t* starts = starts_.get();
    std::fill(starts + first, starts + last, end);
    for (int64_t e = end; e-- > begin;) starts[bucket_of(keys_[e])] = e;
    for (int64_t bucket = last, next = end; bucket-- > first;) {
      starts[bucket] = next = std::min(next, starts[bucket]);
    }
  }

  int64_t count_, least_ = 0, span_ = 0;
  int shift_ = 0;
  Buffer<int64_t> keys_, starts_;
};

Tensor locate(OptionalTensor pointers, Tensor indices, Shape shape, OptionalTensor query_pointers,
              Tensor query_indices, Shape query_shape, int64_t facts, int64_t query_facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  const Entries query(query_pointers, query_indices, std::move(query_shape), query_facts);
  operands::locate(pattern, query);
  require_canonical(pattern);
  const KeyTable table(pattern, query.count);
  Tensor out = new_tensor(query_indices, {query.count}, dtype_code<int64_t>());
  int64_t* positions = mutable_data<int64_t>(out);
  parallel_ranges(query.count, kGrain / 4, [&](int64_t begin, int64_t end) {
    query.keys(begin, end, positions + begin);
    for (int64_t e = begin; e < end; ++e) positions[e] = table.find(positions[e]);
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_locate", TORCH_BOX(&locate)); }

}  // namespace sparsefix
