// The arguments of the primitives, and every check on them that reads no element.
// torchsparsefix/_primitives/schemas.py says what a pattern is.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "counts.h"
#include "facts.h"
#include "torch_api.h"

namespace sparsefix {

// Contiguous arrays whose dtypes and lengths agree. Their contents are not checked yet.
struct Pattern {
  OptionalTensor pointers;
  Tensor indices;
  Shape shape;
  Facts facts;
  int64_t count;

  // `pack` makes an array contiguous. A backend that knows their stride may leave the rows of
  // coordinates apart.
  Pattern(const OptionalTensor& pointers_in, const Tensor& indices_in, Shape shape_in,
          int64_t known = 0, Tensor (*pack)(const Tensor&) = packed)
      : indices(pack(indices_in)), shape(std::move(shape_in)), facts{known} {
    int64_t positions = 1;
    for (int64_t size : shape) {
      require(size >= 0 && !__builtin_mul_overflow(positions, size, &positions),
              "a shape must have no negative size and fewer than 2^63 positions");
    }
    if (pointers_in) {
      pointers = pack(*pointers_in);
      require(dims() == 2 && indices.dim() == 1 && pointers->dim() == 1,
              "a compressed pattern is a matrix with one-dimensional pointers and indices");
      require(pointers->numel() - 1 == rows(), "pointers has ", pointers->numel(),
              " elements, but must have one more than the ", rows(), " rows");
      require(dtype_code(*pointers) == dtype_code(indices) &&
                  (holds<int64_t>(indices) || holds<int32_t>(indices)),
              "pointers and indices must be both int32 or both int64");
      require(same_device(*pointers, indices), "pointers and indices must share a device");
    } else {
      require(indices.dim() == 2 && indices.size(0) == dims() && holds<int64_t>(indices),
              "indices must be int64 of shape (", dims(), ", entries)");
    }
    count = indices.size(indices.dim() - 1);
  }

  bool compressed() const { return pointers.has_value(); }
  int64_t dims() const { return static_cast<int64_t>(shape.size()); }
  int64_t rows() const { return shape[0]; }
  int64_t cols() const { return shape[1]; }

  // A pattern of this form and shape, from the arrays that a primitive returned.
  Pattern like(const Tensor& new_pointers, const Tensor& new_indices) const {
    return {compressed() ? OptionalTensor(new_pointers) : std::nullopt, new_indices, shape};
  }

  Shape index_shape(int64_t entries) const {
    return compressed() ? Shape{entries} : Shape{dims(), entries};
  }
};

// The number of elements that each entry of `values` holds.
inline int64_t entry_width(const Tensor& values) {
  int64_t width = 1;
  for (int64_t dim = 1; dim < values.dim(); ++dim) width *= values.size(dim);
  return width;
}

// `leading`, followed by the shape of one entry of `values`.
inline Shape with_tail(Shape leading, const Tensor& values) {
  for (int64_t dim = 1; dim < values.dim(); ++dim) leading.push_back(values.size(dim));
  return leading;
}

inline bool has_shape(const Tensor& tensor, const Shape& shape) {
  const auto sizes = tensor.sizes();
  return std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end());
}

// Whether the stretches of memory from each tensor's first element to its last meet.
inline bool overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& t) { return reinterpret_cast<uintptr_t>(data<void>(t)); };
  const auto end = [&](const Tensor& t) {
    const auto sizes = t.sizes(), strides = t.strides();
    int64_t span = 1;
    for (size_t dim = 0; dim < sizes.size(); ++dim) span += (sizes[dim] - 1) * strides[dim];
    return begin(t) + span * aoti_torch_dtype_element_size(dtype_code(t));
  };
  return a.numel() > 0 && b.numel() > 0 && begin(a) < end(b) && begin(b) < end(a);
}

// Whether two elements of a matrix that has some lie at one address.
inline bool overlaps_itself(const Tensor& matrix) {
  const int64_t rows = matrix.size(0), cols = matrix.size(1);
  const int64_t down = matrix.stride(0), across = matrix.stride(1);
  if (down == 0 || across == 0) return (down == 0 && rows > 1) || (across == 0 && cols > 1);
  const int64_t common = std::gcd(down, across);
  return across / common < rows && down / common < cols;
}

inline void require_alike(const Tensor& a, const Tensor& b) {
  require(dtype_code(a) == dtype_code(b), "the operands must have the same dtype");
  require(same_device(a, b), "the operands must be on the same device");
}

inline void require_alike(const Pattern& a, const Pattern& b) {
  require(a.compressed() == b.compressed(), "the patterns must have the same form");
  require_alike(a.indices, b.indices);
}

inline void require_values(const Pattern& pattern, const Tensor& values) {
  require(values.dim() > 0 && values.size(0) == pattern.count, "values has ",
          values.dim() > 0 ? values.size(0) : 0, " entries, but indices ", pattern.count);
  require(same_device(values, pattern.indices), "indices and values must share a device");
}

inline void require_matrix(const Pattern& pattern, const Tensor& values) {
  require(pattern.dims() == 2 && values.dim() == 1, "expected a matrix with one value per entry");
  require_values(pattern, values);
}

inline void require_dense(const Tensor& dense, int64_t rows) {
  require(dense.dim() == 2 && dense.size(0) == rows, "expected a dense matrix of ", rows, " rows");
}

template <class I>
void require_fits(int64_t count) {
  require(count <= std::numeric_limits<I>::max(), "the result needs an index of ", count,
          ", which int32 cannot hold; use int64 indices");
}

}  // namespace sparsefix
