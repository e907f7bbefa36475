// Stands in for CUB's exclusive sum, with its two-call protocol for scratch memory.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#define CUB_VERSION 300000

namespace cub {

// Answers a call that only asks for the size of the scratch. Otherwise overwrites the scratch.
inline bool only_asks(void* scratch, size_t& bytes, cudaStream_t stream) {
  constexpr size_t kNeeded = 1000;
  shim::expect_current(stream);
  if (scratch == nullptr) {
    bytes = kNeeded;
    return true;
  }
  shim::expect(bytes >= kNeeded, "CUB must get the scratch that it asks for");
  std::memset(scratch, 0xa5, bytes);
  return false;
}

struct DeviceScan {
  static cudaError_t ExclusiveSum(void* scratch, size_t& bytes, const int64_t* in, int64_t* out,
                                  int64_t count, cudaStream_t stream) {
    if (only_asks(scratch, bytes, stream)) return cudaSuccess;
    for (int64_t i = 0, total = 0; i < count; ++i) {
      const int64_t term = in[i];
      out[i] = total;
      total += term;
    }
    return cudaSuccess;
  }
};

}  // namespace cub
