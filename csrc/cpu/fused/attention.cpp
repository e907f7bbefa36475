// _attention: out = (softmax(scale * q k^T + bias) * kept) v at the entries of one canonical mask,
// for every head, in float or double. _attention_backward gives the gradients of q, k, v and bias.
//
// A task takes a few thousand entries through scores, softmax and weighted sum while they are in
// the cache, so the forward pass stores nothing for each entry. The backward pass finds the weights
// again in the same way, and then sums by columns over the transposed mask. Time is proportional to
// entries times heads times width; scratch to the entries of a few heads.
#include "../support/primitives.h"
#include "../support/product.h"
#include "softmax.h"

namespace sparsefix {
namespace {

// The backward pass keeps two numbers for about this many entries at a time, or for one head's.
constexpr int64_t kKeptEntries = 1 << 19;

// The matrices in the last two dimensions of a tensor, read where they lie if their rows allow.
template <class T>
class Heads {
 public:
  explicit Heads(const Tensor& given)
      : rows(given.size(given.dim() - 2)),
        width(given.size(given.dim() - 1)),
        tensor_(width > 1 && given.stride(given.dim() - 1) != 1 ? duplicate(given) : given),
        starts_{data<T>(tensor_)} {
    stride = tensor_.stride(given.dim() - 2);
    for (int64_t dim = given.dim() - 3; dim >= 0; --dim) {
      const int64_t inner = count(), step = tensor_.stride(dim), size = tensor_.size(dim);
      for (int64_t k = inner; k < inner * size; ++k) starts_.push_back(starts_[k - inner] + step);
    }
  }

  int64_t count() const { return static_cast<int64_t>(starts_.size()); }
  const T* operator[](int64_t head) const { return starts_[head]; }
  bool is_large() const { return worth_prefetching(rows, stride, sizeof(T)); }

  int64_t rows, width, stride;

 private:
  const Tensor tensor_;
  std::vector<const T*> starts_;
};

// Some rows of the mask or of its transpose, with their entries counted from the first.
template <class T, class I>
class Piece : public RowScratch<T, I> {
 public:
  Piece(const Rows<I>& matrix, int64_t first, int64_t last)
      : RowScratch<T, I>(matrix, first, last, 2),
        matrix_(matrix),
        first_(first),
        pointers_(last - first + 1) {
    vectorized([from = matrix.pointers + first, to = pointers_.get(), rows = this->rows] {
      const I base = from[0];
      for (int64_t k = 0; k <= rows; ++k) to[k] = from[k] - base;
    });
  }

  // Sets an array's terms to the dot products of each entry's row of x and its column's row of y.
  void dots(int array, const Heads<T>& x, const Heads<T>& y, int64_t head) {
    const int64_t count = this->count;
    if (!coords_.get()) {
      coords_ = Buffer<int64_t>(2 * count);
      matrix_.expand(this->begin, this->begin + count, coords_.get());
      vectorized([count, from = matrix_.indices + this->begin, to = coords_.get() + count] {
        for (int64_t e = 0; e < count; ++e) to[e] = from[e];
      });
    }
    const DotKernel<T>& kernel = vector_kernels().dots;
    kernel.dot({coords_.get(), coords_.get() + count, count, x[head], y[head], x.stride, y.stride,
                x.width, this->terms(array), y.is_large()});
  }

  // Sets these rows of one head of `out` to the sums of y's rows, weighted by an array's terms.
  void multiply(int array, const Heads<T>& y, int64_t head, T* out) const {
    out += (head * matrix_.rows + first_) * y.width;
    multiply_rows<T, I>(
        {pointers_.get(), matrix_.indices + this->begin, this->terms(array), matrix_.cols,
         matrix_.count - this->begin, y[head], y.stride, y.width, out, y.is_large()},
        0, this->rows);
  }

 private:
  const Rows<I> matrix_;
  const int64_t first_;
  const Buffer<I> pointers_;
  Buffer<int64_t> coords_;
};

// Calls body(piece, head) on all rows of the heads [begin, end). Small heads share their pieces.
template <class T, class I, class F>
void for_each_piece(const Rows<I>& matrix, const Heads<T>& gathered, int64_t begin, int64_t end,
                    const F& body) {
  const RowRanges<I> ranges(matrix, kSoftmaxGrain);
  const int64_t together =
      std::min<int64_t>(4, items_per_task(1 << 18, gathered.rows * gathered.width));
  parallel_tasks(ceil_div(end - begin, together) * ranges.count, [&](int64_t task) {
    const auto [first, last] = ranges[task % ranges.count];
    if (first == last) return;
    Piece<T, I> piece(matrix, first, last);
    const int64_t start = begin + task / ranges.count * together;
    for (int64_t head = start; head < std::min(end, start + together); ++head) body(piece, head);
  });
}

// `bias` is Boolean or of the operands' dtype. `kept` has dropout's factors, head after head.
struct Operands {
  Entries mask;
  Tensor bias;
  OptionalTensor kept;
  Tensor q, k, v;
  double scale;

