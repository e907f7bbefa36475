// The loops of _spmm and _sddmm that are written in vectors. body.h is their one body, and
// portable.cpp, avx2.cpp and avx512.cpp each compile it for an instruction
// set.
//
// Everything that the body uses is included here, before those files switch the instruction set.
// So no function that the linker may share between files contains a wider instruction.
#pragma once

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../common/scalar.h"
#include "simd.h"

#define SPARSEFIX_PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define SPARSEFIX_BEGIN_TARGET(features) \
  SPARSEFIX_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SPARSEFIX_END_TARGET SPARSEFIX_PRAGMA(clang attribute pop)
#else
#define SPARSEFIX_BEGIN_TARGET(features) \
  SPARSEFIX_PRAGMA(GCC push_options) SPARSEFIX_PRAGMA(GCC target(features))
#define SPARSEFIX_END_TARGET SPARSEFIX_PRAGMA(GCC pop_options)
#endif

namespace sparsefix {

// out = matrix @ dense for a compressed matrix, with valid pointers.
template <class T, class I>
struct RowProduct {
  const I* pointers;
  const I* indices;
  const T* values;
  int64_t cols;
  int64_t checked;  // where the checked entries end
  const T* dense;
  int64_t stride, width;
  T* out;
  bool prefetch;  // the dense rows are unlikely to be in the cache
};

// out[k] = x[rows[k]] . y[cols[k]] over `width` elements, for k below `count`.
template <class T>
struct RowDots {
  const int64_t *rows, *cols;
  int64_t count;
  const T *x, *y;
  int64_t x_stride, y_stride, width;
  Compute<T>* out;  // with room for `count` rounded up to a multiple of four
  bool prefetch;
};

// For rows whose indices have been checked.
template <class T, class I>
struct ProductKernel {
  void (*multiply)(const RowProduct<T, I>&, int64_t first_row, int64_t last_row);
};

// For width 1. It checks the indices itself, and returns whether they are canonical.
template <class T, class I>
struct ColumnKernel {
  bool (*multiply)(const RowProduct<T, I>&, int64_t first_row, int64_t last_row);
};

template <class T>
struct DotKernel {
  void (*dot)(const RowDots<T>&);
};

template <class... Types>
struct ProductKernels : ProductKernel<Types, int32_t>..., ProductKernel<Types, int64_t>... {};

template <class... Types>
struct ColumnKernels : ColumnKernel<Types, int32_t>..., ColumnKernel<Types, int64_t>... {};

template <class... Types>
struct DotKernels : DotKernel<Types>... {};

struct VectorKernels {
  ProductKernels<float, double, BFloat16, Half, bool, Complex<float>, Complex<double>> products;
  ColumnKernels<float, double, BFloat16, Half> columns;
  DotKernels<float, double, BFloat16, Half> dots;
};

template <class T>
inline constexpr bool has_vector_product =
    std::is_base_of_v<ProductKernel<T, int32_t>, decltype(VectorKernels::products)>;

extern const VectorKernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

inline const VectorKernels& vector_kernels() {
#ifdef __x86_64__
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::avx512) return kAvx512Kernels;
  if (set == InstructionSet::avx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

}  // namespace sparsefix
