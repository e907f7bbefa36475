// The commonest of PyTorch's sparse tensors, taken apart and put together through its dispatcher.
// The stable ABI has no accessors for them.
#pragma once

#include "../support/entries.h"

namespace sparsefix {

enum class Layout { dense, coo, csr, csc, other };

Layout layout_of(const Tensor& tensor);

// A COO tensor with a sparse dimension, or a CSR or CSC matrix of single elements.
struct SparseTensor {
  Layout layout;
  Shape sizes;
  OptionalTensor pointers;
  Tensor indices;
  Shape grid;  // the pattern's shape
  Tensor values;

  bool is_matrix() const { return sizes.size() == 2 && values.dim() == 1; }
  int64_t count() const { return values.size(0); }
  Entries pattern() const { return {pointers, indices, grid}; }
};

// Nothing if `tensor` is of another kind, has another dtype than the primitives take, is not on
// the CPU, or has lazily negated or conjugated values. Its arrays are not checked yet.
std::optional<SparseTensor> taken_apart(const Tensor& tensor);

// Whether a COO tensor says that it is coalesced.
bool is_flagged(const Tensor& coo);

// A tensor on these very arrays. COO ignores `pointers`, and the others `flagged`.
Tensor put_together(Layout layout, const Shape& sizes, const Tensor& pointers,
                    const Tensor& indices, const Tensor& values, bool flagged);

// Another tensor on the same memory.
Tensor alias(const Tensor& tensor);

}  // namespace sparsefix