  void require_fit() const {
    require_canonical(mask);
    require_matrix(mask, bias);
    if (!holds<bool>(bias)) require_alike(q, bias);
    require_heads(q, mask.rows(), q), require_heads(k, mask.cols(), q);
    require_heads(v, mask.cols(), v);
    if (!kept) return;
    require_alike(q, *kept);
    require(kept->numel() == q.numel() / mask.rows() / q.size(q.dim() - 1) * mask.count,
            "expected a factor for each entry of each head");
  }

  // Requires q's heads, with so many rows and the width of `like`.
  void require_heads(const Tensor& x, int64_t rows, const Tensor& like) const {
    require(x.dim() >= 2 && x.dim() == q.dim() && x.numel() > 0 && has_shape(x, shape(rows, like)),
            "the shapes of the heads do not fit each other and the mask");
    require_alike(q, x);
  }

  Shape shape(int64_t rows, const Tensor& like) const {
    const Sizes sizes = q.sizes();
    Shape result(sizes.begin(), sizes.end() - 2);
    result.insert(result.end(), {rows, like.size(like.dim() - 1)});
    return result;
  }
};

template <class T, class I>
class Attention {
 public:
  Attention(const Operands& given, const Rows<I>& mask)
      : mask_(mask),
        q_(given.q),
        k_(given.k),
        v_(given.v),
        scale_(given.scale),
        allowed_(holds<bool>(given.bias) ? data<uint8_t>(given.bias) : nullptr),
        bias_(data<T>(given.bias)),
        kept_(given.kept ? data<T>(*given.kept) : nullptr) {}

  void forward(T* out) const {
    for_each_piece(mask_, k_, 0, q_.count(), [&](Piece<T, I>& piece, int64_t head) {
      find_weights(piece, head);
      drop(piece, kWeights, head);
      piece.multiply(kWeights, v_, head, out);
    });
  }

  void backward(const Rows<I>& flipped, const int64_t* order, const Heads<T>& grad, T* to_q,
                T* to_k, T* to_v, T* to_bias) const {
    const int64_t heads = q_.count(), count = mask_.count;
    const int64_t round = std::min(heads, items_per_task(kKeptEntries, count));
    const Buffer<Found> found(round * count);
    if (to_bias) std::fill_n(to_bias, count, 0);
    for (int64_t begin = 0; begin < heads; begin += round) {
      const int64_t end = std::min(heads, begin + round);
      for_each_piece(mask_, k_, begin, end, [&](Piece<T, I>& piece, int64_t head) {
        find_gradient(piece, grad, head, &found[(head - begin) * count + piece.begin]);
        piece.multiply(kGradient, k_, head, to_q);
      });
      for_each_piece(flipped, q_, begin, end, [&](Piece<T, I>& piece, int64_t head) {
        const Found* const from = &found[(head - begin) * count];
        const int64_t* const sources = order + piece.begin;
        require_in_bounds(all_below(sources, piece.count, count));
        T *weights = piece.terms(kWeights), *gradient = piece.terms(kGradient);
        const T scale = scale_;
        for (int64_t e = 0; e < piece.count; ++e) {
          weights[e] = from[sources[e]].weight, gradient[e] = from[sources[e]].gradient * scale;
        }
        piece.multiply(kWeights, grad, head, to_v);
        piece.multiply(kGradient, q_, head, to_k);
      });
      parallel_ranges(to_bias ? count : 0, kGrain, [&](int64_t first, int64_t last) {
        for (int64_t head = 0; head < end - begin; ++head) {
          for (int64_t e = first; e < last; ++e) to_bias[e] += found[head * count + e].gradient;
        }
      });
    }
  }

 private:
  static constexpr int kWeights = 0, kGradient = 1;

  // An entry's weight after dropout, and the gradient of its score.
  struct Found {
    T weight, gradient;
  };

