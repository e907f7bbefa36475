// The steps that the primitives share. A step that takes a Pattern asserts on the device that it is
// valid, unless its facts say so. None waits for the stream unless it says so.
//
// An entry's key is its row-major position. Keys turn every form of pattern into one array, which
// is strictly increasing exactly when the pattern is canonical.
#pragma once

#include "indices.cuh"

namespace sparsefix::gpu {

using Triple = std::tuple<Tensor, Tensor, Tensor>;

struct Arrays {
  Tensor pointers, indices;
};

// The order of entries that a step relies on, and so asserts. `rows` is for coordinates, whose rows
// must then never fall.
enum class Order { any, rows, canonical };

inline constexpr const char* kBadIndex = "an index is out of bounds";
inline constexpr const char* kBadPointer = "row pointers must rise from 0 to the number of entries";

// Whether two adjacent pointers are valid.
__device__ inline bool is_span(int64_t begin, int64_t end, bool first, bool last, int64_t count) {
  return begin >= 0 && begin <= end && end <= count && (!first || begin == 0) &&
         (!last || end == count);
}

// Whether a pattern is known or claimed to be canonical.
inline bool trusted(const Pattern& pattern) {
  const Facts facts = pattern.facts;
  return facts.canonical() || (facts.has(Facts::kFlagged) && !facts.has(Facts::kDisordered));
}

// check.cu

// The assertions alone.
void verify(const Device& device, const Pattern& pattern, Order order);

Arrays copy_pattern(const Device& device, const Pattern& pattern, Order order);

// radix.cu

struct Sorted {
  Tensor keys, order;
};

// Room for `count` keys below `bound` and for their places, in one dtype.
inline Sorted sorting_arrays(const Device& device, int64_t count, int64_t bound) {
  const int64_t largest = std::max(bound, count);
  return {device.indices(count, largest), device.indices(count, largest)};
}

// A stable sort by keys below `bound`. It overwrites `in`.
Sorted sort_keys(const Device& device, const Sorted& in, int64_t bound);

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

// Where a running total ends, on the device.
inline const int64_t* last_of(const Tensor& totals) {
  return data<int64_t>(totals) + totals.numel() - 1;
}

// keys.cu

// The key of each entry. `disorder`, on the device, is set to 1 unless they strictly increase.
Tensor keys_of(const Device& device, const Pattern& pattern, Order order,
               int64_t* disorder = nullptr);

Sorted sorted_keys(const Device& device, const Pattern& pattern);

// The pattern of sorted keys, in the form and index dtype of `like`.
Arrays pattern_of(const Device& device, const Tensor& keys, const Pattern& like,
                  const Shape& shape);

// The row of each entry of a matrix.
Tensor rows_of(const Device& device, const Pattern& matrix, Order order);

// The pointers of coordinates whose rows never fall.
Tensor row_pointers(const Device& device, const Pattern& matrix);

// pointers[r] = the number of the sorted rows that are below r.
void compress(const Device& device, const Tensor& sorted, const Tensor& pointers);

// The array itself, or an int64 copy.
Tensor widened(const Device& device, const Tensor& array);

// sort.cu

// An exact length costs a wait. A padded array has room for a run per entry instead: the runs past
// the last true one are empty, and their key is -1.
enum class Length { exact, padded };

struct Runs {
  Tensor keys, offsets;
  Tensor before;  // a running total that ends in the number of true runs
};

// The distinct ones among sorted keys, and the offsets of their runs.
Runs find_runs(const Device& device, Indices keys, int64_t count, Length length);

struct Entries {
  Tensor keys, values;
  OptionalTensor runs_before = std::nullopt;  // if they are padded
};

// Strictly increasing keys, and the contiguous sum at each. A trusted pattern is not sorted, and
// the values may then be the caller's own.
Entries summed_entries(const Device& device, const Pattern& pattern, const Tensor& values,
                       Length length);

// transpose.cu

// A matrix's entries in the stable order of one coordinate, with the other one and their sources.
struct Regrouped {
  Tensor major, minor, order;
};

Regrouped regroup(const Device& device, const Pattern& matrix, bool by_column, int32_t minor_dtype);

// gather.cu

// values[positions], with zeros for position -1.
Tensor gather_values(const Device& device, const Tensor& values, const Tensor& positions);

// segment_sum.cu, spmm.cu

// A compressed matrix whose pointers and indices need not share a dtype. The kernels that read one
// check it as they go, so a result without elements leaves it unchecked.
struct Rows {
  Indices pointers, indices;
  int64_t rows, cols, count;
  int64_t longest;  // no row has more entries
};

inline Rows rows_view(const Tensor& pointers, Indices indices, int64_t count, int64_t cols,
                      int64_t longest) {
  return {reader(pointers), indices, pointers.numel() - 1, cols, count, std::min(longest, count)};
}

// No row of a matrix, or of its transpose, has more entries.
inline int64_t longest_line(const Pattern& matrix, bool transpose) {
  const int64_t bound = matrix.facts.canonical() ? matrix.shape[!transpose] : matrix.count;
  return transpose ? bound : matrix.facts.longest(bound);
}

inline Rows rows_view(const Pattern& matrix) {
  return rows_view(*matrix.pointers, reader(matrix.indices), matrix.count, matrix.cols(),
                   longest_line(matrix, false));
}

// The sum of values[indices[e]] over each row.
Tensor sum_rows(const Device& device, const Rows& runs, const Tensor& values);

// Fills a new array with the sum of values[e] * dense[indices[e]] over each row. A vector stands
// for one column. For half-precision operands `out` may be float32, to put off the rounding.
void multiply_rows(const Device& device, const Rows& matrix, const Tensor& values,
                   const Tensor& dense, const Tensor& out);

// A matrix or its transpose as Rows, with the arrays behind them.
struct Arranged {
  Rows rows;
  Tensor pointers, indices, values;
  OptionalTensor targets;  // the row that each stands for, or -1, if the empty ones are left out
};

Arranged arrange(const Device& device, const Pattern& matrix, const Tensor& values, bool transpose,
                 bool skip_empty_rows);

}  // namespace sparsefix::gpu
