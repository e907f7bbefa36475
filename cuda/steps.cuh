// The steps that the primitives share. Only `inspect` takes patterns that may be invalid.
//
// An entry's key is its row-major position. Keys turn every form of pattern into one array, which
// is strictly increasing exactly when the pattern is canonical.
#pragma once

#include "indices.cuh"

namespace sparsefix::gpu {

using Triple = std::tuple<Tensor, Tensor, Tensor>;

// check.cu

struct Verdict {
  bool canonical;
  int64_t longest;  // no row has more entries
};

// Raises unless every pattern is valid. One synchronisation serves them all.
std::vector<Verdict> inspect(const Device& device, const std::vector<const Pattern*>& patterns);

inline Verdict inspect(const Device& device, const Pattern& pattern) {
  return inspect(device, std::vector<const Pattern*>{&pattern})[0];
}

inline void require_canonical(const Verdict& verdict) {
  require(verdict.canonical, "the pattern must be canonical: sorted, and without repeats");
}

// keys.cu

struct Arrays {
  Tensor pointers, indices;
};

// A new array, int32 if that holds both the keys and their number.
Tensor keys_of(const Device& device, const Pattern& pattern);

// The pattern of sorted keys, in the form and index dtype of `like`.
Arrays pattern_of(const Device& device, const Tensor& keys, const Pattern& like,
                  const Shape& shape);

// The row of each entry of a matrix.
Tensor rows_of(const Device& device, const Pattern& matrix);

// pointers[r] = the number of the `count` sorted keys that are below r * step.
void compress(const Device& device, Indices keys, int64_t count, int64_t step,
              const Tensor& pointers);

void copy_indices(const Device& device, Indices from, const Tensor& to);

// 0, 1, 2, ...
void fill_ascending(const Device& device, const Tensor& array);

// The array itself, or an int64 copy.
Tensor widened(const Device& device, const Tensor& array);

// radix.cu

struct Sorted {
  Tensor keys, order;
};

// A stable sort of keys below `bound`. It overwrites `keys`, whose dtype must hold their number.
Sorted sort_keys(const Device& device, const Tensor& keys, int64_t bound);

// Replaces each element of an int64 array by the sum of those before it.
void exclusive_sum(const Device& device, const Tensor& array);

// out[i] = term(0) + ... + term(i - 1), for i up to and including `count`.
template <class Term>
Tensor running_total(const Device& device, int64_t count, Term term) {
  const Tensor totals = device.positions(count + 1);
  int64_t* out = mutable_data<int64_t>(totals);
  for_each(device, count + 1, [=] __device__(int64_t i) { out[i] = i < count ? term(i) : 0; });
  exclusive_sum(device, totals);
  return totals;
}

// Synchronises.
inline int64_t last_of(const Device& device, const Tensor& array) {
  return device.read(data<int64_t>(array) + array.numel() - 1);
}

// sort.cu

struct Runs {
  Tensor keys, order, offsets;
};

// The distinct keys, the order that sorts `keys`, and the offsets of its runs. As `sort_keys`.
Runs find_runs(const Device& device, const Tensor& keys, int64_t bound);

struct Entries {
  Tensor keys, values;
};

// Strictly increasing keys, and the contiguous sum at each. The values may be the caller's own.
Entries canonical_entries(const Device& device, const Pattern& pattern, const Tensor& values,
                          const Verdict& verdict);

// transpose.cu

// The transposed pattern of a matrix in either form, compressed into arrays of `dtype`, and the
// source of each of its entries.
Triple transpose_pattern(const Device& device, const Pattern& matrix, int32_t dtype);

// gather.cu

// values[positions] for contiguous values, with zeros for position -1.
Tensor gather_values(const Device& device, const Tensor& values, const Tensor& positions);

// segment_sum.cu, spmm.cu

// A compressed matrix whose pointers and indices need not share a dtype.
struct Rows {
  Indices pointers, indices;
  int64_t rows, count, longest;
};

inline Rows rows_view(const Tensor& pointers, const Tensor& indices, int64_t longest) {
  return {reader(pointers), reader(indices), pointers.numel() - 1, indices.numel(), longest};
}

// The sum of the contiguous values[indices[e]] over each row.
Tensor sum_rows(const Device& device, const Rows& runs, const Tensor& values);

// The sum of values[e] * dense[indices[e]] over each row. A vector stands for one column.
Tensor multiply_rows(const Device& device, const Rows& matrix, const Tensor& values,
                     const Tensor& dense);

}  // namespace sparsefix::gpu
