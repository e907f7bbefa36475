// _spgemm: the product of two canonical matrices, by Gustavson's method. Row i of the result is the
// sum of the rows k of b, each scaled by a[i, k].
//
// One pass counts the columns of each result row, and a second sums and sorts them. Time is linear
// in the scalar products. Each thread holds one dense row; when b has far more columns than
// entries, its columns are renumbered first, so that row is never much longer than b has entries.
#include <atomic>
#include <numeric>
#include <utility>

#include "primitives.h"
#include "radix.h"

namespace sparsefix {
namespace {

using Column = uint32_t;

constexpr int64_t kRankLimit = 96;  // the longest row that is sorted by ranks
constexpr int64_t kRankLanes = 16;

// Sorts distinct columns by counting, for each, those below it. Quadratic, but in vectors and
// without a branch. Both arrays have room for kRankLanes more.
void rank_sort(const Column* cols, int64_t count, Column* sorted) {
  vectorized([=] {
    for (int64_t first = 0; first < count; first += kRankLanes) {
      int32_t own[kRankLanes], ranks[kRankLanes] = {};
      std::copy_n(cols + first, kRankLanes, own);
      for (int64_t k = 0; k < count; ++k) {
        const auto other = static_cast<int32_t>(cols[k]);
#pragma GCC unroll 1
        for (int lane = 0; lane < kRankLanes; ++lane) ranks[lane] += other < own[lane];
      }
      const int64_t lanes = std::min(kRankLanes, count - first);
      for (int64_t lane = 0; lane < lanes; ++lane) sorted[ranks[lane]] = own[lane];
    }
  });
}

template <class T>
Buffer<T> zeros(int64_t count) {
  Buffer<T> buffer(count);
  std::fill_n(buffer.get(), count, T{});
  return buffer;
}

// One thread's set of the columns met in a result row.
struct ColumnSet {
  Buffer<bool> seen;
  Buffer<Column> list, spare;
  Buffer<uint64_t> bits;

  void prepare(int64_t cols, int64_t longest) {
    if (seen.get()) return;
    seen = zeros<bool>(cols);
    list = zeros<Column>(longest + kRankLanes);
    spare = Buffer<Column>(longest + kRankLanes);
    bits = zeros<uint64_t>(cols / 64 + 1);
  }

  // Lists the columns of a result row, calling visit(entry of a)(entry of b, column) on each
  // product.
  template <class I, class F>
  int64_t collect(const Rows<I> a, const Rows<I> b, int64_t row, F visit) const {
    bool* const met = seen.get();
    Column* const cols = list.get();
    int64_t count = 0;
    for (int64_t e = a.pointers[row], a_end = a.pointers[row + 1]; e < a_end; ++e) {
      if (e + 8 < a.count) __builtin_prefetch(b.pointers + a.indices[e + 8]);
      if (e + 4 < a.count) __builtin_prefetch(b.indices + b.pointers[a.indices[e + 4]]);
      const I inner = a.indices[e];
      const auto term = visit(e);
      for (int64_t f = b.pointers[inner], b_end = b.pointers[inner + 1]; f < b_end; ++f) {
        const auto col = static_cast<Column>(b.indices[f]);
        cols[count] = col;
        count += !met[col];
        met[col] = true;
        term(f, col);
      }
    }
    for (int64_t k = 0; k < count; ++k) met[cols[k]] = false;
    return count;
  }

  // The listed columns in increasing order.
  const Column* sorted(int64_t count) const {
    Column* const cols = list.get();
    if (count <= kRankLimit) {
      rank_sort(cols, count, spare.get());
      return spare.get();
    }
    Column least = cols[0], most = cols[0];
    for (int64_t k = 1; k < count; ++k) {
      least = std::min(least, cols[k]);
      most = std::max(most, cols[k]);
    }
    if ((most - least) / 16 > count) {
      radix_sort(cols, spare.get(), count, 0);
      return cols;
    }
    uint64_t* const words = bits.get();
    for (int64_t k = 0; k < count; ++k) words[cols[k] / 64] |= uint64_t{1} << cols[k] % 64;
    Column* next = cols;
    for (Column word = least / 64; word <= most / 64; ++word) {
      for (uint64_t rest = std::exchange(words[word], 0); rest != 0; rest &= rest - 1) {
        *next++ = word * 64 + __builtin_ctzll(rest);
      }
    }
    return cols;
  }
};

// The rows of a, cut into tasks with about equal numbers of scalar products.
struct Schedule {
  std::vector<int64_t> starts{0};
  int64_t longest = 0;   // no result row has more entries
  int64_t at_least = 0;  // the result has this many

  template <class I>
  Schedule(const Rows<I>& a, const Rows<I>& b) {
    struct Counts {
      int64_t products, least;
    };
    const Buffer<Counts> sizes(a.rows);
    parallel_rows(a, kGrain, [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        Counts own{0, 0};
        for (int64_t e = a.pointers[row]; e < a.pointers[row + 1]; ++e) {
          const int64_t length = b.pointers[a.indices[e] + 1] - b.pointers[a.indices[e]];
          own = {own.products + length, std::max(own.least, length)};
        }
        sizes[row] = own;
      }
    });
    for (int64_t row = 0, work = 0; row < a.rows; ++row) {
      longest = std::max(longest, std::min(sizes[row].products, b.cols));
      at_least += sizes[row].least;
      work += sizes[row].products + 4;
      if (work < kGrain && row + 1 < a.rows) continue;
      starts.push_back(row + 1);
      work = 0;
    }
  }

  int64_t tasks() const { return static_cast<int64_t>(starts.size()) - 1; }
};

template <class I>
class Product {
 public:
  // `names` are the true indices of b's columns, if those have been renumbered.
  Product(const Rows<I>& a, const Rows<I>& b, const int64_t* names)
      : a_(a), b_(b), names_(names), schedule_(a, b), sets_(worker_count(schedule_.tasks())) {}

