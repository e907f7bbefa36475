// Stands in for CUB's radix sort: stable, blind to the bits outside the range given, and leaving
// its result in either half of a double buffer.
#pragma once

#include <algorithm>

#include "device_scan.cuh"

namespace cub {

template <class T>
struct DoubleBuffer {
  T* buffers[2];
  int selector = 0;

  DoubleBuffer(T* current, T* alternate) : buffers{current, alternate} {}
  T* Current() const { return buffers[selector]; }
  T* Alternate() const { return buffers[!selector]; }
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* scratch, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int64_t count, int begin_bit,
                               int end_bit, cudaStream_t stream) {
    if (begin_bit >= end_bit || end_bit > int{8 * sizeof(Key)}) return cudaErrorInvalidValue;
    if (only_asks(scratch, bytes, stream)) return cudaSuccess;
    for (int bit = begin_bit; bit < end_bit; bit += 8) {
      const Key mask = (Key{1} << std::min(8, end_bit - bit)) - 1;
      int64_t next[257] = {};
      for (int64_t i = 0; i < count; ++i) ++next[((keys.Current()[i] >> bit) & mask) + 1];
      for (int digit = 1; digit < 256; ++digit) next[digit] += next[digit - 1];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t to = next[(keys.Current()[i] >> bit) & mask]++;
        keys.Alternate()[to] = keys.Current()[i];
        values.Alternate()[to] = values.Current()[i];
      }
      keys.selector ^= 1;
      values.selector ^= 1;
    }
    return cudaSuccess;
  }
};

}  // namespace cub
