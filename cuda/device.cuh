// All contact with the CUDA runtime: the device guard, the current stream, memory and launches.
//
// Every array comes from torch's allocator and all work goes to the current stream, so an array may
// be released as soon as the last kernel that uses it has been queued.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>
#include <cstring>

#include "../csrc/common/operands.h"

namespace sparsefix::gpu {

inline constexpr int kWarpBits = 5;
inline constexpr int kWarp = 1 << kWarpBits;
inline constexpr int kBlock = 256;

inline void require_success(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that an unrelated call does not report the same error
  require(status != cudaErrorMemoryAllocation, "out of memory: the CUDA runtime cannot allocate");
  fail("CUDA error: ", cudaGetErrorString(status));
}

// A device-side assertion that NDEBUG leaves in. No later kernel runs after a failure, but the
// other threads of this one may, so each must keep within bounds by itself.
__device__ inline void device_assert(bool condition, const char* claim) {
  if (!condition) __assert_fail(claim, "torchsparsefix", 0, "sparse kernel");
}

// A copy from the device to the host.
struct Transfer {
  void* to;
  const void* from;
  size_t bytes;
};

// Makes a tensor's device current for as long as it lives.
class Device {
 public:
  explicit Device(const Tensor& like);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device() { aoti_torch_delete_cuda_guard(guard_); }

  cudaStream_t stream() const { return stream_; }

  // The largest grid of a loop that strides. It fills the device several times over.
  int64_t thread_limit() const { return block_limit_ * kBlock; }

  unsigned blocks_for(int64_t threads) const {
    return static_cast<unsigned>(std::min(ceil_div(threads, kBlock), block_limit_));
  }

  Tensor array(const Shape& shape, int32_t dtype) const;

  Tensor positions(int64_t count) const { return array({count}, dtype_code<int64_t>()); }

  // An int32 array if that holds `largest`, and otherwise an int64 one.
  Tensor indices(int64_t count, int64_t largest) const {
    return array({count}, largest <= INT32_MAX ? dtype_code<int32_t>() : dtype_code<int64_t>());
  }

  template <class T>
  Tensor scratch(int64_t count) const {
    return array({count, static_cast<int64_t>(sizeof(T))}, dtype_code<uint8_t>());
  }

  void fill_bytes(void* to, int byte, size_t bytes) const {
    if (bytes > 0) require_success(cudaMemsetAsync(to, byte, bytes, stream_));
  }

  // Within the device. Nothing is copied from the host, which a CUDA graph could not replay.
  void copy(void* to, const void* from, size_t bytes) const {
    if (bytes == 0) return;
    require_success(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_));
  }

  // The only place where the host waits for the device. One wait serves all the transfers.
  void fetch(const std::vector<Transfer>& transfers) const;

  template <class T>
  std::vector<T> read(const T* from, int64_t count) const {
    std::vector<T> host(count);
    fetch({{host.data(), from, count * sizeof(T)}});
    return host;
  }

  template <class T>
  T read(const T* from) const {
    return read(from, 1)[0];
  }

  // Blocks have kBlock threads. An empty grid launches nothing.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), dim3 grid, Arguments... arguments) const {
    if (grid.x == 0 || grid.y == 0) return;
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(kBlock);
    config.stream = stream_;
    require_success(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  Tensor like_;
  int64_t block_limit_;
  cudaStream_t stream_;
  CUDAGuardHandle guard_;
};

inline int64_t byte_size(const Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

// A new array with the contents of a contiguous one.
inline Tensor copy_of(const Device& device, const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const Tensor out = device.array(Shape(sizes.begin(), sizes.end()), dtype_code(tensor));
  device.copy(mutable_data<void>(out), data<void>(tensor), byte_size(tensor));
  return out;
}

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * kBlock; }

template <class Body>
__global__ void __launch_bounds__(kBlock) for_each_kernel(int64_t count, Body body) {
  for (int64_t i = thread_number(); i < count; i += thread_count()) body(i);
}

// Runs body(i) on the device for each i below `count`, in no particular order.
template <class Body>
void for_each(const Device& device, int64_t count, Body body) {
  device.launch(for_each_kernel<Body>, dim3(device.blocks_for(count)), count, body);
}

}  // namespace sparsefix::gpu