  std::tuple<Tensor, Tensor, Tensor> compute(const Tensor& a_values, const Tensor& b_values) {
    // Counting a result that cannot fit could take hours, so try its least possible size first.
    require_fits<I>(schedule_.at_least);
    require_room(schedule_.at_least, sizeof(I) + element_bytes(a_values));
    const Tensor pointers = new_tensor(a_values, {a_.rows + 1}, dtype_code<I>());
    const int64_t size = count(mutable_data<I>(pointers), sizeof(I) + element_bytes(a_values));
    const Tensor indices = new_tensor(pointers, {size}), values = new_tensor(a_values, {size});
    dispatch_value(values, [&](auto tag) {
      using T = decltype(tag);
      fill(data<T>(a_values), data<T>(b_values), data<I>(pointers), mutable_data<I>(indices),
           mutable_data<T>(values));
    });
    return {values, pointers, indices};
  }

 private:
  template <class F>
  void for_each_task(const F& body) {
    parallel_workers(schedule_.tasks(), sets_.size(), [&](int64_t task, int worker) {
      sets_[worker].prepare(b_.cols, schedule_.longest);
      body(schedule_.starts[task], schedule_.starts[task + 1], worker);
    });
  }

  int64_t count(I* pointers, int64_t entry_bytes) {
    std::atomic<int64_t> size{0};
    for_each_task([&](int64_t first, int64_t last, int worker) {
      int64_t total = 0;
      for (int64_t row = first; row < last; ++row) {
        const int64_t length =
            sets_[worker].collect(a_, b_, row, [](int64_t) { return [](int64_t, Column) {}; });
        pointers[row + 1] = static_cast<I>(length);
        total += length;
      }
      total = size += total;
      require_fits<I>(total);
      require_room(total, entry_bytes);
    });
    pointers[0] = 0;
    std::partial_sum(pointers, pointers + a_.rows + 1, pointers);
    return size;
  }

  template <class T>
  void fill(const T* a_values, const T* b_values, const I* pointers, I* indices, T* values) {
    std::vector<Buffer<Wide<T>>> rows(sets_.size());
    for_each_task([&](int64_t first, int64_t last, int worker) {
      if (!rows[worker].get()) rows[worker] = zeros<Wide<T>>(b_.cols);
      Wide<T>* const sums = rows[worker].get();
      const ColumnSet& set = sets_[worker];
      for (int64_t row = first; row < last; ++row) {
        const int64_t length = set.collect(a_, b_, row, [=](int64_t e) {
          return [=, scale = a_values[e]](int64_t f, Column col) {
            sums[col] = add_product(sums[col], scale, b_values[f]);
          };
        });
        const Column* cols = set.sorted(length);
        I* const to_indices = indices + pointers[row];
        T* const to_values = values + pointers[row];
        const int64_t* const names = names_;
        for (int64_t k = 0; k < length; ++k) {
          to_indices[k] = static_cast<I>(names ? names[cols[k]] : cols[k]);
          to_values[k] = convert<T>(std::exchange(sums[cols[k]], Wide<T>{}));
        }
      }
    });
  }

  const Rows<I> a_, b_;
  const int64_t* const names_;
  const Schedule schedule_;
  std::vector<ColumnSet> sets_;
};

// Numbers the columns that b uses from 0, in order. Returns their true indices.
template <class I>
Tensor renumber(const Tensor& like, const Rows<I>& b, I* numbers) {
  const Tensor cols = new_tensor(like, {1, b.count}, dtype_code<int64_t>());
  std::copy_n(b.indices, b.count, mutable_data<int64_t>(cols));
  const Sorted sorted = sort_entries(Entries(std::nullopt, cols, {b.cols}));
  const int64_t *order = data<int64_t>(sorted.order), *offsets = data<int64_t>(sorted.offsets);
  parallel_ranges(sorted.indices.numel(), kGrain, [&](int64_t first, int64_t last) {
    for (int64_t run = first; run < last; ++run) {
      for (int64_t k = offsets[run]; k < offsets[run + 1]; ++k) {
        numbers[order[k]] = static_cast<I>(run);
      }
    }
  });
  return sorted.indices;
}

std::tuple<Tensor, Tensor, Tensor> spgemm(Tensor a_pointers, Tensor a_indices, Shape a_shape,
                                          Tensor a_values, Tensor b_pointers, Tensor b_indices,
                                          Shape b_shape, Tensor b_values, int64_t a_facts,
                                          int64_t b_facts) {
  const Entries a(a_pointers, a_indices, std::move(a_shape), a_facts);
  const Entries b(b_pointers, b_indices, std::move(b_shape), b_facts);
  operands::spgemm(a, a_values, b, b_values);
  require_canonical(a);
  require_canonical(b);
  return b.with_rows([&](auto right) {
    using I = IndexOf<decltype(right)>;
    constexpr int64_t kMostColumns = std::numeric_limits<int32_t>::max();
    Buffer<I> numbers;
    OptionalTensor names;
    if (right.cols > std::min(4 * right.count + kBlock, kMostColumns)) {
      numbers = Buffer<I>(right.count);
      names = renumber(b_indices, right, numbers.get());
      right.indices = numbers.get();
      right.cols = names->numel();
      require(right.cols <= kMostColumns, "b may store entries in at most 2^31 - 1 columns");
    }
    return Product<I>(a.as_rows<I>(), right, names ? data<int64_t>(*names) : nullptr)
        .compute(compact(a_values), compact(b_values));
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spgemm", TORCH_BOX(&spgemm)); }

}  // namespace sparsefix
