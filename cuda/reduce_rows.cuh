// out[r, c] = the reduction over row r's entries e of term(e, dense[indices[e], c]).
// O(entries * width) work, in an order that depends on the pattern and the dense operand's
// alignment alone. This is the body of SpMM, of its maximum and minimum, and of segment sums.
//
// A group of lanes walks one row (walks.cuh), checks it, and joins its slices by shuffles.
//
// A long row is cut where the entry number is a multiple of the piece size. Piece t starts at the
// cut t, except that a row's first piece also takes the entries before it. So a piece belongs to at
// most one row and has one slot of scratch, without a scan. The first launch names each piece's
// owner, a second reduces the pieces, and a third joins each row's slots in a fixed order. Where no
// row is long, the last two only read the owners; where the facts say so, they are not launched.
#pragma once

#include "walks.cuh"

namespace sparsefix::gpu {

inline constexpr int kBlockWarps = kBlock / kWarp;

template <class Total>
struct Pieces {
  int bits;  // of the size of a piece
  int64_t count;
  int64_t* owners;  // the long row of each piece, or -1
  Total* totals;    // count by width

  // The first piece that is cut at or after an entry.
  __device__ int64_t from(int64_t entry) const { return (entry + (1 << bits) - 1) >> bits; }
};

struct Task {
  bool wanted;
  Span span;
  bool broken = false;  // its pointers are invalid
};

// A short row. `lane` of `lanes` also names the owner of the pieces that are cut within the row.
template <class Total>
__device__ Task row_task(const Rows& matrix, const Pieces<Total>& pieces, int64_t row, bool names,
                         int lane, int lanes) {
  const int64_t begin = matrix.pointers[row], end = matrix.pointers[row + 1];
  if (!is_span(begin, end, row == 0, row == matrix.rows - 1, matrix.count))
    return {false, {}, true};
  const bool is_long = pieces.count > 0 && end - begin > 1 << pieces.bits;
  if (names && pieces.count > 0) {
#pragma unroll 1
    for (int64_t piece = pieces.from(begin) + lane; piece < pieces.from(end); piece += lanes) {
      pieces.owners[piece] = is_long ? row : -1;
    }
  }
  return is_long ? Task{} : Task{true, {begin, static_cast<int>(end - begin)}};
}

template <class Total>
__device__ Task piece_task(const Rows& matrix, const Pieces<Total>& pieces, int64_t piece) {
  const int64_t row = pieces.owners[piece];
  if (row < 0) return {};
  const int64_t size = 1 << pieces.bits, cut = piece << pieces.bits;
  const int64_t row_begin = matrix.pointers[row], row_end = matrix.pointers[row + 1];
  const int64_t begin = cut - row_begin < size ? row_begin : cut;
  return {true, {begin, static_cast<int>((cut + size < row_end ? cut + size : row_end) - begin)}};
}

// Reduces every short row into the result or, with `split`, every piece into its slot. A group has
// one task, which saves registers and lets the device even out the rows' lengths. The grid's second
// dimension counts panels of columns from `first_panel`.
template <class Walk, class Reducer>
__global__ void __launch_bounds__(kBlock)
    reduce_kernel(Reducer reducer, Rows matrix, DenseRows<typename Reducer::Input> dense,
                  Pieces<typename Reducer::Total> pieces, Groups groups, int64_t first_panel,
                  bool split) {
  constexpr int V = Walk::kPack;
  const int column_bits = Walk::kOneColumn ? 0 : groups.column_bits;
  const int column_lanes = 1 << column_bits, group_bits = column_bits + groups.slice_bits;
  const int lanes = 1 << group_bits, lane = threadIdx.x & (lanes - 1);
  const int64_t width = Walk::kOneColumn ? 1 : dense.width;
  const int64_t panel = Walk::kOneColumn ? 0 : first_panel + blockIdx.y;
  const int64_t column = ((panel << column_bits) + (lane & (column_lanes - 1))) * V;
  const int64_t item = thread_number() >> group_bits;
  const Task task = item >= (split ? pieces.count : matrix.rows) ? Task{}
                    : split ? piece_task(matrix, pieces, item)
                            : row_task(matrix, pieces, item, panel == 0, lane, lanes);
  bool valid = true;
  if (task.wanted || lanes < kWarp) {
    typename Reducer::Partial sums[V];
    valid = Walk::run(reducer, matrix, dense, column, task.span, groups, sums);
    for (int distance = column_lanes; distance < lanes; distance *= 2) {
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] = reducer.join(sums[v], shuffle_xor(sums[v], distance));
    }
    const bool stores = task.wanted && lane < column_lanes && column < width;
    if (stores && split) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        pieces.totals[item * width + column + v] = convert<typename Reducer::Total>(sums[v]);
      }
    } else if (stores) {
      reducer.store(item * width + column, sums);
    }
  }
  device_assert(valid && !task.broken, task.broken ? kBadPointer : kBadIndex);
}

