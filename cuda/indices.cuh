// Index arrays and patterns as kernels see them, and binary search in O(log n).
//
// The index type is a run-time flag. Every thread takes the same side of the branch, and each
// kernel is compiled once instead of once for every combination of int32 and int64 arrays.
#pragma once

#include "device.cuh"

namespace sparsefix::gpu {

struct Indices {
  const void* first;
  bool wide;

  __device__ int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(first)[i] : static_cast<const int32_t*>(first)[i];
  }

  // N loads behind one branch, so that all of them are in flight together.
  template <int N>
  __device__ void load(const int64_t (&at)[N], int64_t (&out)[N]) const {
    if (wide) {
#pragma unroll
      for (int n = 0; n < N; ++n) out[n] = static_cast<const int64_t*>(first)[at[n]];
    } else {
#pragma unroll
      for (int n = 0; n < N; ++n) out[n] = static_cast<const int32_t*>(first)[at[n]];
    }
  }
};

struct IndexWriter {
  void* first;
  bool wide;

  __device__ void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(first)[i] = value;
    } else {
      static_cast<int32_t*>(first)[i] = static_cast<int32_t>(value);
    }
  }
};

// Neither view keeps its tensor alive.
inline Indices reader(const Tensor& array) { return {data<void>(array), holds<int64_t>(array)}; }

inline IndexWriter writer(const Tensor& array) {
  return {mutable_data<void>(array), holds<int64_t>(array)};
}

// One dimension of a coordinate pattern.
inline Indices coordinates(const Pattern& pattern, int64_t dim) {
  return {data<int64_t>(pattern.indices) + dim * pattern.count, true};
}

inline Indices columns(const Pattern& matrix) {
  return matrix.compressed() ? reader(matrix.indices) : coordinates(matrix, 1);
}

inline int64_t position_count(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

// The first i in [begin, end) with sorted[i] >= value, or `end`.
__device__ inline int64_t lower_bound(Indices sorted, int64_t begin, int64_t end, int64_t value) {
  while (begin < end) {
    const int64_t middle = begin + ((end - begin) >> 1);
    if (sorted[middle] < value) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

// The i in [begin, end) with sorted[i] == value, or -1.
__device__ inline int64_t find(Indices sorted, int64_t begin, int64_t end, int64_t value) {
  const int64_t i = lower_bound(sorted, begin, end, value);
  return i < end && sorted[i] == value ? i : -1;
}

// The s with offsets[s] <= entry < offsets[s + 1], for an entry below offsets[segments].
__device__ inline int64_t segment_of(Indices offsets, int64_t segments, int64_t entry) {
  return lower_bound(offsets, 1, segments, entry + 1) - 1;
}

// A shape of any length as a kernel argument. Only sizes past the second need device memory.
struct Sizes {
  int64_t dims, first, second;
  const int64_t* all;

  __device__ int64_t operator[](int64_t dim) const {
    return dim == 0 ? first : dim == 1 ? second : all[dim];
  }
};

struct DeviceShape {
  OptionalTensor storage;
  Sizes sizes;

  DeviceShape(const Device& device, const Shape& shape) {
    const int64_t dims = shape.size();
    sizes = {dims, dims > 0 ? shape[0] : 1, dims > 1 ? shape[1] : 1, nullptr};
    if (dims <= 2) return;
    storage = device.positions(dims);
    device.copy(mutable_data<void>(*storage), shape.data(), byte_size(*storage),
                cudaMemcpyHostToDevice);
    sizes.all = data<int64_t>(*storage);
  }
};

}  // namespace sparsefix::gpu
