// _transpose: a stable counting sort of a matrix's entries by one of their coordinates.
//
// Each thread counts a contiguous part of the entries, and running sums over (group, part) give it
// the slots to fill, so the result is the same for any number of parts. Time and memory are linear
// in the entries and groups.
#include <utility>

#include "../support/product.h"

namespace sparsefix {
namespace {

template <class F>
void for_each_block(int64_t count, int64_t parts, const F& body) {
  parallel_tasks(parts, [&](int64_t part) {
    const int64_t end = part_start(count, parts, part + 1);
    for (int64_t begin = part_start(count, parts, part); begin < end; begin += kBlock) {
      body(part, begin, std::min(end, begin + kBlock));
    }
  });
}

// The next free slot of each group, for each part.
template <class I>
struct Slots {
  int64_t parts, groups;
  Buffer<I> next;

  I* of(int64_t part) const { return next.get() + part * groups; }
};

template <class I>
Slots<I> count_groups(int dim, const Entries& pattern, I* pointers) {
  const int64_t count = pattern.count, groups = pattern.shape[dim];
  const int64_t parts = worker_count(std::min(count / (kGrain / 2), 2 * count / (groups + 1)));
  Slots<I> slots{parts, groups, Buffer<I>(parts * groups)};
  parallel_tasks(parts, [&](int64_t part) { std::fill_n(slots.of(part), groups, 0); });
  for_each_block(count, parts, [&](int64_t part, int64_t begin, int64_t end) {
    int64_t scratch[kBlock];
    const int64_t* group = pattern.coordinate(dim, begin, end, scratch);
    I* sizes = slots.of(part);
#pragma GCC unroll 4
    for (int64_t k = 0; k < end - begin; ++k) ++sizes[group[k]];
  });
  I* const next = slots.next.get();
  I total = 0;
  for (int64_t group = 0; group < groups; ++group) {
    pointers[group] = total;
    for (int64_t part = 0; part < parts; ++part) {
      total += std::exchange(next[part * groups + group], total);
    }
  }
  pointers[groups] = total;
  return slots;
}

// Moves each entry's other coordinate, and payload(entry), to the entry's slot. It notes that slot
// in `noted`, if there is such an array.
template <class I, class T, class Payload>
void fill_groups(int dim, const Entries& pattern, const Slots<I>& slots, I* indices, T* out,
                 Payload payload, I* noted = nullptr) {
  for_each_block(pattern.count, slots.parts,
                 [=, &pattern, &slots](int64_t part, int64_t begin, int64_t end) {
                   int64_t scratch[2][kBlock];
                   const int64_t* group = pattern.coordinate(dim, begin, end, scratch[0]);
                   const int64_t* other = pattern.coordinate(1 - dim, begin, end, scratch[1]);
                   I* next = slots.of(part);
                   // Stores that miss the cache wait for each other, and prefetches do not.
                   constexpr int64_t kAhead = 16;
                   const int64_t count = end - begin;
                   I places[kBlock + kAhead];
#pragma GCC unroll 4
                   for (int64_t k = 0; k < count; ++k) places[k] = next[group[k]]++;
                   if (noted) std::copy_n(places, count, noted + begin);
                   std::fill_n(places + count, kAhead, 0);
                   for (int64_t k = 0; k < count; ++k) {
                     __builtin_prefetch(indices + places[k + kAhead], 1);
                     __builtin_prefetch(out + places[k + kAhead], 1);
                     const I slot = places[k];
                     indices[slot] = static_cast<I>(other[k]);
                     out[slot] = payload(begin + k);
                   }
                 });
}

Tensor new_pointers(const Entries& pattern, int64_t groups, int32_t dtype) {
  require(groups < std::numeric_limits<int64_t>::max(), "out of memory: too many rows");
  return new_tensor(pattern.indices, {groups + 1}, dtype);
}

template <class I>
Sparse group_values(int dim, const Entries& pattern, const Tensor& values, I* places = nullptr) {
  const Tensor pointers = new_pointers(pattern, pattern.shape[dim], dtype_code<I>());
  const Tensor indices = new_tensor(pointers, {pattern.count});
  const Tensor moved = new_tensor(values, {pattern.count});
  const Slots<I> slots = count_groups(dim, pattern, mutable_data<I>(pointers));
  dispatch_size(values, [&](auto tag) {
    using T = decltype(tag);
    fill_groups(
        dim, pattern, slots, mutable_data<I>(indices), mutable_data<T>(moved),
        [from = data<T>(values)](int64_t entry) { return from[entry]; }, places);
  });
  const int64_t facts = pattern.facts.canonical() ? Facts::kCanonical : Facts::kValid;
  return {Entries(pointers, indices, {pattern.shape[dim], pattern.shape[1 - dim]}, facts), moved};
}

std::tuple<Tensor, Tensor, Tensor> transpose(Tensor pointers_in, Tensor indices_in, Shape shape,
                                             int64_t facts) {
  const Entries pattern(pointers_in, indices_in, std::move(shape), facts);
  const Tensor pointers = new_pointers(pattern, pattern.cols(), dtype_code(indices_in));
  const Tensor indices = new_tensor(pointers, {pattern.count});
  const Tensor order = new_tensor(pointers, {pattern.count}, dtype_code<int64_t>());
  pattern.with_rows([&](const auto& matrix) {
    using I = IndexOf<std::decay_t<decltype(matrix)>>;
    if (matrix.count > 0) require_fits<I>(matrix.row_of(matrix.count - 1));
    const Slots<I> slots = count_groups(1, pattern, mutable_data<I>(pointers));
    fill_groups(1, pattern, slots, mutable_data<I>(indices), mutable_data<int64_t>(order),
                [](int64_t entry) { return entry; });
  });
  return {pointers, indices, order};
}

}  // namespace

Sparse grouped_by(int dim, const Entries& pattern, const Tensor& values) {
  const int64_t largest = std::max(pattern.count, pattern.shape[1 - dim]);
  return largest <= std::numeric_limits<int32_t>::max()
             ? group_values<int32_t>(dim, pattern, compact(values))
             : group_values<int64_t>(dim, pattern, compact(values));
}

Sparse transposed(const Entries& pattern, const Tensor& values, int32_t* places) {
  return group_values<int32_t>(1, pattern, compact(values), places);
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_transpose", TORCH_BOX(&transpose)); }

}  // namespace sparsefix
