// All contact with the CUDA runtime: the device guard, the current stream, memory and launches.
//
// Every array comes from torch's allocator and all work goes to the current stream, so an array may
// be released as soon as the last kernel that uses it has been queued.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "../csrc/common/operands.h"

namespace sparsefix::gpu {

inline constexpr int kWarpBits = 5;
inline constexpr int kWarp = 1 << kWarpBits;
inline constexpr int kBlock = 256;

inline void require_success(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that torch does not report the same error from an unrelated call
  fail("CUDA error: ", cudaGetErrorString(status));
}

// Makes a tensor's device current for as long as it lives.
class Device {
 public:
  explicit Device(const Tensor& like) : like_(like) {
    const int index = like.get_device_index();
    int processors;
    require_success(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, index));
    block_limit_ = int64_t{64} * processors;
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
    stream_ = static_cast<cudaStream_t>(stream);
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(index, &guard_));
  }
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device() { aoti_torch_delete_cuda_guard(guard_); }

  cudaStream_t stream() const { return stream_; }

  // The largest grid that is launched. It fills the device several times over.
  int64_t thread_limit() const { return block_limit_ * kBlock; }

  unsigned blocks_for(int64_t threads) const {
    return static_cast<unsigned>(std::min(ceil_div(threads, kBlock), block_limit_));
  }

  Tensor array(const Shape& shape, int32_t dtype) const { return empty(like_, shape, dtype); }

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

  // The source of a copy from the host may be released as soon as this returns.
  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) const {
    if (bytes > 0) require_success(cudaMemcpyAsync(to, from, bytes, kind, stream_));
  }

  // The only place where the host waits for the device.
  template <class T>
  std::vector<T> read(const T* from, int64_t count) const {
    std::vector<T> host(count);
    copy(host.data(), from, count * sizeof(T), cudaMemcpyDeviceToHost);
    require_success(cudaStreamSynchronize(stream_));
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
  device.copy(mutable_data<void>(out), data<void>(tensor), byte_size(tensor),
              cudaMemcpyDeviceToDevice);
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
