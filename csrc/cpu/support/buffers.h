// Memory for results and scratch. Large blocks ask for huge pages, because the page faults of a
// fresh block can cost more than the arithmetic that fills it.
#pragma once

#include <cstdlib>
#include <memory>

#include "../../common/torch_api.h"

namespace sparsefix {

// A Shape, or a list in braces that takes no allocation.
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// A contiguous, uninitialised CPU tensor.
Tensor new_tensor(const Tensor& like, Sizes shape, int32_t dtype);

inline Tensor new_tensor(const Tensor& like, Sizes shape) {
  return new_tensor(like, shape, dtype_code(like));
}

// One for `count` entries of the shape and dtype of those of `values`.
Tensor new_values(const Tensor& values, int64_t count);

// Another tensor on the same memory, from the same element on. Autograd does not know it as a view.
Tensor restrided(const Tensor& tensor, Sizes shape, Sizes strides);

// Throws if `count` items of `size` bytes are more than the machine's memory and swap.
void require_room(int64_t count, int64_t size);

// For std::free. Throws if there is no room.
void* allocate(int64_t count, size_t size);

// Uninitialised scratch.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) : items_(static_cast<T*>(allocate(count, sizeof(T)))) {}

  T* get() const { return items_.get(); }
  T& operator[](int64_t at) const { return items_.get()[at]; }

 private:
  struct Free {
    void operator()(T* items) const { std::free(items); }
  };
  std::unique_ptr<T, Free> items_;
};

template <class T>
Buffer<T> zeros(int64_t count) {
  Buffer<T> buffer(count);
  std::fill_n(buffer.get(), count, T{});
  return buffer;
}

inline bool holds_real_float(const Tensor& tensor) {
  return holds<float>(tensor) || holds<double>(tensor) || holds<BFloat16>(tensor) ||
         holds<Half>(tensor);
}

inline int64_t element_bytes(const Tensor& tensor) {
  return static_cast<int64_t>(aoti_torch_dtype_element_size(dtype_code(tensor)));
}

// Calls body(T{}) with some type of the size of the tensor's elements, for code that only moves
// them.
template <class F>
void dispatch_size(const Tensor& tensor, F&& body) {
  switch (element_bytes(tensor)) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    case 8:
      return body(uint64_t{});
    default:
      return body(Complex<uint64_t>{});
  }
}

}  // namespace sparsefix
