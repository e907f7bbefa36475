// _linear: out = x @ W^T + bias for a sparse W of elements or blocks, in float or double.
//
// The product kernels want the tokens, which are the rows of x, side by side. So each thread
// transposes a tile of tokens that fits its cache, multiplies a band of W's rows by it, and
// transposes that band into the result, adding the bias. Neither transposition passes through
// memory, unless the features are too many for a tile.
#include <unistd.h>

#include "../support/primitives.h"
#include "../support/product.h"
#include "blocks.h"

namespace sparsefix {
namespace {

// The bytes of a core's first- or second-level data cache.
int64_t cache_bytes(int level) {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t found[] = {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
  if (found[level - 1] > 0) return found[level - 1];
#endif
  return level == 1 ? 32 << 10 : 1 << 20;
}

// Panels pay once a row has about this many entries in each.
constexpr int64_t kLeastInPanel = 6;

// Single elements count as blocks of one.
template <class T, class I>
struct Weight : Blocks<T, I> {
  void multiply(int64_t first, int64_t last, const T* dense, int64_t stride, int64_t width,
                T* out) const {
    if (this->height * this->breadth > 1) {
      return Blocks<T, I>::multiply(first, last, dense, stride, width, out);
    }
    const Rows<I>& w = this->matrix;
    const bool prefetch = worth_prefetching(w.cols, stride, sizeof(T));
    const RowProduct<T, I> band{w.pointers + first,
                                w.indices,
                                this->values,
                                w.cols,
                                w.count,
                                dense,
                                stride,
                                width,
                                out,
                                prefetch};
    const PanelKernel<T, I>& panels = vector_kernels().panels;
    const int64_t rows = last - first, panel = stride == width ? panel_for(width) : 0;
    panel > 0 ? panels.multiply(band, rows, panel) : multiply_rows(band, 0, rows);
  }

  // The columns in a panel for a packed tile of this many tokens, or 0 if panels do not pay.
  int64_t panel_for(int64_t tokens) const {
    const Rows<I>& w = this->matrix;
    const int64_t bytes = tokens * sizeof(T);
    if (bytes % 64 != 0 || bytes < 2 * 64 || bytes > kPanelLines * 64) return 0;
    const int64_t panels = ceil_div(w.cols * bytes, cache_bytes(1) * 2 / 3);
    return panels > 1 && w.count / w.rows >= kLeastInPanel * panels ? ceil_div(w.cols, panels) : 0;
  }

  // The entries in a task on this many tokens.
  int64_t grain(int64_t tokens) const {
    return items_per_task(1 << 18, this->height * this->breadth * tokens + 31);
  }
};

template <class T, class I>
void multiply_token(const Weight<T, I>& w, const T* x, const T* bias, T* out) {
  parallel_rows(w.matrix, w.grain(1), [&](int64_t first, int64_t last) {
    w.multiply(first, last, x, 1, 1, out + first * w.height);
    if (!bias) return;
    vectorized([=, height = w.height] {
      for (int64_t k = first * height; k < last * height; ++k) out[k] += bias[k];
    });
  });
}

template <class T, class I>
void multiply_tokens(const Weight<T, I>& w, const Tensor& x, const T* bias, T* out) {
  const TileKernel<T>& kernel = vector_kernels().tiles;
  const int64_t tokens = x.size(0), features = x.size(1), outputs = w.matrix.rows * w.height;
  constexpr int64_t kLine = 64 / sizeof(T);
  const int64_t lines = cache_bytes(2) / 2 / 64 / std::max<int64_t>(features, 1);
  const bool is_tiled = lines > 0 && x.stride(0) != 1;
  const int64_t span =
      std::min(tokens, kLine * (is_tiled ? std::min<int64_t>(lines, kPanelLines) : 8));
  const DenseRows source(is_tiled ? x : torch::stable::transpose(x, 0, 1));
  const T* const from = data<T>(source.tensor);

  struct Worker {
    Buffer<T> tile, band;
    int64_t start = -1;  // the first token of its tile
  };
  const int64_t step = w.panel_for(span) > 0 ? kPanelRows : std::max<int64_t>(kLine / w.height, 1);
  const RowRanges<I> ranges(w.matrix, w.grain(span), step);
  const int64_t tasks = ceil_div(tokens, span) * ranges.count;
  const int64_t band_rows = ceil_div(kPanelRows, w.height);
  std::vector<Worker> workers(worker_count(tasks));
  parallel_workers(tasks, workers.size(), [&](int64_t task, int number) {
    const auto [first, last] = ranges[task % ranges.count];
    if (first == last) return;
    Worker& own = workers[number];
    const int64_t start = task / ranges.count * span, width = std::min(span, tokens - start);
    if (own.start < 0) {
      own.tile = Buffer<T>(is_tiled ? features * span : features);
      own.band = Buffer<T>(band_rows * w.height * span);
    }
    const bool is_new = std::exchange(own.start, start) != start;
    if (is_new && is_tiled) {
      kernel.transpose({from + start * source.stride, source.stride, width, features,
                        own.tile.get(), width, nullptr});
    } else if (is_new && width == 1) {  // the kernel for blocks needs a lone token packed
      for (int64_t k = 0; k < features; ++k) own.tile[k] = from[k * source.stride + start];
    }
    const bool is_packed = is_tiled || width == 1;
    const T* const dense = is_packed ? own.tile.get() : from + start;
    for (int64_t row = first; row < last; row += band_rows) {
      const int64_t stop = std::min(last, row + band_rows), top = row * w.height;
      w.multiply(row, stop, dense, is_packed ? width : source.stride, width, own.band.get());
      kernel.transpose({own.band.get(), width, (stop - row) * w.height, width,
                        out + start * outputs + top, outputs, bias ? bias + top : nullptr});
    }
  });
}

// The pattern is that of W, and `x` has any dimensions before its features.
Tensor linear(OptionalTensor pointers, Tensor indices, Shape shape, Tensor values, Tensor x,
              OptionalTensor bias, int64_t facts) {
  const Entries given(pointers, indices, std::move(shape), facts);
  const bool has_blocks = values.dim() > 1;
  if (!has_blocks) require_matrix(given, values);
  const int64_t features = has_blocks ? require_blocks(given, values) : given.cols();
  const int64_t height = has_blocks ? values.size(1) : 1, outputs = given.rows() * height;
  require(x.dim() > 0 && x.size(x.dim() - 1) == features, "expected ", features, " features");
  require_alike(values, x);
  if (bias) {
    require(bias->dim() == 1 && bias->size(0) == outputs, "expected a bias of ", outputs);
    require_alike(values, *bias);
    bias = compact(*bias);
  }
  const Sparse a = canonical(given, values);
  const Sizes sizes = x.sizes();
  Shape result(sizes.begin(), sizes.end());
  result.back() = outputs;
  Tensor out = new_tensor(values, result);
  if (out.numel() == 0) return out;
  const int64_t tokens = out.numel() / outputs;
  if (tokens == 1) {
    x = compact(x);
  } else if (x.dim() > 2) {
    x = torch::stable::view(compact(x), {tokens, features});
  }
  dispatch_over<float, double>(values, [&](auto tag) {
    using T = decltype(tag);
    const T* const addends = bias ? data<T>(*bias) : nullptr;
    a.pattern.with_rows([&](const auto& matrix) {
      using I = IndexOf<std::decay_t<decltype(matrix)>>;
      const Weight<T, I> w{{matrix, data<T>(a.values), height, has_blocks ? values.size(2) : 1}};
      if (tokens == 1) return multiply_token(w, data<T>(x), addends, mutable_data<T>(out));
      multiply_tokens(w, x, addends, mutable_data<T>(out));
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) { m.impl("_linear", TORCH_BOX(&linear)); }

}  // namespace sparsefix
