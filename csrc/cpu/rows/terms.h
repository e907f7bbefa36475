// Turns values of any dtype into 64-bit terms, so that one loop over rows serves them all.
#pragma once

#include <cmath>

#include "rows.h"

namespace sparsefix::rows {

inline constexpr uint64_t kSign = uint64_t{1} << 63, kInfinity = uint64_t{0x7ff} << 52;

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// A key that grows with x, or with -x if `flip` is all ones. NaN has the largest.
template <class T>
uint64_t key_of(T x, uint64_t flip) {
  if constexpr (std::is_floating_point_v<T>) {
    const uint64_t bits = same_bits<uint64_t>(static_cast<double>(x)), size = bits & ~kSign;
    const uint64_t negative = static_cast<int64_t>(bits ^ flip) >> 63;
    return size > kInfinity ? ~uint64_t{0} : ((size ^ negative) - negative) ^ kSign;
  } else {
    return static_cast<uint64_t>(x) ^ flip ^ kSign;
  }
}

template <class T>
T value_of(uint64_t key, uint64_t flip) {
  if constexpr (std::is_floating_point_v<T>) {
    const uint64_t number = key ^ kSign, size = number & kSign ? -number : number;
    return static_cast<T>(same_bits<double>(size | (size ? (number ^ flip) & kSign : 0)));
  } else {
    return static_cast<T>(key ^ flip ^ kSign);
  }
}

// The terms of a matrix's values. A sum of floating-point values has the bits of doubles.
struct Terms {
  void load(int64_t begin, int64_t count, uint64_t* out) const {
    loader(values, reduction, begin, count, out);
  }

  const void* values;
  int64_t bytes, reduction;
  void (*loader)(const void*, int64_t, int64_t, int64_t, uint64_t*);
};

template <class T>
void load_terms(const void* values, int64_t reduction, int64_t begin, int64_t count,
                uint64_t* out) {
  vectorized([=, from = static_cast<const T*>(values) + begin] {
    const auto each = [=](auto term) {
      uint64_t* __restrict to = out;
      for (int64_t k = 0; k < count; ++k) to[k] = same_bits<uint64_t>(term(from[k]));
    };
    if (reduction == kEntries) return each([](T) { return uint64_t{1}; });
    if (reduction == kNonzeros) return each([](T x) { return uint64_t{x != 0}; });
    if (reduction >= kMaximum) {
      return each([flip = -uint64_t{reduction == kMinimum}](T x) { return key_of(x, flip); });
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (reduction == kSquares) return each([](double x) { return x * x; });
      if (reduction == kMagnitudes) return each([](double x) { return std::fabs(x); });
      each([](double x) { return x; });
    } else {
      each([](T x) { return static_cast<int64_t>(x); });
    }
  });
}

// `values` is contiguous, and outlives the result.
inline Terms terms_of(const Tensor& values, int64_t reduction) {
  Terms terms{values.const_data_ptr(), element_bytes(values), reduction, load_terms<uint8_t>};
  if (!holds<bool>(values)) {
    dispatch_over<float, double, int64_t>(
        values, [&](auto tag) { terms.loader = load_terms<decltype(tag)>; });
  }
  return terms;
}

}  // namespace sparsefix::rows
