// Stands in for the CUDA runtime, so that the host compiler builds the files of cuda/ as they are.
// The primitives then serve CPU tensors. This checks the kernels' logic and is not a GPU.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstddef>
#include <functional>
#include <tuple>
#include <type_traits>

#undef STABLE_TORCH_LIBRARY_IMPL
#define STABLE_TORCH_LIBRARY_IMPL(space, key, m) _STABLE_TORCH_LIBRARY_IMPL(space, CPU, m, __LINE__)

#define __global__
#define __device__
#define __launch_bounds__(threads)
// Blocks run one at a time, and the section is overwritten before each.
#define __shared__ static __attribute__((section("shared_memory")))

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 gridDim, blockDim, blockIdx, threadIdx;

unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance);
void __syncthreads();

// Threads change only at shuffles and barriers, so plain arithmetic is atomic.
inline void atomicAdd(unsigned long long* target, unsigned long long value) { *target += value; }
inline void atomicMax(unsigned long long* target, unsigned long long value) {
  if (value > *target) *target = value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct EmulatedStream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);

namespace shim {

// Ends the process unless `condition` holds.
void expect(bool condition, const char* rule);

// Work must go to torch's current stream, under a device guard.
void expect_current(cudaStream_t stream);

void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);

}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copy_constructible_v<Parameters> && ...),
                "a kernel's arguments reach the device as bytes");
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's arguments are limited to 4 KiB");
  shim::expect_current(config->stream);
  shim::run_grid(config->gridDim, config->blockDim, [&] { kernel(arguments...); });
  return cudaSuccess;
}
