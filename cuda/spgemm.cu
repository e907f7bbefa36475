// The product of two canonical matrices: list the scalar products, sort them by position, and sum
// each run. O(products * bits of the positions), one thread per product whatever the rows' lengths.
//
// There can be far more products than entries, so whole rows are taken in slabs. A row has at most
// as many products as b has entries, which keeps a slab in proportion to the operands.
//
// The host waits for the number of products, for the slabs' edges if there are several, and for the
// size of each slab's result.

#include "steps.cuh"

namespace sparsefix::gpu {
namespace {

struct Operands {
  const Pattern &a, &b;
  Tensor a_values, b_values;
  Tensor a_rows;           // the row of each entry of a
  Tensor products_before;  // for each entry of a, and for the end
  int64_t longest_run;
};

// Where a slab starts.
struct Cut {
  int64_t row, product;
};

Tensor count_products(const Device& device, const Pattern& a, const Pattern& b) {
  const Indices inner = reader(a.indices), b_pointers = reader(*b.pointers);
  return running_total(device, a.count, [=] __device__(int64_t e) -> int64_t {
    return b_pointers[inner[e] + 1] - b_pointers[inner[e]];
  });
}

// Running totals. A row of the result is no shorter than the mean of the rows of b that it adds up.
Tensor least_entries(const Device& device, const Operands& in) {
  const Indices pointers = reader(*in.a.pointers), before = reader(in.products_before);
  return running_total(device, in.a.rows(), [=] __device__(int64_t r) -> int64_t {
    const int64_t begin = pointers[r], end = pointers[r + 1];
    return begin == end ? 0 : (before[end] - before[begin]) / (end - begin);
  });
}

// Lets a result that cannot fit fail before it is computed. The trial array is released at once.
void require_room(const Device& device, const Operands& in, int64_t entries) {
  if (holds<int32_t>(in.a.indices)) require_fits<int32_t>(entries);
  const int64_t entry_bytes = in.a.indices.element_size() + in.a_values.element_size();
  device.array({entries, entry_bytes}, dtype_code<uint8_t>());
}

// Slab s holds the rows whose first product is in [s * budget, (s + 1) * budget).
std::vector<Cut> cut_into_slabs(const Device& device, const Operands& in, int64_t products) {
  const int64_t rows = in.a.rows(), count = in.a.count;
  const int64_t budget = std::max(4 * device.thread_limit(), count + in.b.count);
  const int64_t slabs = ceil_div(products, budget);
  if (slabs <= 1) return {{0, 0}, {rows, products}};
  const Tensor totals = least_entries(device, in);
  const Tensor scratch = device.scratch<Cut>(slabs + 1);
  const Indices pointers = reader(*in.a.pointers), before = reader(in.products_before);
  Cut* cuts = mutable_data<Cut>(scratch);
  for_each(device, slabs + 1, [=] __device__(int64_t s) {
    const int64_t row = lower_bound(pointers, 0, rows, lower_bound(before, 0, count, s * budget));
    cuts[s] = {row, before[pointers[row]]};
  });
  std::vector<Cut> found(slabs + 1);
  int64_t least;
  device.fetch(
      {{&least, last_of(totals), sizeof least}, {found.data(), cuts, found.size() * sizeof(Cut)}});
  require_room(device, in, least);
  return found;
}

// The keys count from the slab's first row, which leaves fewer bits to sort.
Entries multiply_slab(const Device& device, const Operands& in, Cut begin, Cut end) {
  const int64_t count = end.product - begin.product, a_count = in.a.count, cols = in.b.cols();
  const int64_t bound = (end.row - begin.row) * cols, largest = std::max(a_count, in.b.count);
  const Sorted unsorted = sorting_arrays(device, count, bound);
  const Tensor lefts = device.indices(count, largest), rights = device.indices(count, largest);
  const Indices before = reader(in.products_before), rows = reader(in.a_rows);
  const Indices inner = reader(in.a.indices);
  const Indices b_pointers = reader(*in.b.pointers), b_indices = reader(in.b.indices);
  const IndexWriter key = writer(unsorted.keys), order = writer(unsorted.order);
  const IndexWriter left = writer(lefts), right = writer(rights);
  for_each(device, count, [=] __device__(int64_t p) {
    const int64_t product = begin.product + p, i = segment_of(before, a_count, product);
    const int64_t j = b_pointers[inner[i]] + (product - before[i]);
    key.set(p, (rows[i] - begin.row) * cols + b_indices[j]);
    order.set(p, p);
    left.set(p, i);
    right.set(p, j);
  });
  // Summing the runs is a product of a sparse matrix, one row per run, with b's values.
  const Sorted sorted = sort_keys(device, unsorted, bound);
  const Runs runs = find_runs(device, reader(sorted.keys), count, Length::exact);
  const Tensor sources = gather_values(device, rights, sorted.order);
  const Tensor factors =
      gather_values(device, in.a_values, gather_values(device, lefts, sorted.order));
  const int64_t longest = std::min(in.longest_run, count - runs.keys.numel() + 1);
  const Rows matrix = rows_view(runs.offsets, reader(sources), count, in.b.count, longest);
  const Tensor sums = device.array({matrix.rows}, dtype_code(factors));
  multiply_rows(device, matrix, factors, in.b_values, sums);
  return {runs.keys, sums};
}

Entries concatenate(const Device& device, const std::vector<Entries>& slabs,
                    const std::vector<Cut>& cuts, int64_t cols) {
  if (slabs.size() == 1) return slabs[0];
  int64_t count = 0;
  for (const Entries& slab : slabs) count += slab.keys.numel();
  const Entries all = {device.positions(count), device.array({count}, dtype_code(slabs[0].values))};
  int64_t* keys = mutable_data<int64_t>(all.keys);
  char* values = mutable_data<char>(all.values);
  for (size_t s = 0; s < slabs.size(); ++s) {
    const Indices from = reader(slabs[s].keys);
    const int64_t shift = cuts[s].row * cols, bytes = byte_size(slabs[s].values);
    for_each(device, slabs[s].keys.numel(),
             [=] __device__(int64_t e) { keys[e] = from[e] + shift; });
    device.copy(values, data<void>(slabs[s].values), bytes);
    keys += slabs[s].keys.numel();
    values += bytes;
  }
  return all;
}

Entries multiply(const Device& device, const Operands& in) {
  const int64_t products = device.read(last_of(in.products_before));
  const std::vector<Cut> cuts = cut_into_slabs(device, in, products);
  std::vector<Entries> slabs;
  for (size_t s = 0; s + 1 < cuts.size(); ++s) {
    slabs.push_back(multiply_slab(device, in, cuts[s], cuts[s + 1]));
  }
  return concatenate(device, slabs, cuts, in.b.cols());
}

Triple spgemm(Tensor a_pointers, Tensor a_indices, Shape a_shape, Tensor a_values,
              Tensor b_pointers, Tensor b_indices, Shape b_shape, Tensor b_values, int64_t a_facts,
              int64_t b_facts) {
  const Pattern a(a_pointers, a_indices, a_shape, a_facts);
  const Pattern b(b_pointers, b_indices, b_shape, b_facts);
  operands::spgemm(a, a_values, b, b_values);
  const Device device(a_values);
  verify(device, b, Order::canonical);
  const Tensor a_rows = rows_of(device, a, Order::canonical);
  const Entries product =
      multiply(device, {a, b, packed(a_values), packed(b_values), a_rows,
                        count_products(device, a, b), a.facts.longest(a.cols())});
  const Arrays out = pattern_of(device, product.keys, a, {a.rows(), b.cols()});
  return {product.values, out.pointers, out.indices};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) { m.impl("_spgemm", TORCH_BOX(&spgemm)); }

}  // namespace sparsefix::gpu
