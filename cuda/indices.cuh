// Index arrays and shapes as kernels see them, and binary search in O(log n).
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

  // The elements `step` apart from `at` on, or 0 for those `left` or more away. All the loads stand
  // behind one branch, so that they are in flight together.
  template <int N>
  __device__ void load(int64_t at, int step, int left, int64_t (&out)[N]) const {
    if (wide) {
      const int64_t* from = static_cast<const int64_t*>(first) + at;
#pragma unroll
      for (int n = 0; n < N; ++n) out[n] = n * step < left ? from[n * step] : 0;
    } else {
      const int32_t* from = static_cast<const int32_t*>(first) + at;
#pragma unroll
      for (int n = 0; n < N; ++n) out[n] = n * step < left ? from[n * step] : 0;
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

// Whether 0 <= index < size.
__device__ inline bool within(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// The first i in [begin, end) with sorted[i] >= value, or `end`. Like the other searches, it reads
// and answers within that range whatever the array holds.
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

// A shape of any length as a kernel argument. Only sizes past the fourth need device memory.
struct Sizes {
  static constexpr int kInline = 4;

  int64_t dims, s0, s1, s2, s3;
  const int64_t* rest;

  __device__ int64_t operator[](int64_t dim) const {
    return dim == 0 ? s0 : dim == 1 ? s1 : dim == 2 ? s2 : dim == 3 ? s3 : rest[dim - kInline];
  }
};

struct DeviceShape {
  OptionalTensor storage;
  Sizes sizes;

  DeviceShape(const Device& device, const Shape& shape);
};

}  // namespace sparsefix::gpu
