// The vector kernels for the baseline of any processor: SSE2 on x86-64, NEON on aarch64.
#include "vector_kernels.h"

#define SPARSEFIX_VECTOR_BYTES 16
#include "vector_body.h"

const sparsefix::VectorKernels sparsefix::kPortableKernels = kKernels;
