// The parts of device.cuh that keep state, and the probe that says whether a device is served.

#include <atomic>
#include <mutex>

#include "device.cuh"

namespace sparsefix::gpu {
namespace {

int processor_count(int device) {
  static std::atomic<int> known[INT8_MAX + 1];  // torch numbers devices with an int8
  std::atomic<int>& slot = known[device & INT8_MAX];
  int count = slot.load(std::memory_order_relaxed);
  if (count == 0) {
    require_success(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
    slot.store(count, std::memory_order_relaxed);
  }
  return count;
}

// Pinned host memory, borrowed from a pool that has a page for each thread that waits at one time.
class PinnedPage {
 public:
  static constexpr size_t kBytes = 4096;

  PinnedPage() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (spare_ == nullptr) {
      require_success(cudaHostAlloc(&page_, kBytes, cudaHostAllocPortable));
    } else {
      page_ = spare_;
      std::memcpy(&spare_, page_, sizeof spare_);
    }
  }
  PinnedPage(const PinnedPage&) = delete;
  PinnedPage& operator=(const PinnedPage&) = delete;
  ~PinnedPage() {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::memcpy(page_, &spare_, sizeof spare_);
    spare_ = page_;
  }

  // The first bytes link the spare pages, and no copy goes there.
  char* begin() const { return static_cast<char*>(page_) + sizeof spare_; }
  char* end() const { return static_cast<char*>(page_) + kBytes; }

 private:
  static inline std::mutex mutex_;
  static inline void* spare_ = nullptr;
  void* page_;
};

__global__ void probe_kernel(int) {}

// Loading a kernel is no work on a stream, so it may go on while a graph is being captured.
cudaError_t load_a_kernel() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  if (const cudaError_t status = cudaThreadExchangeStreamCaptureMode(&mode)) return status;
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

cudaError_t probe(int device) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count)) return status;
  // Unlike cudaSetDevice, torch's guard creates no context on the device that it returns to.
  CUDAGuardHandle guard;
  if (device < 0 || device >= count || aoti_torch_create_cuda_guard(device, &guard) != 0) {
    return cudaErrorInvalidDevice;
  }
  const cudaError_t status = load_a_kernel();
  aoti_torch_delete_cuda_guard(guard);
  return status;
}

}  // namespace

Device::Device(const Tensor& like) : like_(like) {
  const int index = like.get_device_index();
  block_limit_ = int64_t{64} * processor_count(index);
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  stream_ = static_cast<cudaStream_t>(stream);
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(index, &guard_));
}

Tensor Device::array(const Shape& shape, int32_t dtype) const {
  try {
    return empty(like_, shape, dtype);
  } catch (const std::runtime_error&) {
    // After a failed assertion every new allocation fails too, and not for lack of memory.
    if (cudaStreamQuery(stream_) == cudaErrorAssert) require_success(cudaErrorAssert);
    cudaGetLastError();
    throw;
  }
}

// What does not fit in the page goes straight to its place. That is only a whole array for an error
// message, or the edges of hundreds of slabs.
void Device::fetch(const std::vector<Transfer>& transfers) const {
  const PinnedPage page;
  std::vector<Transfer> staged;
  char* next = page.begin();
  for (const auto& [to, from, bytes] : transfers) {
    if (bytes == 0) continue;
    const bool fits = bytes <= static_cast<size_t>(page.end() - next);
    require_success(
        cudaMemcpyAsync(fits ? next : to, from, bytes, cudaMemcpyDeviceToHost, stream_));
    if (!fits) continue;
    staged.push_back({to, next, bytes});
    next += bytes;
  }
  require_success(cudaStreamSynchronize(stream_));
  for (const auto& [to, from, bytes] : staged) std::memcpy(to, from, bytes);
}

}  // namespace sparsefix::gpu

// 0 if this library has kernels that load on the device, and otherwise the cudaError_t. It launches
// nothing, waits for nothing and leaves no error behind.
extern "C" __attribute__((visibility("default"))) int sparsefix_cuda_probe(int device) {
  const cudaError_t status = sparsefix::gpu::probe(device);
  if (status != cudaSuccess) cudaGetLastError();
  return status;
}
