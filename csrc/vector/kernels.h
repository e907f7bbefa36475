// The loops that are written in vectors. body.h is their one body, and portable.cpp, avx2.cpp and
// avx512.cpp each compile it for an instruction set.
//
// Everything that the body uses is included here, before those files switch the instruction set.
// So no function that the linker may share between files contains a wider instruction.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../common/scalar.h"
#include "plan.h"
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
  Compute<T>* out;  // with room for `count` rounded up to a multiple of kSlack
  bool prefetch;
};

// out = blocks @ dense, for `count` blocks that lie side by side at the block columns `indices`.
template <class T>
struct BlockRow {
  const int64_t* indices;
  int64_t count;
  const T* values;
  int64_t height, breadth;  // of a block
  const T* dense;
  int64_t stride, width;  // a single column has the stride 1
  T* out;
};

// to[c][r] = from[r][c], plus addends[r] if there are any. Without them it only moves bits.
template <class T>
struct Transposition {
  const T* from;
  int64_t from_stride, rows, cols;
  T* to;
  int64_t to_stride;
  const T* addends;
};

// The elements past its end that an array of RowTerms must have room for.
inline constexpr int64_t kSlack = 16;

// The bytes in a line of marks.
inline constexpr int64_t kMarkLine = 64;

// A number for each entry of some rows, from the entry pointers[0] on.
template <class T, class I>
struct RowTerms {
  const I* pointers;
  int64_t rows;
  T* terms;
  T *spare, *per_row;  // scratch, as long as the terms and as the rows
};

// In a masked softmax, a row of nothing but minus infinity gives zeros.
enum class Softmax { plain, log, masked };

// Every kernel takes indices that have been checked.
template <class T, class I>
struct ProductKernel {
  void (*multiply)(const RowProduct<T, I>&, int64_t first_row, int64_t last_row);
};

// For width 1. `scatter` adds the product of the rows' transpose to `sums`.
template <class T, class I>
struct ColumnKernel {
  void (*multiply)(const RowProduct<T, I>&, int64_t first_row, int64_t last_row);
  void (*scatter)(const RowProduct<T, I>&, int64_t first_row, int64_t last_row, double* sums);
};

// Also sets dots[e] to the product of entry e's dense row and its own row of `others`. A dense row
// is 1, 2, 4 or 8 vectors.
template <class T, class I>
struct GradientKernel {
  void (*multiply)(const RowProduct<T, I>&, int64_t first_row, int64_t last_row, const T* others,
                   int64_t stride, T* dots);
};

inline constexpr int64_t kPanelRows = 128, kPanelLines = 4;

// For up to kPanelRows rows, and a packed dense factor whose rows are 2 to kPanelLines whole cache
// lines. It takes `panel` of those rows at a time.
template <class T, class I>
struct PanelKernel {
  void (*multiply)(const RowProduct<T, I>&, int64_t rows, int64_t panel);
};

// Both replace the terms. `gradient` takes those to be the gradient of the softmax `weights`.
template <class T, class I>
struct SoftmaxKernel {
  void (*softmax)(const RowTerms<T, I>&, Softmax);
  void (*gradient)(const RowTerms<T, I>&, const T* weights);
};

template <class T>
struct DotKernel {
  void (*dot)(const RowDots<T>&);
};

// For one chunk of a plan, and a column of adjacent elements.
template <class T>
struct PlannedKernel {
  void (*multiply)(const RowProduct<T, int32_t>&, const PlannedChunk&, const uint16_t* stream);
};

template <class T>
struct TileKernel {
  void (*multiply)(const BlockRow<T>&);
  void (*transpose)(const Transposition<T>&);
};

template <template <class, class> class Kernel, class... Types>
struct ByTypeAndIndex : Kernel<Types, int32_t>..., Kernel<Types, int64_t>... {};

template <template <class> class Kernel, class... Types>
struct ByType : Kernel<Types>... {};

struct VectorKernels {
  ByTypeAndIndex<ProductKernel, float, double, BFloat16, Half, bool, Complex<float>,
                 Complex<double>>
      products;
  ByTypeAndIndex<ColumnKernel, float, double, BFloat16, Half> columns;
  ByTypeAndIndex<PanelKernel, float, double> panels;
  ByTypeAndIndex<SoftmaxKernel, float, double> softmaxes;
  ByType<DotKernel, float, double, BFloat16, Half> dots;
  ByType<TileKernel, float, double> tiles;
  ByType<PlannedKernel, float, double> planned;
  ByTypeAndIndex<GradientKernel, float, double> gradients;
  int64_t vector_bytes;
  // Clears those `lines` of `marks`, and lists the bytes in them that were 1. It returns their
  // number. `out` must have room for kSlack more.
  int64_t (*take_marks)(uint8_t* marks, const uint32_t* lines, int64_t count, uint32_t* out);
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
