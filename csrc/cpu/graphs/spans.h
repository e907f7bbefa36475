// A dense row as equal spans, one for each head, walked a vector at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace sparsefix {

// Reads as many elements as `like` has, which is a vector or a single number.
template <class Lanes, class T>
Lanes load(Lanes like, const T* from) {
  std::memcpy(&like, from, sizeof like);
  return like;
}

template <class Lanes, class T>
void store(T* to, Lanes lanes) {
  std::memcpy(to, &lanes, sizeof lanes);
}

// Calls body(width), with 1, 2, 4 and 8 as constants.
template <int64_t Known = 8, class F>
void with_width(int64_t width, F body) {
  if constexpr (Known == 0) {
    body(width);
  } else if (width == Known) {
    body(std::integral_constant<int64_t, Known>{});
  } else {
    with_width<Known / 2>(width, body);
  }
}

template <class T>
T short_dot(const T* x, const T* y, int64_t count) {
  T sum = 0;
  for (int64_t k = 0; k < count; ++k) sum += x[k] * y[k];
  return sum;
}

// A constant length takes one product of vectors, and then adds halves.
template <class T, int64_t Count, class = std::enable_if_t<(Count > 2)>>
T short_dot(const T* x, const T* y, std::integral_constant<int64_t, Count>) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  Four sums = load(Four{}, x) * load(Four{}, y);
  if constexpr (Count == 8) sums += load(Four{}, x + 4) * load(Four{}, y + 4);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

struct Spans {
  int64_t heads, span;

  int64_t width() const { return heads * span; }

  // Covers a row with calls body(first column, x, y). `x` and `y` are vectors or single numbers,
  // and hold the elements of `a` and `b` for the heads of the columns from the first on.
  template <class T, class F>
  void for_each(const T* a, const T* b, F body) const {
    typedef T Lanes __attribute__((vector_size(32)));
    constexpr int64_t kLanes = sizeof(Lanes) / sizeof(T);
    int64_t c = 0;
    if (span == 1) {
      for (; c + kLanes <= heads; c += kLanes) body(c, load(Lanes{}, a + c), load(Lanes{}, b + c));
      for (; c < heads; ++c) body(c, a[c], b[c]);
      return;
    }
    for (int64_t head = 0, end = span; head < heads; ++head, end += span) {
      const T x = a[head], y = b[head];
      for (; c + kLanes <= end; c += kLanes) body(c, x - Lanes{}, y - Lanes{});  // broadcasts
      for (; c < end; ++c) body(c, x, y);
    }
  }

  // Fetches the start of a dense row, and of an entry's values.
  template <class T>
  void prefetch(const T* dense, int64_t row, const T* values, int64_t entry) const {
    for (int64_t c = 0; c < std::min<int64_t>(width(), 128); c += 64 / sizeof(T)) {
      __builtin_prefetch(dense + row * width() + c);
    }
    __builtin_prefetch(values + entry * heads);
  }
};

}  // namespace sparsefix
