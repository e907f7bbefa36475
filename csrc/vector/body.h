// The vector kernels, for vectors of SPARSEFIX_VECTOR_BYTES. Every name here is local to the file
// that includes it. See kernels.h.
#pragma once

#include "blocks.h"
#include "gradients.h"
#include "marks.h"
#include "panels.h"
#include "planned.h"
#include "sddmm.h"
#include "softmax.h"
#include "spmm.h"
#include "spmv.h"
#include "transpose.h"

namespace sparsefix {
namespace {

template <class T, class I>
constexpr ProductKernel<T, I> compiled(ProductKernel<T, I>) {
  return {multiply_rows<T, I>};
}

template <class T, class I>
constexpr ColumnKernel<T, I> compiled(ColumnKernel<T, I>) {
  return {multiply_column<T, I>, scatter_column<T, I>};
}

template <class T, class I>
constexpr PanelKernel<T, I> compiled(PanelKernel<T, I>) {
  return {multiply_in_panels<T, I>};
}

template <class T, class I>
constexpr SoftmaxKernel<T, I> compiled(SoftmaxKernel<T, I>) {
  return {softmax_rows<T, I>, softmax_gradient<T, I>};
}

template <class T, class I>
constexpr GradientKernel<T, I> compiled(GradientKernel<T, I>) {
  return {multiply_with_dots<T, I>};
}

template <class T>
constexpr DotKernel<T> compiled(DotKernel<T>) {
  return {dot_rows<T>};
}

template <class T>
constexpr PlannedKernel<T> compiled(PlannedKernel<T>) {
  return {multiply_planned<T>};
}

template <class T>
constexpr TileKernel<T> compiled(TileKernel<T>) {
  return {multiply_blocks<T>, transpose_tile<T>};
}

template <template <class, class> class Kernel, class... Types>
constexpr ByTypeAndIndex<Kernel, Types...> compiled(ByTypeAndIndex<Kernel, Types...>) {
  return {compiled(Kernel<Types, int32_t>{})..., compiled(Kernel<Types, int64_t>{})...};
}

template <template <class> class Kernel, class... Types>
constexpr ByType<Kernel, Types...> compiled(ByType<Kernel, Types...>) {
  return {compiled(Kernel<Types>{})...};
}

constexpr VectorKernels kNone{};
constexpr VectorKernels kKernels{compiled(kNone.products),
                                 compiled(kNone.columns),
                                 compiled(kNone.panels),
                                 compiled(kNone.softmaxes),
                                 compiled(kNone.dots),
                                 compiled(kNone.tiles),
                                 compiled(kNone.planned),
                                 compiled(kNone.gradients),
                                 kVectorBytes,
                                 take_marks};

}  // namespace
}  // namespace sparsefix