// Room for a Total from each thread of the block.
[[maybe_unused]] static __device__ void* block_scratch() {
  __shared__ Pack<uint32_t, 4> slots[kBlock];
  return slots;
}

// A whole block joins the slots of one row, for 2^column_bits columns at a time.
template <class Reducer>
__global__ void __launch_bounds__(kBlock)
    join_kernel(Reducer reducer, Indices pointers, Pieces<typename Reducer::Total> pieces,
                int64_t width, int column_bits) {
  using Total = typename Reducer::Total;
  static_assert(sizeof(Total) <= sizeof(Pack<uint32_t, 4>));
  Total* shared = static_cast<Total*>(block_scratch());
  const int columns = 1 << column_bits, parts = kBlock >> column_bits;
  const int part = threadIdx.x >> column_bits;
  const int64_t first = pieces.count * blockIdx.x / gridDim.x;
  const int64_t last = pieces.count * (blockIdx.x + 1) / gridDim.x;
  for (int64_t piece = first; piece < last; ++piece) {
    const int64_t row = pieces.owners[piece];
    if (row < 0 || (piece > 0 && pieces.owners[piece - 1] == row)) continue;
    const int64_t end = pieces.from(pointers[row + 1]);
    for (int64_t left = blockIdx.y * columns; left < width; left += gridDim.y * columns) {
      const int64_t column = left + (threadIdx.x & (columns - 1));
      Total total[1] = {};
#pragma unroll 4
      for (int64_t slot = piece + part; slot < (column < width ? end : 0); slot += parts) {
        total[0] = reducer.join(total[0], pieces.totals[slot * width + column]);
      }
      for (int distance = columns; distance < kWarp; distance *= 2) {
        total[0] = reducer.join(total[0], shuffle_xor(total[0], distance));
      }
      shared[threadIdx.x] = total[0];
      __syncthreads();
      if (part == 0 && column < width) {
        for (int warp = 1; warp < kBlockWarps; ++warp) {
          total[0] = reducer.join(total[0], shared[warp * kWarp + threadIdx.x]);
        }
        reducer.store(row * width + column, total);
      }
      __syncthreads();
    }
  }
}

// The bits of the size of a piece. A usual row stays whole while there are enough rows to fill a
// device, and wide rows get long pieces, which keeps the scratch near one Total per entry.
inline int piece_bits(const Rows& matrix, int64_t width, int64_t least) {
  constexpr int64_t kShortest = 128, kLongest = 4096, kEnoughPieces = 8192;
  const int64_t usual = std::min(matrix.count / matrix.rows * 2, matrix.count / kEnoughPieces);
  return bits_for(std::clamp(std::max({least, usual, width}), kShortest, kLongest));
}

