// _top: the columns of the k largest or smallest elements of each row, unstored zeros included.
//
// Equal elements come in the order of their columns. A row's candidates collect in a buffer that is
// cut back to the best k whenever it fills, and only an entry that beats the last of those gets in.
// So the cost is linear in the entries, besides sorting each row's k results.
#include "terms.h"

namespace sparsefix::rows {
namespace {

struct Candidate {
  uint64_t key;
  int64_t column;

  bool operator<(const Candidate& other) const {
    return (key > other.key) | ((key == other.key) & (column < other.column));
  }
};

// The best k of the candidates that it is offered, in any order.
class Best {
 public:
  explicit Best(int64_t k) : k_(k), room_(2 * k + 32), items_(room_) {}

  void offer(const Candidate& item) {
    if (is_cut_ && !(item < items_[k_ - 1])) return;
    items_[count_++] = item;
    if (count_ == room_) cut();
  }

  bool would_take(uint64_t key) {
    if (count_ >= k_) cut();
    return !is_cut_ || key >= items_[k_ - 1].key;
  }

  // Writes the columns in order, and starts again.
  void finish(int64_t* out) {
    std::sort(items_.get(), items_.get() + count_);
    for (int64_t rank = 0; rank < k_; ++rank) out[rank] = items_[rank].column;
    count_ = 0, is_cut_ = false;
  }

 private:
  void cut() {
    std::nth_element(items_.get(), items_.get() + k_ - 1, items_.get() + count_);
    count_ = k_, is_cut_ = true;
  }

  const int64_t k_, room_;
  const Buffer<Candidate> items_;
  int64_t count_ = 0;
  bool is_cut_ = false;
};

template <class I>
void top_of_rows(const Rows<I>& matrix, int64_t first, int64_t last, const Terms& terms,
                 uint64_t flip, int64_t k, int64_t* out) {
  Best best(k);
  uint64_t keys[kBlock];
  const uint64_t zero = key_of(0, 0) ^ flip;
  int64_t loaded = matrix.pointers[first], base = loaded;
  for (int64_t row = first; row < last; ++row) {
    const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
    for (int64_t e = begin; e < end; ++e) {
      if (e == loaded) {
        base = e, loaded = std::min<int64_t>(e + kBlock, matrix.pointers[last]);
        terms.load(base, loaded - base, keys);
      }
      best.offer({keys[e - base] ^ flip, matrix.indices[e]});
    }
    if (best.would_take(zero)) {
      for (int64_t column = 0, e = begin, gaps = 0; gaps < k && column < matrix.cols; ++column) {
        const bool is_stored = e < end && matrix.indices[e] == column;
        if (!is_stored) best.offer({zero, column});
        e += is_stored, gaps += !is_stored;
      }
    }
    best.finish(out + row * k);
  }
}

Tensor top(Tensor pointers, Tensor indices, Shape shape, Tensor given, int64_t k, bool largest,
           int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require_matrix(pattern, given);
  require(k >= 0 && k <= pattern.cols(), "k must be between 0 and the number of columns");
  require_canonical(pattern);
  const Tensor values = compact(given);
  const Terms terms = terms_of(values, kMaximum);  // NaN has the largest key
  const Tensor out = new_tensor(values, {pattern.rows(), k}, dtype_code<int64_t>());
  if (out.numel() == 0) return out;
  int64_t* const columns = mutable_data<int64_t>(out);
  pattern.with_rows([&](const auto& matrix) {
    parallel_rows(matrix, kGrain / 4, [&](int64_t first, int64_t last) {
      top_of_rows(matrix, first, last, terms, largest ? 0 : ~uint64_t{0}, k, columns);
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_top", TORCH_BOX(&top)); }

}  // namespace sparsefix::rows
