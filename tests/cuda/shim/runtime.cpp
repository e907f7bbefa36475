// The stream, the device guard and the copies. A copy to the host arrives only at the next
// synchronisation, so code that reads it too early sees the wrong bytes.

#include <cuda_runtime.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

struct EmulatedStream {
  int guards = 0;
  std::vector<std::pair<void*, std::vector<char>>> in_flight;
};

namespace {

thread_local EmulatedStream current;
std::atomic<int64_t> synchronisations{0};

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

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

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
}
