// _bag_gradient: the gradient of an embedding bag's table, with each row that was looked up once.
//
// It is the transpose of the bags-by-rows matrix times the gradient of the bags. Sorting the
// lookups by id gives the rows of that transpose that are not empty, whatever the table's size.
#include "../support/primitives.h"
#include "../support/product.h"
#include "../support/runs.h"

namespace sparsefix {
namespace {

std::tuple<Tensor, Tensor> bag_gradient(Tensor grad, Tensor ids, Tensor bags_in,
                                        OptionalTensor weights_in, int64_t rows, int64_t padding,
                                        bool by_frequency) {
  const Entries lookups(std::nullopt, ids, {rows});
  const int64_t count = lookups.count;
  require(grad.dim() == 2 && grad.size(1) > 0 && holds<int64_t>(bags_in) &&
              has_shape(bags_in, {count}) && (!weights_in || has_shape(*weights_in, {count})),
          "expected a gradient for each bag, and a bag and a weight for each id");
  if (weights_in) require_alike(*weights_in, grad);
  const Tensor bags = compact(bags_in), weights = weights_in ? compact(*weights_in) : grad;
  const int64_t* const bag_of = data<int64_t>(bags);
  require_in_bounds(all_below(bag_of, count, grad.size(0)));
  const Runs runs(lookups);
  // The run of the padding row, or one past the last.
  int64_t skipped = std::lower_bound(runs.keys, runs.keys + runs.count, padding) - runs.keys;
  if (skipped < runs.count && runs.keys[skipped] != padding) skipped = runs.count;
  const int64_t kept = runs.count - (skipped < runs.count);
  const Tensor found = new_tensor(bags, {1, kept}), sums = new_tensor(grad, {kept, grad.size(1)});
  std::remove_copy(runs.keys, runs.keys + runs.count, mutable_data<int64_t>(found), padding);

  const DenseRows dense(grad);
  const Buffer<int64_t> columns(count);
  const Tensor factors = new_tensor(grad, {count});
  const Rows<int64_t> matrix{runs.offsets, columns.get(), runs.count, grad.size(0), count};
  dispatch_over<float, double>(grad, [&](auto tag) {
    using T = decltype(tag);
    const T* const weight_of = weights_in ? data<T>(weights) : nullptr;
    T *const factor_of = mutable_data<T>(factors), *const out = mutable_data<T>(sums);
    const int64_t grain = items_per_task(16 * kGrain, dense.width + 32);
    parallel_rows(matrix, grain, [&](int64_t first, int64_t last) {
      const int64_t begin = runs.offsets[first], end = runs.offsets[last];
      for (int64_t e = begin; e < end; ++e) {
        columns[e] = bag_of[runs.order[e]];
        factor_of[e] = weight_of ? weight_of[runs.order[e]] : 1;
      }
      for (int64_t run = first; by_frequency && run < last; ++run) {
        const int64_t start = runs.offsets[run], stop = runs.offsets[run + 1];
        for (int64_t e = start; e < stop; ++e) factor_of[e] /= static_cast<T>(stop - start);
      }
      RowProduct<T, int64_t> product = product_of<T>(matrix, factors, dense);
      product.checked = end, product.out = out;
      if (first < skipped) multiply_rows(product, first, std::min(last, skipped));
      ++product.pointers;  // from here on, run r + 1 gives row r
      if (last > skipped + 1) multiply_rows(product, std::max(first - 1, skipped), last - 1);
    });
  });
  return {found, sums};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_bag_gradient", TORCH_BOX(&bag_gradient)); }

}  // namespace sparsefix
