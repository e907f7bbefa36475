// out[r, c] = the reduction over row r's entries e of term(e, dense[indices[e], c]).
// O(entries * width) work, in an order that depends on the pattern and the dense operand's
// alignment alone. This is the body of SpMM, of its maximum and minimum, and of segment sums.
//
// A group of lanes serves one row. Adjacent lanes take adjacent packs of the dense row, so loads
// coalesce; when the dense rows are narrow, further slices of lanes take alternate entries, and
// shuffles join the slices.
//
// A long row is cut where the entry number is a multiple of `piece`. Piece t starts at entry
// t * piece, except that a row's first piece also takes the entries before it. So a piece belongs
// to at most one row and has one slot of scratch, without a scan. A tree of fixed shape then joins
// each row's slots.
//
// A reducer has the types Input, Partial (for short sums) and Total, whose zeros are neutral, and
//   factor(entry), step(partial, factor, input, entry), join(total, total), store(at, totals).
#pragma once

#include "lanes.cuh"
#include "steps.cuh"

namespace sparsefix::gpu {

inline constexpr int kLoadsInFlight = 4;
inline constexpr int kStepsPerPiece = 128;
inline constexpr int kFanIn = 128;

// A group has 2^slice_bits slices of 2^column_bits lanes.
struct Groups {
  int column_bits, slice_bits;
};

template <class Total>
struct Pieces {
  int64_t piece, count;
  int64_t* owners;  // the long row of each piece, or -1
  Total* totals;    // count by width
};

struct Span {
  int64_t row, begin, end;
};

__device__ inline Span short_row(const Rows& matrix, int64_t piece, int64_t row) {
  const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
  return end - begin > piece ? Span{-1, 0, 0} : Span{row, begin, end};
}

__device__ inline Span piece_of_long_row(const Rows& matrix, int64_t piece, int64_t number) {
  const int64_t cut = number * piece, row = segment_of(matrix.pointers, matrix.rows, cut);
  const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
  if (end - begin <= piece) return {-1, 0, 0};
  return {row, cut - begin < piece ? begin : cut, cut + piece < end ? cut + piece : end};
}

// Adds the entries begin, begin + step, ... below `end` to one lane's V totals.
template <int V, class Reducer>
__device__ void reduce_slice(const Reducer& reducer, Indices indices,
                             const DenseRows<typename Reducer::Input>& dense, int64_t column,
                             int64_t begin, int64_t end, int step,
                             typename Reducer::Total (&totals)[V]) {
  while (begin < end) {
    typename Reducer::Partial partials[V] = {};
#pragma unroll 1
    for (int taken = 0; taken < kShortSum && begin < end; taken += kLoadsInFlight) {
      int64_t entries[kLoadsInFlight], sources[kLoadsInFlight];
      bool live[kLoadsInFlight];
#pragma unroll
      for (int n = 0; n < kLoadsInFlight; ++n) {
        live[n] = begin + n * step < end;
        entries[n] = live[n] ? begin + n * step : begin;
      }
      indices.load(entries, sources);
      decltype(reducer.factor(0)) factors[kLoadsInFlight];
      Pack<typename Reducer::Input, V> inputs[kLoadsInFlight] = {};
#pragma unroll
      for (int n = 0; n < kLoadsInFlight; ++n) {
        factors[n] = reducer.factor(entries[n]);
        if (live[n]) inputs[n] = load_pack<V>(dense.first + sources[n] * dense.stride + column);
      }
#pragma unroll
      for (int n = 0; n < kLoadsInFlight; ++n) {
        if (!live[n]) continue;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          partials[v] = reducer.step(partials[v], factors[n], inputs[n].at[v], entries[n]);
        }
      }
      begin += kLoadsInFlight * step;
    }
#pragma unroll
    for (int v = 0; v < V; ++v) {
      totals[v] = reducer.join(totals[v], convert<typename Reducer::Total>(partials[v]));
    }
  }
}

// Reduces every short row into the result or, with `split`, every piece into its slot.
template <int V, class Reducer>
__global__ void __launch_bounds__(kBlock)
    reduce_kernel(Reducer reducer, Rows matrix, DenseRows<typename Reducer::Input> dense,
                  Pieces<typename Reducer::Total> pieces, Groups groups, bool split) {
  const int column_lanes = 1 << groups.column_bits, slices = 1 << groups.slice_bits;
  const int group_bits = groups.column_bits + groups.slice_bits;
  const int slice = (threadIdx.x >> groups.column_bits) & (slices - 1);
  const int64_t items = split ? pieces.count : matrix.rows;
  const int64_t per_block = kBlock >> group_bits, panel = column_lanes * V;
  for (int64_t left = blockIdx.y * panel; left < dense.width; left += gridDim.y * panel) {
    const int64_t column = left + (threadIdx.x & (column_lanes - 1)) * V;
    for (int64_t first = blockIdx.x * per_block; first < items; first += gridDim.x * per_block) {
      const int64_t item = first + (threadIdx.x >> group_bits);
      const bool busy = item < items && column < dense.width;
      const Span span = !busy   ? Span{-1, 0, 0}
                        : split ? piece_of_long_row(matrix, pieces.piece, item)
                                : short_row(matrix, pieces.piece, item);
      typename Reducer::Total totals[V] = {};
      reduce_slice<V>(reducer, matrix.indices, dense, column, span.begin + slice, span.end, slices,
                      totals);
      for (int distance = column_lanes; distance < column_lanes * slices; distance *= 2) {
#pragma unroll
        for (int v = 0; v < V; ++v) {
          totals[v] = reducer.join(totals[v], shuffle_xor(totals[v], distance));
        }
      }
      if (!busy || slice != 0) continue;
      if (split && column == 0) pieces.owners[item] = span.row;
      if (span.row < 0) continue;
      if (split) {
#pragma unroll
        for (int v = 0; v < V; ++v) pieces.totals[item * dense.width + column + v] = totals[v];
      } else {
        reducer.store(item * dense.width + column, totals);
      }
    }
  }
}

