// The two calls into CUB: a stable radix sort over the bits in use, O(n * bits), and an integer
// scan, O(n). They are compiled here once, for every other file.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

// CUB takes 64-bit lengths in both calls from version 2.8, which CUDA 12.9 ships.
#if CUB_VERSION >= 200800
using Count = int64_t;
#else
using Count = int;
#endif

Count length_of(const Tensor& array) {
  require(array.numel() <= std::numeric_limits<Count>::max(), "sorting or counting ", array.numel(),
          " entries needs a build with CUDA 12.9 or later");
  return static_cast<Count>(array.numel());
}

// A CUB call only reports the scratch that it needs when it is given none.
template <class Call>
void with_scratch(const Device& device, Call call) {
  size_t bytes = 0;
  require_success(call(nullptr, bytes));
  const Tensor scratch = device.scratch<char>(std::max<int64_t>(bytes, 1));
  require_success(call(mutable_data<void>(scratch), bytes));
}

template <class Word>
Sorted sort_pairs(const Device& device, const Sorted& in, int bits) {
  const Count count = length_of(in.keys);
  const int32_t dtype = dtype_code(in.keys);
  const Sorted spare = {device.array({count}, dtype), device.array({count}, dtype)};
  cub::DoubleBuffer<Word> keys(mutable_data<Word>(in.keys), mutable_data<Word>(spare.keys));
  cub::DoubleBuffer<Word> order(mutable_data<Word>(in.order), mutable_data<Word>(spare.order));
  with_scratch(device, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, order, count, 0, bits,
                                           device.stream());
  });
  return {keys.selector ? spare.keys : in.keys, order.selector ? spare.order : in.order};
}

}  // namespace

Sorted sort_keys(const Device& device, const Sorted& in, int64_t bound) {
  const int bits = bits_for(bound);
  if (bits == 0 || in.keys.numel() < 2) return in;
  return (holds<int64_t>(in.keys) ? sort_pairs<uint64_t> : sort_pairs<uint32_t>)(device, in, bits);
}

void exclusive_sum(const Device& device, const Tensor& array) {
  const Count count = length_of(array);
  int64_t* totals = mutable_data<int64_t>(array);
  with_scratch(device, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, totals, totals, count, device.stream());
  });
}

}  // namespace sparsefix::gpu
