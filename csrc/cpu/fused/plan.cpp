// _plan_columns: the plan of a canonical pattern (see vector/plan.h), in time linear in its entries
// and rows. _planned_spmv: the product of that matrix and a vector, with the very result of _spmv.
//
// A plan is one array of 64-bit words: a Header, the chunks, and their streams.
#include "../support/primitives.h"
#include "../support/product.h"

namespace sparsefix {
namespace {

// The entries and rows of a chunk. Its values are read out of order, so they must fit the cache.
constexpr int64_t kChunkCost = 4 * kBlock;

struct Header {
  int64_t rows, cols, count, chunks;
};

// A chunk's rows, grouped by length. Those that are too long to be planned make the last group.
struct Groups {
  Groups(const Rows<int32_t>& matrix, int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) ++sizes[length_of(matrix, row)];
  }

  static int64_t length_of(const Rows<int32_t>& matrix, int64_t row) {
    return std::min<int64_t>(matrix.pointers[row + 1] - matrix.pointers[row], kLongestPlanned + 1);
  }

  // The words that a group takes in the stream.
  int64_t words(int64_t length, bool wide) const {
    return sizes[length] ? 2 + sizes[length] * planned_row_words(length, wide) : 0;
  }

  std::array<uint16_t, kLongestPlanned + 2> sizes{};
};

// Describes these rows as a chunk whose stream starts at 0.
PlannedChunk measure(const Rows<int32_t>& matrix, int64_t first, int64_t last) {
  int64_t least = matrix.cols, most = 0;
  for (int64_t row = first; row < last; ++row) {
    const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
    if (begin == end) continue;
    least = std::min<int64_t>(least, matrix.indices[begin]);
    most = std::max<int64_t>(most, matrix.indices[end - 1]);
  }
  least = std::min(least, most);
  PlannedChunk chunk{first, last, least, most - least > UINT16_MAX, 0, 0};
  const Groups groups(matrix, first, last);
  for (int64_t length = 0; length <= kLongestPlanned + 1; ++length) {
    chunk.end += groups.words(length, chunk.wide);
  }
  return chunk;
}

template <class Column>
void write_stream(const Rows<int32_t>& matrix, const PlannedChunk& chunk, uint16_t* stream) {
  const Groups groups(matrix, chunk.first_row, chunk.last_row);
  std::array<uint16_t*, kLongestPlanned + 2> next;
  uint16_t* words = stream + chunk.begin;
  for (int64_t length = 0; length <= kLongestPlanned + 1; ++length) {
    if (groups.sizes[length] == 0) continue;
    words[0] = length, words[1] = groups.sizes[length];
    next[length] = words + 2;
    words += groups.words(length, chunk.wide);
  }
  const int64_t base = matrix.pointers[chunk.first_row], least = chunk.least_column;
  for (int64_t row = chunk.first_row; row < chunk.last_row; ++row) {
    const int64_t length = Groups::length_of(matrix, row), begin = matrix.pointers[row];
    words = next[length];
    next[length] += planned_row_words(length, chunk.wide);
    words[0] = row - chunk.first_row, words[1] = begin - base;
    for (int64_t k = 0; length <= kLongestPlanned && k < length; ++k) {
      const Column column = matrix.indices[begin + k] - least;
      std::memcpy(words + 2 + k * (sizeof(Column) / 2), &column, sizeof column);
    }
  }
}

Tensor plan_columns(OptionalTensor pointers, Tensor indices, Shape shape, int64_t facts) {
  const Entries pattern(pointers, indices, std::move(shape), facts);
  require(pattern.compressed() && holds<int32_t>(indices), "expected int32 compressed indices");
  require_canonical(pattern);
  const Rows<int32_t> matrix = pattern.as_rows<int32_t>();
  // Every row of a range starts within kChunkCost entries of the first, so offsets fit 16 bits.
  const RowRanges<int32_t> ranges(matrix, kChunkCost);
  std::vector<PlannedChunk> chunks(ranges.count);
  parallel_tasks(ranges.count, [&](int64_t k) {
    chunks[k] = measure(matrix, ranges.start(k), ranges.start(k + 1));
  });
  int64_t words = 0;
  for (PlannedChunk& chunk : chunks) chunk.begin = words, words = chunk.end += words;

  const int64_t bytes = sizeof(Header) + chunks.size() * sizeof(PlannedChunk) + 2 * words;
  const Tensor plan = new_tensor(indices, {ceil_div(bytes, 8)}, dtype_code<int64_t>());
  mutable_data<int64_t>(plan)[plan.numel() - 1] = 0;
  Header* const header = mutable_data<Header>(plan);
  *header = {matrix.rows, matrix.cols, matrix.count, ranges.count};
  const auto stream = reinterpret_cast<uint16_t*>(
      std::copy(chunks.begin(), chunks.end(), reinterpret_cast<PlannedChunk*>(header + 1)));
  parallel_tasks(ranges.count, [&](int64_t k) {
    (chunks[k].wide ? write_stream<uint32_t> : write_stream<uint16_t>)(matrix, chunks[k], stream);
  });
  return plan;
}

// `plan` must be the one of this very pattern. Like a caller's facts, it is trusted.
Tensor planned_spmv(Tensor plan, Tensor pointers, Tensor indices, Tensor values_in,
                    Tensor vector_in) {
  require(plan.numel() * element_bytes(plan) >= int64_t{sizeof(Header)}, "expected a plan");
  const Header* const header = data<Header>(plan);
  const auto has_length = [](const Tensor& x, int64_t n) { return x.dim() == 1 && x.size(0) == n; };
  require(has_length(pointers, header->rows + 1) && has_length(indices, header->count) &&
              has_length(values_in, header->count) && has_length(vector_in, header->cols),
          "the operands do not fit the plan");
  require_alike(values_in, vector_in);
  const Tensor values = compact(values_in), vector = compact(vector_in);
  const Tensor out = new_tensor(values, {header->rows});
  const auto chunks = reinterpret_cast<const PlannedChunk*>(header + 1);
  const auto stream = reinterpret_cast<const uint16_t*>(chunks + header->chunks);
  dispatch_over<float, double>(values, [&](auto tag) {
    using T = decltype(tag);
    const RowProduct<T, int32_t> product{data<int32_t>(pointers),
                                         data<int32_t>(indices),
                                         data<T>(values),
                                         header->cols,
                                         header->count,
                                         data<T>(vector),
                                         1,
                                         1,
                                         mutable_data<T>(out),
                                         false};
    const PlannedKernel<T>& kernel = vector_kernels().planned;
    parallel_workers(header->chunks, worker_count(header->chunks / 2),
                     [&](int64_t k, int) { kernel.multiply(product, chunks[k], stream); });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CPU, m) {
  m.impl("_plan_columns", TORCH_BOX(&plan_columns));
  m.impl("_planned_spmv", TORCH_BOX(&planned_spmv));
}

}  // namespace sparsefix
