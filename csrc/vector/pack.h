// Pack<T, N>: N adjacent elements of T, held in registers in the type that they are summed in.
// A part of body.h.
#pragma once

#define SPARSEFIX_INLINE inline __attribute__((always_inline))
#define SPARSEFIX_UNROLL _Pragma("GCC unroll 16")

namespace sparsefix {
namespace {

constexpr int kVectorBytes = SPARSEFIX_VECTOR_BYTES;

template <class E, int N>
struct VectorOf {
  typedef E type __attribute__((vector_size(N * sizeof(E))));
};
template <class E>
struct VectorOf<E, 1> {
  using type = E;
};
template <class E, int N>
using Vector = typename VectorOf<E, N>::type;

template <int Bytes>
using Word = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>>;

// Some type of this size that has bitwise operators.
template <int Bytes>
using Bits = Vector<Word<Bytes>, (Bytes > 8 ? Bytes / 8 : 1)>;

template <class V>
SPARSEFIX_INLINE V read(const void* from) {
  V value;
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

template <class V>
SPARSEFIX_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
SPARSEFIX_INLINE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// The lower half of the lanes plus the upper half.
template <class E, int N>
SPARSEFIX_INLINE Vector<E, N / 2> fold_lanes(Vector<E, N> lanes) {
  struct Halves {
    Vector<E, N / 2> low, high;
  };
  const auto halves = reinterpret<Halves>(lanes);
  return halves.low + halves.high;
}

template <class E, int N>
SPARSEFIX_INLINE E sum_lanes(Vector<E, N> lanes) {
  if constexpr (N == 1) {
    return lanes;
  } else {
    return sum_lanes<E, N / 2>(fold_lanes<E, N>(lanes));
  }
}

template <int N>
SPARSEFIX_INLINE Vector<float, N> widen_halves(const Half* from) {
#if SPARSEFIX_VECTOR_BYTES >= 32
  if constexpr (N == 16) {
    return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
  } else if constexpr (N == 8) {
    return _mm256_cvtph_ps(read<__m128i>(from));
  } else {
    const __m128 wide = _mm_cvtph_ps(_mm_cvtsi64_si128(read<Word<2 * N>>(from)));
    return read<Vector<float, N>>(&wide);
  }
#else
  float wide[N];
  for (int k = 0; k < N; ++k) wide[k] = static_cast<float>(from[k]);
  return read<Vector<float, N>>(wide);
#endif
}

template <int N>
SPARSEFIX_INLINE void narrow_halves(Half* to, Vector<float, N> wide) {
#if SPARSEFIX_VECTOR_BYTES >= 32
  if constexpr (N == 16) {
    write(to, _mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (N == 8) {
    write(to, _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
  } else {
    __m128 padded{};
    write(&padded, wide);
    write(to, static_cast<Word<2 * N>>(_mm_cvtps_ph(padded, _MM_FROUND_TO_NEAREST_INT)[0]));
  }
#else
  float lanes[N];
  write(lanes, wide);
  for (int k = 0; k < N; ++k) to[k] = static_cast<Half>(lanes[k]);
#endif
}

// One element, in the type that it is summed in.
template <class T>
SPARSEFIX_INLINE Compute<T> factor(const T* value) {
  if constexpr (std::is_same_v<T, Half>) {
    return widen_halves<1>(value);
  } else {
    return convert<Compute<T>>(*value);
  }
}

// float, double, Half, and a lone BFloat16.
template <class T, int N, class = void>
struct Pack {
  using Lane = Compute<T>;
  static constexpr int kParts = 1;
  Vector<Lane, N> part[kParts];

  static SPARSEFIX_INLINE Pack load(const T* from) {
    if constexpr (N == 1) {
      return {{factor(from)}};
    } else if constexpr (std::is_same_v<T, Half>) {
      return {{widen_halves<N>(from)}};
    } else {
      return {{read<Vector<Lane, N>>(from)}};
    }
  }
  SPARSEFIX_INLINE void store(T* to) const {
    if constexpr (std::is_same_v<T, Half>) {
      narrow_halves<N>(to, part[0]);
    } else if constexpr (N == 1) {
      *to = convert<T>(part[0]);
    } else {
      write(to, part[0]);
    }
  }
  SPARSEFIX_INLINE void add_scaled(Lane scale, const T* from) {
    part[0] += scale * load(from).part[0];
  }
};

// A BFloat16 is the upper half of a float, so a shift and a mask widen the even and the odd
// elements where they lie.
template <int N>
struct Pack<BFloat16, N, std::enable_if_t<(N > 1)>> {
  using Lane = float;
  using Floats = Vector<float, N / 2>;
  using Words = Vector<uint32_t, N / 2>;
  static constexpr int kParts = 2;
  Floats part[kParts];

  static SPARSEFIX_INLINE Pack load(const BFloat16* from) {
    const auto pairs = read<Words>(from);
    return {{reinterpret<Floats>(pairs << 16), reinterpret<Floats>(pairs & 0xffff0000u)}};
  }
  // To nearest, ties to even, in the upper half.
  static SPARSEFIX_INLINE Words rounded(Floats value) {
    const auto bits = reinterpret<Words>(value);
    return value == value ? bits + 0x7fffu + (bits >> 16 & 1u) : Words{} + 0x7fc00000u;
  }
  SPARSEFIX_INLINE void store(BFloat16* to) const {
    write(to, rounded(part[0]) >> 16 | (rounded(part[1]) & 0xffff0000u));
  }
  SPARSEFIX_INLINE void add_scaled(float scale, const BFloat16* from) {
    const Pack x = load(from);
    part[0] += scale * x.part[0];
    part[1] += scale * x.part[1];
  }
};

// The multiples of the real and of the imaginary parts of the scales are summed apart.
template <class R, int N>
struct Pack<Complex<R>, N> {
  using Lane = R;
  static constexpr int kParts = 2;
  Vector<R, 2 * N> part[kParts];

  SPARSEFIX_INLINE void store(Complex<R>* to) const {
    Vector<R, 2 * N> turned;
    SPARSEFIX_UNROLL
    for (int k = 0; k < 2 * N; ++k) turned[k] = part[1][k ^ 1];
    Vector<R, 2 * N> signs;
    SPARSEFIX_UNROLL
    for (int k = 0; k < 2 * N; ++k) signs[k] = k % 2 == 0 ? -1 : 1;
    write(to, part[0] + signs * turned);
  }
  SPARSEFIX_INLINE void add_scaled(Complex<R> scale, const Complex<R>* from) {
    const auto x = read<Vector<R, 2 * N>>(from);
    part[0] += scale.re * x;
    part[1] += scale.im * x;
  }
};

// An OR of ANDs, on bytes that are 0 or 1.
template <int N>
struct Pack<bool, N> {
  using Lane = bool;
  using Bytes = std::conditional_t<(N > 8), Vector<uint8_t, N>, Word<N>>;
  static constexpr int kParts = 1;
  Bytes part[kParts];

  SPARSEFIX_INLINE void store(bool* to) const { write(to, part[0]); }
  SPARSEFIX_INLINE void add_scaled(bool scale, const bool* from) {
    if constexpr (N > 8) {
      part[0] |= read<Bytes>(from) & static_cast<uint8_t>(scale);
    } else {
      part[0] |= read<Bytes>(from) & -static_cast<uint64_t>(scale);
    }
  }
};

template <class T, int N>
SPARSEFIX_INLINE void add_pack(Pack<T, N>& sum, const Pack<T, N>& term) {
  SPARSEFIX_UNROLL
  for (int p = 0; p < sum.kParts; ++p) {
    if constexpr (std::is_same_v<T, bool>) {
      sum.part[p] |= term.part[p];
    } else {
      sum.part[p] += term.part[p];
    }
  }
}

// The most elements that a pack holds.
template <class T>
constexpr int kFullPack = kVectorBytes / (std::is_same_v<T, Half> ? sizeof(float) : sizeof(T));

}  // namespace
}  // namespace sparsefix
