// The two ways in which a group of lanes walks a span of entries: O(entries * width).
//
// A walk leaves each lane with the sums of its share. It skips an index that is out of bounds, and
// returns false, so that its kernel can assert outside the loop. All its counters are 32-bit.
//
// A reducer has the types Input, Partial (for a span) and Total (for a long row), whose zeros are
// neutral, and
//   factor(entry), step(partial, factor, input, entry), join(sum, sum), store(at, sums).
// kTuned asks for 32-bit addressing even where the dense rows do not divide into packs.
#pragma once

#include "lanes.cuh"
#include "steps.cuh"

namespace sparsefix::gpu {

inline constexpr int kLoadBits = 2;
inline constexpr int kLoadsInFlight = 1 << kLoadBits;

// A group has 2^slice_bits slices of 2^column_bits lanes. Slices take alternate entries.
struct Groups {
  int column_bits, slice_bits;
};

struct Span {
  int64_t begin;
  int length;
};

// V running results. Where Partial is narrower than Total they are sums of short sums.
template <int V, class Reducer>
struct Sums {
  using Partial = typename Reducer::Partial;
  static constexpr bool kTwoLevels = !std::is_same_v<Partial, typename Reducer::Total>;

  Partial recent[V] = {}, earlier[V] = {};

  // To be called every kShortSum steps.
  __device__ void carry(const Reducer& reducer) {
    if constexpr (kTwoLevels) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        earlier[v] = reducer.join(earlier[v], recent[v]);
        recent[v] = {};
      }
    }
  }

  __device__ void finish(const Reducer& reducer, Partial (&out)[V]) {
    carry(reducer);
#pragma unroll
    for (int v = 0; v < V; ++v) out[v] = kTwoLevels ? earlier[v] : recent[v];
  }
};

// For one dense column. Adjacent lanes take adjacent entries, so indices and values coalesce.
struct VectorWalk {
  static constexpr int kPack = 1;
  static constexpr bool kOneColumn = true;
  static constexpr int kStepsPerPiece = 32;

  template <class Reducer>
  static __device__ bool run(const Reducer& reducer, const Rows& matrix,
                             const DenseRows<typename Reducer::Input>& dense, int64_t, Span span,
                             Groups groups, typename Reducer::Partial (&out)[1]) {
    const int lanes = 1 << groups.slice_bits;
    Sums<1, Reducer> sums;
    bool valid = true;
    int steps = 0;
#pragma unroll 1
    for (int at = threadIdx.x & (lanes - 1); at < span.length; at += kLoadsInFlight * lanes) {
      const int64_t entry = span.begin + at;
      const int left = span.length - at;
      int64_t sources[kLoadsInFlight];
      decltype(reducer.factor(0)) factors[kLoadsInFlight] = {};
      typename Reducer::Input inputs[kLoadsInFlight] = {};
      matrix.indices.load(entry, lanes, left, sources);
#pragma unroll
      for (int n = 0; n < kLoadsInFlight; ++n) {
        if (n * lanes < left) factors[n] = reducer.factor(entry + n * lanes);
      }
#pragma unroll
      for (int n = 0; n < kLoadsInFlight; ++n) {
        const bool inside = within(sources[n], matrix.cols);
        valid &= inside;
        if (inside && n * lanes < left) inputs[n] = dense.first[sources[n] * dense.stride];
      }
#pragma unroll
      for (int n = 0; n < kLoadsInFlight; ++n) {
        if (n * lanes >= left) continue;
        sums.recent[0] = reducer.step(sums.recent[0], factors[n], inputs[n], entry + n * lanes);
      }
      steps += kLoadsInFlight;
      if (steps % kShortSum == 0) sums.carry(reducer);
    }
    sums.finish(reducer, out);
    return valid;
  }
};

// For wider rows. Adjacent lanes take adjacent packs of V columns. Each lane loads and checks one
// entry of a batch, and shuffles hand them round. Offset holds a row's number and its size in
// bytes.
template <int V, class Offset>
struct MatrixWalk {
  static constexpr int kPack = V;
  static constexpr bool kOneColumn = false;
  static constexpr int kStepsPerPiece = 128;
  static constexpr Offset kNone = ~Offset{0};

  template <class Reducer>
  static __device__ bool run(const Reducer& reducer, const Rows& matrix,
                             const DenseRows<typename Reducer::Input>& dense, int64_t column,
                             Span span, Groups groups, typename Reducer::Partial (&out)[V]) {
    using Input = typename Reducer::Input;
    const int slices = 1 << groups.slice_bits, lanes = slices << groups.column_bits;
    const int lane = threadIdx.x & (lanes - 1), slice = lane >> groups.column_bits;
    const int first_lane = threadIdx.x % kWarp - lane;
    const bool active = column < dense.width;
    const char* first =
        reinterpret_cast<const char*>(dense.first + (active ? column * dense.step : 0));
    const auto row_bytes = static_cast<Offset>(dense.stride * sizeof(Input));
    int most = span.length;
    for (int distance = lanes; distance < kWarp; distance *= 2) {
      const int other = shuffle_xor(most, distance);
      most = other > most ? other : most;
    }

    Sums<V, Reducer> sums;
    bool valid = true;
#pragma unroll 1
    for (int done = 0; done < most; done += lanes) {
      Offset own_source = kNone;
      decltype(reducer.factor(0)) own_factor = {};
      if (done + lane < span.length) {
        own_factor = reducer.factor(span.begin + done + lane);
        const int64_t index = matrix.indices[span.begin + done + lane];
        if (within(index, matrix.cols)) own_source = static_cast<Offset>(index);
        valid &= own_source != kNone;
      }
      const int batch = most - done < lanes ? most - done : lanes;
#pragma unroll 1
      for (int taken = 0; taken < batch; taken += kLoadsInFlight * slices) {
        Pack<Input, V> inputs[kLoadsInFlight];
        bool live[kLoadsInFlight];
#pragma unroll
        for (int n = 0; n < kLoadsInFlight; ++n) {
          const Offset source = shuffle(own_source, first_lane + taken + n * slices + slice);
          live[n] = active && source != kNone;
          if (!live[n]) continue;
          const char* row = first + uint64_t{source} * row_bytes;
          inputs[n] = load_pack<V>(reinterpret_cast<const Input*>(row));
        }
#pragma unroll
        for (int n = 0; n < kLoadsInFlight; ++n) {
          const int at = taken + n * slices + slice;
          const auto factor = shuffle(own_factor, first_lane + at);
          if (!live[n]) continue;
#pragma unroll
          for (int v = 0; v < V; ++v) {
            sums.recent[v] =
                reducer.step(sums.recent[v], factor, inputs[n].at[v], span.begin + done + at);
          }
        }
      }
      if (((done + lanes) >> groups.slice_bits) % kShortSum == 0) sums.carry(reducer);
    }
    sums.finish(reducer, out);
    return valid;
  }
};

}  // namespace sparsefix::gpu
