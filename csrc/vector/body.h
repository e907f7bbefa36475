// The vector kernels, for vectors of SPARSEFIX_VECTOR_BYTES. Every name here is local to the file
// that includes it. See kernels.h.
#pragma once

#include "sddmm.h"
#include "spmm.h"
#include "spmv.h"

namespace sparsefix {
namespace {

template <class... Types>
constexpr ProductKernels<Types...> compiled(ProductKernels<Types...>) {
  return {{multiply_rows<Types, int32_t>}..., {multiply_rows<Types, int64_t>}...};
}

template <class... Types>
constexpr ColumnKernels<Types...> compiled(ColumnKernels<Types...>) {
  return {{multiply_column<Types, int32_t>}..., {multiply_column<Types, int64_t>}...};
}

template <class... Types>
constexpr DotKernels<Types...> compiled(DotKernels<Types...>) {
  return {{dot_rows<Types>}...};
}

constexpr VectorKernels kKernels{compiled(VectorKernels{}.products),
                                 compiled(VectorKernels{}.columns), compiled(VectorKernels{}.dots)};

}  // namespace
}  // namespace sparsefix
