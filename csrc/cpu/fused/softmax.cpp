// _softmax: the softmax, or its logarithm, of the values in each row of a compressed pattern, in
// float or double. It reads no index, and is linear in the entries and rows.
#include "softmax.h"

#include "../support/primitives.h"

namespace sparsefix {

Tensor softmax(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values_in, bool log,
               int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require_matrix(pattern, values_in);
  const Tensor values = compact(values_in), out = new_tensor(values, {pattern.count});
  dispatch_over<float, double>(values, [&](auto tag) {
    using T = decltype(tag);
    const T* from = data<T>(values);
    T* to = mutable_data<T>(out);
    pattern.with_rows([&](const auto& matrix) {
      using I = IndexOf<std::decay_t<decltype(matrix)>>;
      parallel_rows(matrix, kSoftmaxGrain, [&](int64_t first, int64_t last) {
        const RowScratch<T, I> scratch(matrix, first, last, 1);
        std::copy_n(from + scratch.begin, scratch.count, scratch.terms(0));
        scratch.softmax(0, log ? Softmax::log : Softmax::plain);
        std::copy_n(scratch.terms(0), scratch.count, to + scratch.begin);
      });
    });
  });
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_softmax", TORCH_BOX(&softmax)); }

}  // namespace sparsefix
