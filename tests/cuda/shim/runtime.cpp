// The stream, the device guard and the copies. A copy to the host arrives only at the next
// synchronisation, so code that reads it too early sees the wrong bytes.

#include <cuda_runtime.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

struct EmulatedStream {
  int guards = 0;
  std::vector<std::pair<void*, std::vector<char>>> in_flight;
};

namespace {

thread_local EmulatedStream current;
thread_local std::string assertion;
std::atomic<int64_t> synchronisations{0}, launches{0}, pageable_copies{0};

std::mutex pinning;
std::vector<std::pair<const char*, const char*>> pinned;

bool is_pinned(const void* memory, size_t bytes) {
  const std::lock_guard<std::mutex> lock(pinning);
  const char* first = static_cast<const char*>(memory);
  for (const auto& [begin, end] : pinned) {
    if (first >= begin && first + bytes <= end) return true;
  }
  return false;
}

}  // namespace

void shim::expect(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "CUDA shim: %s\n", rule);
  std::abort();
}

void shim::expect_current(cudaStream_t stream) {
  expect(stream == &current, "work must go to the current stream");
  expect(current.guards > 0, "work must run under a device guard");
}

cudaError_t shim::launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  expect_current(config.stream);
  ++launches;
  const char* claim = run_grid(config.gridDim, config.blockDim, thread);
  if (claim == nullptr) return cudaSuccess;
  assertion = std::string("device-side assert triggered: ") + claim;
  return cudaErrorAssert;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorAssert ? assertion.c_str() : "invalid argument";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  const std::lock_guard<std::mutex> lock(pinning);
  char* first = new char[bytes];
  pinned.emplace_back(first, first + bytes);
  *memory = first;
  return cudaSuccess;
}

// With one processor, inputs of a few thousand elements reach the grid-stride loops.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  shim::expect_current(stream);
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  shim::expect_current(stream);
  if (kind == cudaMemcpyDeviceToHost) {
    const char* first = static_cast<const char*>(from);
    stream->in_flight.emplace_back(to, std::vector<char>(first, first + bytes));
    std::memset(to, 0xa5, bytes);
    pageable_copies += !is_pinned(to, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  shim::expect_current(stream);
  for (const auto& [to, bytes] : stream->in_flight) std::memcpy(to, bytes.data(), bytes.size());
  stream->in_flight.clear();
  ++synchronisations;
  return cudaSuccess;
}

extern "C" {

AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = &current;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_create_cuda_guard(int32_t, CUDAGuardHandle* guard) {
  ++current.guards;
  *guard = nullptr;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_delete_cuda_guard(CUDAGuardHandle) {
  --current.guards;
  return AOTI_TORCH_SUCCESS;
}

__attribute__((visibility("default"))) int64_t shim_synchronisations() { return synchronisations; }
__attribute__((visibility("default"))) int64_t shim_launches() { return launches; }
__attribute__((visibility("default"))) int64_t shim_pageable_copies() { return pageable_copies; }
}
