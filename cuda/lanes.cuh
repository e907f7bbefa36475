// What lets the lanes of a warp share one sum: shuffles, and dense rows read 16 bytes at a time.
//
// A group is 2^k adjacent lanes. Every shuffle names the whole warp, so a loop around one must run
// the same number of times in every lane; a lane that has no work takes part with an empty sum.
#pragma once

#include <cstring>

#include "device.cuh"

namespace sparsefix::gpu {

// A sum in Compute<T> takes at most this many terms before it moves into a sum of such sums.
inline constexpr int kShortSum = 32;

template <class T, class Move>
__device__ T move_words(T value, Move move) {
  if constexpr (!std::is_empty_v<T>) {
    constexpr int kWords = (sizeof(T) + 3) / 4;
    unsigned words[kWords] = {};
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = move(words[w]);
    memcpy(static_cast<void*>(&value), words, sizeof(T));
  }
  return value;
}

template <class T>
__device__ T shuffle_xor(T value, int distance) {
  return move_words(value, [=](unsigned word) { return __shfl_xor_sync(~0u, word, distance); });
}

// The value that lane `source` of the warp holds.
template <class T>
__device__ T shuffle(T value, int source) {
  return move_words(value, [=](unsigned word) { return __shfl_sync(~0u, word, source); });
}

// The sum over each group of `lanes` lanes, in a fixed order.
template <class T>
__device__ T group_sum(T value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = add(value, shuffle_xor(value, distance));
  }
  return value;
}

// V elements that move in one instruction.
template <class T, int V>
struct alignas(V == 1               ? alignof(T)
               : V * sizeof(T) < 16 ? V * sizeof(T)
                                    : 16) Pack {
  T at[V];
};

template <int V, class T>
__device__ Pack<T, V> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, V>*>(from);
}

template <int V, class T>
__device__ void store_pack(T* to, Pack<T, V> pack) {
  *reinterpret_cast<Pack<T, V>*>(to) = pack;
}

template <class T>
inline constexpr int pack_size = sizeof(T) == 1 ? 4 : 16 / sizeof(T);

// A dense matrix whose rows are `stride` elements apart, and its columns `step`.
template <class T>
struct DenseRows {
  const T* first;
  int64_t width, stride, step;

  // Whether every row divides into aligned packs of `size` elements.
  bool divides_into(int size) const {
    return size == 1 || (step == 1 && width % size == 0 && stride % size == 0 &&
                         reinterpret_cast<uintptr_t>(first) % (size * sizeof(T)) == 0);
  }
};

// Holds a tensor as a matrix, of which `reads` rows are read. Rows that are not contiguous are
// copied unless few of them are read, and an expanded row is copied once.
class DenseOperand {
 public:
  DenseOperand(const Tensor& dense, int64_t reads)
      : storage_(dense), width_(entry_width(dense)), stride_(dense.stride(0)) {
    if (dense.dim() > 2) {
      storage_ = packed(dense);
      stride_ = width_;
      return;
    }
    if (width_ <= 1 || dense.size(0) == 0 || dense.stride(1) == 1) return;
    if (stride_ != 0 && reads < dense.size(0) / 4) {
      step_ = dense.stride(1);
      return;
    }
    storage_ = packed(stride_ == 0 ? torch::stable::select(dense, 0, 0) : dense);
    if (stride_ != 0) stride_ = width_;
  }

  template <class T>
  DenseRows<T> rows() const {
    return {data<T>(storage_), width_, stride_, step_};
  }

 private:
  Tensor storage_;
  int64_t width_, stride_, step_ = 1;
};

template <class T, class Share>
__global__ void __launch_bounds__(kBlock)
    sum_shares_kernel(int64_t count, int lane_bits, Share share, T* out) {
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const int64_t groups = kBlock >> lane_bits;
  for (int64_t first = blockIdx.x * groups; first < count; first += gridDim.x * groups) {
    const int64_t i = first + (threadIdx.x >> lane_bits);
    using Sum = decltype(share(i, lane, lanes));
    const Sum total = group_sum(i < count ? share(i, lane, lanes) : Sum{}, lanes);
    if (i < count && lane == 0) out[i] = convert<T>(total);
  }
}

// out[i] = the sum of share(i, lane, lanes) over a group of 2^lane_bits lanes, at most a warp.
template <class T, class Share>
void sum_shares(const Device& device, const Tensor& out, int lane_bits, Share share) {
  const int64_t count = out.numel();
  device.launch(sum_shares_kernel<T, Share>, dim3(device.blocks_for(count << lane_bits)), count,
                lane_bits, share, mutable_data<T>(out));
}

}  // namespace sparsefix::gpu
