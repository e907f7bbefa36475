// Scratch for the softmax of a range of rows.
#pragma once

#include "../../vector/kernels.h"
#include "../support/entries.h"

namespace sparsefix {

// The entries and rows in a task, whose scratch then stays in the nearest cache.
inline constexpr int64_t kSoftmaxGrain = 2 * kBlock;

template <class T, class I>
class RowScratch {
 public:
  // For the rows [first, last), with `arrays` arrays of terms.
  RowScratch(const Rows<I>& matrix, int64_t first, int64_t last, int64_t arrays)
      : begin(matrix.pointers[first]),
        count(matrix.pointers[last] - begin),
        rows(last - first),
        pointers_(matrix.pointers + first),
        pitch_((std::max(count, rows) / kSlack + 2) * kSlack),
        memory_(pitch_ * (arrays + 2)) {
    // What the kernels compute in the slack is dropped, but a subnormal there would slow them.
    for (int64_t k = 0; k < arrays + 2; ++k) std::fill_n(&memory_[k * pitch_ + count], kSlack, 0);
  }

  T* terms(int array) const { return memory_.get() + (array + 2) * pitch_; }

  void softmax(int array, Softmax kind) const { kernel().softmax(of(array), kind); }

  // From the gradient of the softmax in `weights` to that of its argument.
  void gradient(int array, int weights) const { kernel().gradient(of(array), terms(weights)); }

  const int64_t begin, count, rows;

 private:
  static const SoftmaxKernel<T, I>& kernel() { return vector_kernels().softmaxes; }

  RowTerms<T, I> of(int array) const {
    return {pointers_, rows, terms(array), terms(-2), terms(-1)};
  }

  const I* pointers_;
  int64_t pitch_;
  Buffer<T> memory_;
};

}  // namespace sparsefix
