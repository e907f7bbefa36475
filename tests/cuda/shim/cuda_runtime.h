// Stands in for the CUDA runtime, so that the host compiler builds the files of cuda/ as they are.
// The primitives then serve CPU tensors. This checks the kernels' logic and is not a GPU.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cassert>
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
#define __assert_fail(claim, file, line, function) shim::trap(claim)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 gridDim, blockDim, blockIdx, threadIdx;

unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance);
unsigned __shfl_sync(unsigned mask, unsigned value, int source);
void __syncthreads();

// Threads change only at shuffles and barriers, so plain arithmetic is atomic.
inline void atomicAdd(unsigned long long* target, unsigned long long value) { *target += value; }
inline void atomicMax(unsigned long long* target, unsigned long long value) {
  if (value > *target) *target = value;
}

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidDevice = 101,
  cudaErrorAssert = 710,
};
// There is no copy from the host, since a CUDA graph could not replay one.
enum cudaMemcpyKind { cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
inline constexpr unsigned cudaHostAllocPortable = 1;
struct cudaFuncAttributes {};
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
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags);
cudaError_t cudaGetDeviceCount(int* count);
inline cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

namespace shim {

// Ends the process unless `condition` holds.
void expect(bool condition, const char* rule);

// Work must go to torch's current stream, under a device guard.
void expect_current(cudaStream_t stream);

// Returns the claim of a failed assertion, or null.
const char* run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);

// Ends the calling thread of a grid. The others run on, as they may on a GPU.
void trap(const char* claim);

// Unlike a GPU, the shim reports a failed assertion at once, and stays usable.
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copy_constructible_v<Parameters> && ...),
                "a kernel's arguments reach the device as bytes");
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's arguments are limited to 4 KiB");
  return shim::launch(*config, [&] { kernel(arguments...); });
}