// One level of the tree: joins kFanIn slots, `gap` apart, into the first of them or into the
// result.
template <class Reducer>
__global__ void __launch_bounds__(kBlock)
    join_kernel(Reducer reducer, Indices pointers, Pieces<typename Reducer::Total> pieces,
                int64_t width, int64_t gap) {
  for (int64_t i = thread_number(); i < pieces.count * width; i += thread_count()) {
    const int64_t slot = i / width, column = i - slot * width, row = pieces.owners[slot];
    if (row < 0) continue;
    const int64_t begin = ceil_div(pointers[row], pieces.piece);
    const int64_t end = ceil_div(pointers[row + 1], pieces.piece), reach = gap * kFanIn;
    const bool finished = gap > 1 && end - begin <= gap;
    if (finished || (slot - begin) % reach != 0) continue;
    const int64_t stop = slot + reach < end ? slot + reach : end;
    typename Reducer::Total total[1] = {};
#pragma unroll 4
    for (int64_t from = slot; from < stop; from += gap) {
      total[0] = reducer.join(total[0], pieces.totals[from * width + column]);
    }
    if (end - begin <= reach) {
      reducer.store(row * width + column, total);
    } else {
      pieces.totals[i] = total[0];
    }
  }
}

template <int V, class Reducer>
void reduce_in_packs(const Device& device, const Reducer& reducer, const Rows& matrix,
                     const DenseRows<typename Reducer::Input>& dense) {
  using Total = typename Reducer::Total;
  if (matrix.rows == 0 || dense.width == 0) return;
  const int column_bits = std::min(bits_for(dense.width / V), kWarpBits);
  const int spare_bits = kWarpBits - column_bits;
  const int slice_bits =
      std::min(bits_for(matrix.count / matrix.rows / kLoadsInFlight), spare_bits);
  const auto panels = static_cast<unsigned>(
      std::min<int64_t>(ceil_div(dense.width / V, 1 << column_bits), UINT16_MAX));
  // A piece of at least `width` entries keeps the scratch within one Total per entry.
  Pieces<Total> pieces = {std::max<int64_t>(kStepsPerPiece << slice_bits, dense.width)};
  const auto reduce = [&](int64_t items, Groups groups, bool split) {
    const dim3 grid(device.blocks_for(items << (groups.column_bits + groups.slice_bits)), panels);
    device.launch(reduce_kernel<V, Reducer>, grid, reducer, matrix, dense, pieces, groups, split);
  };
  reduce(matrix.rows, {column_bits, slice_bits}, false);
  if (matrix.longest <= pieces.piece) return;

  pieces.count = ceil_div(matrix.count, pieces.piece);
  const Tensor owners = device.positions(pieces.count);
  const Tensor totals = device.scratch<Total>(pieces.count * dense.width);
  pieces.owners = mutable_data<int64_t>(owners);
  pieces.totals = mutable_data<Total>(totals);
  reduce(pieces.count, {column_bits, spare_bits}, true);
  const dim3 grid(device.blocks_for(pieces.count * dense.width));
  for (int64_t gap = 1; gap < ceil_div(matrix.longest, pieces.piece); gap *= kFanIn) {
    device.launch(join_kernel<Reducer>, grid, reducer, matrix.pointers, pieces, dense.width, gap);
  }
}

// Uses packs of V elements where the dense operand allows. The result must be a new array.
template <int V, class Reducer>
void reduce_rows(const Device& device, const Reducer& reducer, const Rows& matrix,
                 const DenseRows<typename Reducer::Input>& dense) {
  if (dense.divides_into(V)) {
    reduce_in_packs<V>(device, reducer, matrix, dense);
  } else {
    reduce_in_packs<1>(device, reducer, matrix, dense);
  }
}

// The half of a reducer that sums of T share.
template <class T>
struct Summing {
  using Input = T;
  using Total = Wide<T>;

  T* out;

  __device__ Total join(Total a, Total b) const { return add(a, b); }

  template <int V>
  __device__ void store(int64_t at, const Total (&totals)[V]) const {
    Pack<T, V> pack;
#pragma unroll
    for (int v = 0; v < V; ++v) pack.at[v] = convert<T>(totals[v]);
    store_pack<V>(out + at, pack);
  }
};

}  // namespace sparsefix::gpu
