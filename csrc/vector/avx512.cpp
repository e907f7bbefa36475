// The vector kernels for AVX-512.
#ifdef __x86_64__
#include "kernels.h"

#define SPARSEFIX_VECTOR_BYTES 64
SPARSEFIX_BEGIN_TARGET(SPARSEFIX_AVX512)
#include "body.h"
SPARSEFIX_END_TARGET

const sparsefix::VectorKernels sparsefix::kAvx512Kernels = kKernels;
#endif
