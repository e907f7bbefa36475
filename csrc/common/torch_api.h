// All contact with PyTorch that the CPU and CUDA libraries share. Stable ABI only.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "scalar.h"

namespace sparsefix {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

template <class... Pieces>
[[noreturn]] __attribute__((noinline, cold)) void fail(Pieces... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw std::runtime_error(message.str());
}

template <class... Pieces>
void require(bool condition, Pieces... pieces) {
  if (!condition) fail(pieces...);
}

template <class T>
const T* data(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T* mutable_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

inline int32_t dtype_code(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

template <class T>
int32_t dtype_code() {
  if constexpr (std::is_same_v<T, bool>) return aoti_torch_dtype_bool();
  if constexpr (std::is_same_v<T, uint8_t>) return aoti_torch_dtype_uint8();
  if constexpr (std::is_same_v<T, int8_t>) return aoti_torch_dtype_int8();
  if constexpr (std::is_same_v<T, int16_t>) return aoti_torch_dtype_int16();
  if constexpr (std::is_same_v<T, int32_t>) return aoti_torch_dtype_int32();
  if constexpr (std::is_same_v<T, int64_t>) return aoti_torch_dtype_int64();
  if constexpr (std::is_same_v<T, Half>) return aoti_torch_dtype_float16();
  if constexpr (std::is_same_v<T, BFloat16>) return aoti_torch_dtype_bfloat16();
  if constexpr (std::is_same_v<T, float>) return aoti_torch_dtype_float32();
  if constexpr (std::is_same_v<T, double>) return aoti_torch_dtype_float64();
  if constexpr (std::is_same_v<T, Complex<float>>) return aoti_torch_dtype_complex64();
  if constexpr (std::is_same_v<T, Complex<double>>) return aoti_torch_dtype_complex128();
}

template <class T>
bool holds(const Tensor& tensor) {
  return dtype_code(tensor) == dtype_code<T>();
}

inline int32_t device_code(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &code));
  return code;
}

inline bool same_device(const Tensor& a, const Tensor& b) {
  return device_code(a) == device_code(b) && a.get_device_index() == b.get_device_index();
}

// A contiguous, uninitialised tensor from torch's allocator, on the device of `like`.
inline Tensor empty(const Tensor& like, const int64_t* sizes, size_t dims, int32_t dtype) {
  int64_t few[8] = {};
  Shape many(dims > std::size(few) ? dims : 0);
  int64_t* const strides = many.empty() ? few : many.data();
  int64_t step = 1;
  for (size_t dim = dims; dim-- > 0;) {
    strides[dim] = step;
    require(!__builtin_mul_overflow(step, sizes[dim] > 1 ? sizes[dim] : 1, &step),
            "the result has too many elements to fit in memory");
  }
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(dims, sizes, strides, dtype, device_code(like),
                               like.get_device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    fail("out of memory: cannot allocate ", step, " elements of ",
         aoti_torch_dtype_element_size(dtype), " bytes");
  }
  return Tensor(handle);
}

inline Tensor empty(const Tensor& like, const Shape& shape, int32_t dtype) {
  return empty(like, shape.data(), shape.size(), dtype);
}

// The tensor itself, or a contiguous copy. `empty` allocates it, and so names a lack of memory.
inline Tensor packed(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  const auto sizes = tensor.sizes();
  Tensor copy = empty(tensor, sizes.data(), sizes.size(), dtype_code(tensor));
  return torch::stable::copy_(copy, tensor);
}

template <class... Types, class F>
void dispatch_over(const Tensor& tensor, F&& body) {
  const int32_t code = dtype_code(tensor);
  const bool found = ((code == dtype_code<Types>() && (body(Types{}), true)) || ...);
  require(found, "this dtype is not supported (code ", code, ")");
}

// Calls body(T{}) with the tensor's element type.
template <class F>
void dispatch_value(const Tensor& tensor, F&& body) {
  dispatch_over<float, double, BFloat16, Half, bool, int64_t, int32_t, int16_t, int8_t, uint8_t,
                Complex<float>, Complex<double>>(tensor, body);
}

template <class F>
void dispatch_index(const Tensor& tensor, F&& body) {
  dispatch_over<int64_t, int32_t>(tensor, body);
}

}  // namespace sparsefix
