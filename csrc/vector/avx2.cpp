// The vector kernels for AVX2.
#ifdef __x86_64__
#include "kernels.h"

#define SPARSEFIX_VECTOR_BYTES 32
SPARSEFIX_BEGIN_TARGET(SPARSEFIX_AVX2)
#include "body.h"
SPARSEFIX_END_TARGET

const sparsefix::VectorKernels sparsefix::kAvx2Kernels = kKernels;
#endif
