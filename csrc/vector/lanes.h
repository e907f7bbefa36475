// Work across the lanes of vectors: partial loads, reductions, transposition and exp.
// A part of body.h.
#pragma once

#include "pack.h"

namespace sparsefix {
namespace {

template <class E>
constexpr int kLanes = kVectorBytes / sizeof(E);

template <class E>
using Full = Vector<E, kLanes<E>>;

template <class E>
using Signed = std::make_signed_t<Word<sizeof(E)>>;

template <class E>
using LaneList = std::make_integer_sequence<int, kLanes<E>>;

template <class E>
SPARSEFIX_INLINE Full<E> everywhere(E value) {
  return value - Full<E>{};
}

// Lane k is lane From[k] of `a` followed by `b`.
template <class E, int... From>
SPARSEFIX_INLINE Full<E> shuffled(Full<E> a, Full<E> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, Full<Signed<E>>{From...});
#endif
}

// Swaps the odd groups of Step lanes of `a` with the even ones of `b`.
template <class E, int Step, int... K>
SPARSEFIX_INLINE void trade(Full<E>& a, Full<E>& b, std::integer_sequence<int, K...>) {
  const Full<E> low = shuffled<E, (K & Step ? K - Step + kLanes<E> : K)...>(a, b);
  b = shuffled<E, (K & Step ? K + kLanes<E> : K + Step)...>(a, b);
  a = low;
}

// The sums or the maxima, lane by lane. A maximum may lose a NaN.
template <bool Largest, class V>
SPARSEFIX_INLINE V combined(V a, V b) {
  return Largest ? (b > a ? b : a) : a + b;
}

// Lane k is the sum, or the largest, of the lanes of rows[k]. It overwrites `rows`.
template <class E, bool Largest, int Step = kLanes<E> / 2>
SPARSEFIX_INLINE Full<E> totals(Full<E>* rows) {
  if constexpr (Step > 0) {
    SPARSEFIX_UNROLL
    for (int k = 0; k < Step; ++k) {
      trade<E, Step>(rows[k], rows[k + Step], LaneList<E>{});
      rows[k] = combined<Largest>(rows[k], rows[k + Step]);
    }
    return totals<E, Largest, Step / 2>(rows);
  }
  return rows[0];
}

template <class E, int Step = kLanes<E> / 2>
SPARSEFIX_INLINE void transpose_square(Full<E>* rows) {
  if constexpr (Step > 0) {
    SPARSEFIX_UNROLL
    for (int k = 0; k < kLanes<E>; ++k) {
      if (!(k & Step)) trade<E, Step>(rows[k], rows[k + Step], LaneList<E>{});
    }
    transpose_square<E, Step / 2>(rows);
  }
}

// Keeps the compiler from seeing how a value was formed, and so from fusing it into its next use.
template <class V>
SPARSEFIX_INLINE V opaque(V value) {
  if constexpr (std::is_integral_v<V>) {
    asm("" : "+r"(value));
  } else {
#ifdef __aarch64__
    asm("" : "+w"(value));
#elif defined(__x86_64__)
    asm("" : "+v"(value));
#endif
  }
  return value;
}

// `items` if N of them are `left`. Otherwise a copy in `padded`, with the last one repeated.
template <class I, int N>
SPARSEFIX_INLINE const I* whole_group(const I* items, int64_t left, I (&padded)[N]) {
  if (__builtin_expect(left >= N, 1)) return items;
  for (int64_t k = 0; k < N; ++k) padded[k] = items[std::min(k, left - 1)];
  return padded;
}

// N valid indices. A gather is bound by its loads, so narrow ones are read two at a time.
template <int N, class I>
SPARSEFIX_INLINE std::array<int64_t, N> read_indices(const I* indices) {
  std::array<int64_t, N> all;
  SPARSEFIX_UNROLL
  for (int k = 0; k < N; k += 2) {
    if constexpr (sizeof(I) == 4) {
      const uint64_t pair = opaque(read<uint64_t>(indices + k));
      all[k] = static_cast<uint32_t>(pair), all[k + 1] = pair >> 32;
    } else {
      all[k] = indices[k], all[k + 1] = indices[k + 1];
    }
  }
  return all;
}

// Lane k is source[indices[k]].
template <class E, class I, int... K>
SPARSEFIX_INLINE Full<E> gathered(const E* source, const I* indices,
                                  std::integer_sequence<int, K...>) {
  const auto at = read_indices<kLanes<E>>(indices);
  return Full<E>{source[at[K]]...};
}

// The first `count` elements at `from`, and then lanes of `rest`. It may read a whole vector.
template <class E>
SPARSEFIX_INLINE Full<E> leading(const E* from, int64_t count, Full<E> rest) {
  count = std::min<int64_t>(count, kLanes<E>);
#if SPARSEFIX_VECTOR_BYTES == 64
  if constexpr (sizeof(E) == 4) {
    return _mm512_mask_loadu_ps(rest, _bzhi_u32(~0u, count), from);
  } else {
    return _mm512_mask_loadu_pd(rest, _bzhi_u32(~0u, count), from);
  }
#else
  using Words = Full<Signed<E>>;
  static constexpr Signed<E> kWindow[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const auto mask = read<Words>(kWindow + 8 - count);
  return reinterpret<Full<E>>((read<Words>(from) & mask) | (reinterpret<Words>(rest) & ~mask));
#endif
}

// exp(x) for x <= 0 or NaN, as 2^n times a Taylor series. What would be subnormal is 0.
template <class E>
SPARSEFIX_INLINE Full<E> exp_below_zero(Full<E> x) {
  using Limits = std::numeric_limits<E>;
  using Words = Full<Word<sizeof(E)>>;
  constexpr int kFraction = Limits::digits - 1, kDegree = sizeof(E) == 4 ? 7 : 13;
  constexpr double kLog2 = 0.6931471805599453;
  constexpr E kLog2High = 0.693145751953125, kLog2Low = 1.4286068203094173e-6;
  constexpr E kRounder = E{3} * (uint64_t{1} << (kFraction - 1));  // leaves an integer in low bits
  const Full<E> rounded = x * static_cast<E>(1 / kLog2) + kRounder, n = rounded - kRounder;
  const Full<E> r = x - n * kLog2High - n * kLog2Low;
  double coefficient = 1;
  SPARSEFIX_UNROLL
  for (int k = 2; k <= kDegree; ++k) coefficient /= k;
  Full<E> series = everywhere<E>(coefficient);
  SPARSEFIX_UNROLL
  for (int k = kDegree; k > 0; --k) series = series * r + static_cast<E>(coefficient *= k);
  const Words power = (reinterpret<Words>(rounded) + (Limits::max_exponent - 1)) << kFraction;
  const auto vanishes = x < static_cast<E>(Limits::min_exponent * kLog2);
  return vanishes ? Full<E>{} : series * reinterpret<Full<E>>(power);
}

}  // namespace
}  // namespace sparsefix