  void find_weights(Piece<T, I>& piece, int64_t head) const {
    piece.dots(kWeights, q_, k_, head);
    vectorized([scores = piece.terms(kWeights), begin = piece.begin, count = piece.count,
                scale = scale_, allowed = allowed_, bias = bias_] {
      if (!allowed) {
        for (int64_t e = 0; e < count; ++e) scores[e] = scores[e] * scale + bias[begin + e];
        return;
      }
      for (int64_t e = 0; e < count; ++e) scores[e] *= scale;
      for (int64_t e = 0; e < count; ++e) {
        const T score = scores[e];
        scores[e] = allowed[begin + e] ? score : -std::numeric_limits<T>::infinity();
      }
    });
    piece.softmax(kWeights, Softmax::masked);
  }

  void drop(const Piece<T, I>& piece, int array, int64_t head) const {
    if (!kept_) return;
    vectorized([terms = piece.terms(array), count = piece.count,
                factors = kept_ + head * mask_.count + piece.begin] {
      for (int64_t e = 0; e < count; ++e) terms[e] *= factors[e];
    });
  }

  // Fills `found`, and leaves the gradient of the dot products in the piece.
  void find_gradient(Piece<T, I>& piece, const Heads<T>& grad, int64_t head, Found* found) const {
    find_weights(piece, head);
    piece.dots(kGradient, grad, v_, head);
    drop(piece, kGradient, head);
    piece.gradient(kGradient, kWeights);
    drop(piece, kWeights, head);
    vectorized([found, weights = piece.terms(kWeights), gradient = piece.terms(kGradient),
                count = piece.count, scale = scale_] {
      for (int64_t e = 0; e < count; ++e) {
        found[e].weight = weights[e], found[e].gradient = gradient[e];
      }
      for (int64_t e = 0; e < count; ++e) gradient[e] *= scale;
    });
  }

  const Rows<I> mask_;
  const Heads<T> q_, k_, v_;
  const T scale_;
  const uint8_t* const allowed_;
  const T *const bias_, *const kept_;
};

// Calls body(attention, T{}, I{}).
template <class F>
void with_attention(Operands& given, const F& body) {
  given.bias = compact(given.bias);
  if (given.kept) given.kept = compact(*given.kept);
  dispatch_over<float, double>(given.q, [&](auto tag) {
    given.mask.with_rows([&](const auto& mask) {
      using I = IndexOf<std::decay_t<decltype(mask)>>;
      body(Attention<decltype(tag), I>(given, mask), tag, I{});
    });
  });
}

Tensor attention(OptionalTensor pointers, Tensor indices, Shape shape, Tensor bias,
                 OptionalTensor kept, Tensor q, Tensor k, Tensor v, double scale, int64_t facts) {
  Operands given{{pointers, indices, std::move(shape), facts}, bias, kept, q, k, v, scale};
  given.require_fit();
  Tensor out = new_tensor(q, given.shape(given.mask.rows(), v));
  with_attention(given, [&](const auto& attention, auto tag, auto) {
    attention.forward(mutable_data<decltype(tag)>(out));
  });
  return out;
}

// The gradient of the bias is empty unless it is wanted.
std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward(
    OptionalTensor pointers, Tensor indices, Shape shape, Tensor bias, OptionalTensor kept,
    Tensor q, Tensor k, Tensor v, double scale, int64_t facts, Tensor t_pointers, Tensor t_indices,
    Tensor order, Tensor grad, bool wants_bias) {
  Operands given{{pointers, indices, std::move(shape), facts}, bias, kept, q, k, v, scale};
  given.require_fit();
  const Entries& mask = given.mask;
  given.require_heads(grad, mask.rows(), v);
  const Entries flipped(t_pointers, t_indices, {mask.cols(), mask.rows()}, facts);
  require_alike(mask, flipped);
  require_canonical(flipped);
  require_matrix(flipped, order = compact(order));
  require(holds<int64_t>(order), "the order must be int64");
  const Tensor to_q = new_tensor(q, q.sizes()), to_k = new_tensor(q, k.sizes());
  const Tensor to_v = new_tensor(q, v.sizes()), to_bias = new_tensor(q, {wants_bias * mask.count});
  with_attention(given, [&](const auto& attention, auto tag, auto index) {
    using T = decltype(tag);
    attention.backward(flipped.as_rows<decltype(index)>(), data<int64_t>(order), Heads<T>(grad),
                       mutable_data<T>(to_q), mutable_data<T>(to_k), mutable_data<T>(to_v),
                       wants_bias ? mutable_data<T>(to_bias) : nullptr);
  });
  return {to_q, to_k, to_v, to_bias};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_attention", TORCH_BOX(&attention));
  m.impl("_attention_backward", TORCH_BOX(&attention_backward));
}

}  // namespace sparsefix
