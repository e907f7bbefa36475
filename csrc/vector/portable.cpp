// The vector kernels for the baseline of any processor: SSE2 on x86-64, NEON on aarch64.
#include "kernels.h"

#define SPARSEFIX_VECTOR_BYTES 16
#include "body.h"

const sparsefix::VectorKernels sparsefix::kPortableKernels = kKernels;
