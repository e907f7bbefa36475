// _spgemm: the product of two canonical matrices, by Gustavson's method. Row i of the result is the
// sum of the rows k of b, each scaled by a[i, k].
//
// One pass counts the columns of each result row, and a second sums and sorts them. Time is linear
// in the scalar products. Each thread holds one dense row; when b has far more columns than
// entries, its columns are renumbered first, so that row is never much longer than b has entries.
#include <atomic>
#include <numeric>
#include <utility>

#include "../support/column_set.h"
#include "../support/primitives.h"

namespace sparsefix {
namespace {

using Column = ColumnSet::Column;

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
      : a_(a), b_(b), names_(names), schedule_(a, b) {}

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
  // Calls body(first, last, scratch) on each task's rows. Each thread's scratch is made from
  // `sizes`.
  template <class Scratch, class F, class... Sizes>
  void for_each_task(const F& body, Sizes... sizes) const {
    std::vector<std::unique_ptr<Scratch>> own(worker_count(schedule_.tasks()));
    parallel_workers(schedule_.tasks(), own.size(), [&](int64_t task, int worker) {
      if (!own[worker]) own[worker] = std::make_unique<Scratch>(sizes...);
      body(schedule_.starts[task], schedule_.starts[task + 1], *own[worker]);
    });
  }

  // Calls visit(entry of a)(entry of b, column) on each product of a row. It prefetches b's indices
  // and any `values`.
  template <class T, class F>
  static void walk(const Rows<I> a, const Rows<I> b, const T* values, int64_t row, F visit) {
    for (int64_t e = a.pointers[row], a_end = a.pointers[row + 1]; e < a_end; ++e) {
      if (e + 12 < a.count) {
        __builtin_prefetch(b.pointers + a.indices[e + 12]);
        const I* const later = b.pointers + a.indices[e + 6];
        const int64_t begin = later[0], end = std::min<int64_t>(later[1], begin + 24);
        __builtin_prefetch(b.indices + begin), __builtin_prefetch(b.indices + end);
        __builtin_prefetch(b.indices + (2 * begin + end) / 3);
        __builtin_prefetch(b.indices + (begin + 2 * end) / 3);
        if (values) __builtin_prefetch(values + begin), __builtin_prefetch(values + end);
      }
      const I inner = a.indices[e];
      const auto term = visit(e);
      for (int64_t f = b.pointers[inner], b_end = b.pointers[inner + 1]; f < b_end; ++f) {
        term(f, static_cast<Column>(b.indices[f]));
      }
    }
  }

  // The last row that met each column, by a number that the thread gives its rows.
  struct Stamps {
    explicit Stamps(int64_t cols) : last(zeros<uint32_t>(cols)) {}
    Buffer<uint32_t> last;
    uint32_t now = 0;
  };

  int64_t count_row(int64_t row, Stamps& stamps) const {
    if (const int64_t e = a_.pointers[row]; a_.pointers[row + 1] == e + 1) {
      return b_.pointers[a_.indices[e] + 1] - b_.pointers[a_.indices[e]];
    }
    if (++stamps.now == 0) std::fill_n(stamps.last.get(), b_.cols, stamps.now++);
    int64_t length = 0;
    const auto meet = [&length, last = stamps.last.get(), now = stamps.now](int64_t, Column col) {
      length += std::exchange(last[col], now) != now;
    };
    walk<I>(a_, b_, nullptr, row, [=](int64_t) { return meet; });
    return length;
  }

  int64_t count(I* pointers, int64_t entry_bytes) const {
    std::atomic<int64_t> size{0};
    const auto task = [&](int64_t first, int64_t last, Stamps& stamps) {
      int64_t total = 0;
      for (int64_t row = first; row < last; ++row) {
        const int64_t length = count_row(row, stamps);
        pointers[row + 1] = static_cast<I>(length);
        total += length;
      }
      total = size += total;
      require_fits<I>(total);
      require_room(total, entry_bytes);
    };
    for_each_task<Stamps>(task, b_.cols);
    pointers[0] = 0;
    std::partial_sum(pointers, pointers + a_.rows + 1, pointers);
    return size;
  }

  // The least and the greatest column of a result row.
  std::pair<int64_t, int64_t> bounds(int64_t row) const {
    int64_t least = b_.cols, most = 0;
    for (int64_t e = a_.pointers[row]; e < a_.pointers[row + 1]; ++e) {
      const I begin = b_.pointers[a_.indices[e]], end = b_.pointers[a_.indices[e] + 1];
      if (begin == end) continue;
      least = std::min<int64_t>(least, b_.indices[begin]);
      most = std::max<int64_t>(most, b_.indices[end - 1]);
    }
    return {least, most};
  }

  template <class T>
  struct Accumulator : ColumnSet {
    Accumulator(int64_t cols, int64_t longest)
        : ColumnSet(cols, longest), sums(zeros<Wide<T>>(cols)) {}
    Buffer<Wide<T>> sums;
  };

  template <class T>
  void fill(const T* a_values, const T* b_values, const I* pointers, I* indices, T* values) const {
    const auto task = [this, a = a_, b = b_, a_values, b_values, pointers, indices, values](
                          int64_t first, int64_t last, const Accumulator<T>& set) {
      Wide<T>* const sums = set.sums.get();
      for (int64_t row = first; row < last; ++row) {
        const int64_t length = pointers[row + 1] - pointers[row], e = a.pointers[row];
        I* const to_indices = indices + pointers[row];
        T* const to_values = values + pointers[row];
        if (length == 0) continue;
        if (a.pointers[row + 1] == e + 1) {
          for (int64_t k = 0, f = b.pointers[a.indices[e]]; k < length; ++k, ++f) {
            to_indices[k] = b.indices[f];
            to_values[k] = convert<T>(add_product(Wide<T>{}, a_values[e], b_values[f]));
          }
          continue;
        }
        const auto add_all = [=](auto meet) {
          walk(a, b, b_values, row, [=](int64_t entry) {
            return [=, scale = a_values[entry]](int64_t f, Column col) {
              sums[col] = add_product(sums[col], scale, b_values[f]);
              meet(col);
            };
          });
        };
        const Column* cols = set.sorted(length, add_all, [this, row] { return bounds(row); });
        for (int64_t k = 0; k < length; ++k) {
          const Column col = cols[k];
          to_indices[k] = static_cast<I>(col);
          to_values[k] = convert<T>(std::exchange(sums[col], Wide<T>{}));
        }
      }
      for (int64_t e = pointers[first]; names_ && e < pointers[last]; ++e) {
        indices[e] = static_cast<I>(names_[indices[e]]);
      }
    };
    for_each_task<Accumulator<T>>(task, b_.cols, schedule_.longest);
  }

  const Rows<I> a_, b_;
  const int64_t* const names_;
  const Schedule schedule_;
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

}  // namespace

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

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_spgemm", TORCH_BOX(&spgemm)); }

}  // namespace sparsefix