template <class Walk, class Reducer>
void reduce_by(const Device& device, const Reducer& reducer, const Rows& matrix,
               const DenseRows<typename Reducer::Input>& dense) {
  using Total = typename Reducer::Total;
  if (matrix.rows == 0 || dense.width == 0) return;
  constexpr int64_t kMostPanels = UINT16_MAX;
  const int64_t packs = dense.width / Walk::kPack;
  const int column_bits = Walk::kOneColumn ? 0 : std::clamp(bits_for(packs), kLoadBits, kWarpBits);
  const int spare_bits = kWarpBits - column_bits;
  const int slice_bits =
      std::min(bits_for(matrix.count / matrix.rows / kLoadsInFlight), spare_bits);
  Pieces<Total> pieces = {piece_bits(matrix, dense.width, Walk::kStepsPerPiece << slice_bits)};
  const auto reduce = [&](int64_t items, Groups groups, bool split) {
    const int64_t blocks = ceil_div(items, kBlock >> (groups.column_bits + groups.slice_bits));
    const int64_t panels = ceil_div(packs, 1 << column_bits);
    require(blocks <= INT32_MAX, "the matrix has more rows than a CUDA grid can cover");
    for (int64_t first = 0; first < panels; first += kMostPanels) {
      device.launch(reduce_kernel<Walk, Reducer>,
                    dim3(blocks, std::min(panels - first, kMostPanels)), reducer, matrix, dense,
                    pieces, groups, first, split);
    }
  };
  if (matrix.longest <= 1 << pieces.bits) {
    return reduce(matrix.rows, {column_bits, slice_bits}, false);
  }

  pieces.count = ceil_div(matrix.count, 1 << pieces.bits);
  const int64_t words = ceil_div(dense.width * sizeof(Total), sizeof(int64_t));
  const Tensor scratch = device.array({1 + words, pieces.count}, dtype_code<int64_t>());
  pieces.owners = mutable_data<int64_t>(scratch);
  pieces.totals = reinterpret_cast<Total*>(pieces.owners + pieces.count);
  reduce(matrix.rows, {column_bits, slice_bits}, false);
  reduce(pieces.count, {column_bits, spare_bits}, true);
  // The grid is small, so that it ends soon where no row is long.
  const int join_bits = std::min(bits_for(dense.width), kWarpBits);
  const dim3 grid(ceil_div(device.blocks_for(pieces.count * kBlock), 8),
                  std::min(ceil_div(dense.width, 1 << join_bits), kMostPanels));
  device.launch(join_kernel<Reducer>, grid, reducer, matrix.pointers, pieces, dense.width,
                join_bits);
}

// For a dense operand of width 1. The result must be a new array.
template <class Reducer>
void reduce_vector(const Device& device, const Reducer& reducer, const Rows& matrix,
                   const DenseRows<typename Reducer::Input>& dense) {
  reduce_by<VectorWalk>(device, reducer, matrix, dense);
}

// Uses packs of V elements and 32-bit offsets where the dense operand allows.
template <int V, class Reducer>
void reduce_rows(const Device& device, const Reducer& reducer, const Rows& matrix,
                 const DenseRows<typename Reducer::Input>& dense) {
  const int64_t largest = UINT32_MAX, element = sizeof(typename Reducer::Input);
  const bool narrow = matrix.cols < largest && dense.stride < largest / element;
  if constexpr (V > 1) {
    if (narrow && dense.divides_into(V)) {
      return reduce_by<MatrixWalk<V, uint32_t>>(device, reducer, matrix, dense);
    }
  }
  if constexpr (Reducer::kTuned) {
    if (narrow) return reduce_by<MatrixWalk<1, uint32_t>>(device, reducer, matrix, dense);
  }
  reduce_by<MatrixWalk<1, uint64_t>>(device, reducer, matrix, dense);
}

// The half of a reducer that sums of T share.
template <class T>
struct Summing {
  using Input = T;
  using Total = Wide<T>;

  T* out;

  template <class Sum>
  __device__ Sum join(Sum a, Sum b) const {
    return add(a, b);
  }

  template <int V, class Sum>
  __device__ void store(int64_t at, const Sum (&sums)[V]) const {
    Pack<T, V> pack;
#pragma unroll
    for (int v = 0; v < V; ++v) pack.at[v] = convert<T>(sums[v]);
    store_pack<V>(out + at, pack);
  }
};

}  // namespace sparsefix::gpu
