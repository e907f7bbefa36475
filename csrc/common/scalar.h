// The arithmetic of one element, shared by the CPU and CUDA kernels.
//
// Boolean add is OR and mul is AND. Integers wrap. Half-precision numbers compute in float.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define SPARSEFIX_SHARED __host__ __device__ inline
#else
#define SPARSEFIX_SHARED inline
#endif

namespace sparsefix {

using BFloat16 = torch::headeronly::BFloat16;
using Half = torch::headeronly::Half;

template <class R>
struct Complex {
  R re, im;
};

template <class T>
inline constexpr bool is_complex = false;
template <class R>
inline constexpr bool is_complex<Complex<R>> = true;
template <class T>
inline constexpr bool is_half = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;
template <class T>
inline constexpr bool is_real_float = std::is_floating_point_v<T> || is_half<T>;

// The type in which products and short sums of T are formed.
template <class T>
using Compute = std::conditional_t<is_half<T>, float, T>;

// The type in which long sums of T are formed.
template <class T>
using Wide = std::conditional_t<is_complex<T>, Complex<double>,
                                std::conditional_t<is_real_float<T>, double, T>>;

template <class To, class From>
SPARSEFIX_SHARED To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (is_complex<To>) {
    return {static_cast<decltype(To::re)>(x.re), static_cast<decltype(To::re)>(x.im)};
  } else if constexpr (is_half<To> || is_half<From>) {
    return static_cast<To>(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

// Unsigned and at least as wide as int, so that overflow is defined.
template <class T>
using Wrapping = std::conditional_t<(sizeof(T) > 4), uint64_t, uint32_t>;

template <class T>
SPARSEFIX_SHARED T add(T a, T b) {
  if constexpr (std::is_same_v<T, bool>) {
    return a | b;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
  } else if constexpr (is_complex<T>) {
    return {a.re + b.re, a.im + b.im};
  } else {
    return convert<T>(convert<Compute<T>>(a) + convert<Compute<T>>(b));
  }
}

template <class T>
SPARSEFIX_SHARED T mul(T a, T b) {
  if constexpr (std::is_same_v<T, bool>) {
    return a & b;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
  } else if constexpr (is_complex<T>) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  } else {
    return convert<T>(convert<Compute<T>>(a) * convert<Compute<T>>(b));
  }
}

// sum + a * b, formed in the type of the sum.
template <class Sum, class T>
SPARSEFIX_SHARED Sum add_product(Sum sum, T a, T b) {
  return add(sum, mul(convert<Sum>(a), convert<Sum>(b)));
}

// x + alpha * y. Only real floating-point types have an alpha other than 1.
template <class T>
SPARSEFIX_SHARED T add_scaled(T x, T y, double alpha) {
  if constexpr (is_real_float<T>) {
    using C = Compute<T>;
    return convert<T>(convert<C>(x) + static_cast<C>(alpha) * convert<C>(y));
  } else {
    return add(x, y);
  }
}

// Whether `term` replaces `best` in a maximum or minimum. The first NaN wins, as does the first of
// equal terms.
template <bool Minimum, class T>
SPARSEFIX_SHARED bool beats(T term, T best) {
  return (best == best) & !(Minimum ? term >= best : term <= best);
}

}  // namespace sparsefix
