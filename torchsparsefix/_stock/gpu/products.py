"""The products that a GPU leaves to stock, which takes them from cuSPARSE and Triton."""

from typing import Any

import torch
from torch import Tensor

from ..._layouts.parts import BSC, BSR, COO, CSC, CSR, HALVES, INT32_MAX, SPARSE
from ..._layouts.tensors import compressed_arrays
from ..._primitives.backends import has_gpu_routes, lacks_cpu_library
from ..._primitives.vendor import BLAS_DTYPES, has_half_products
from ..._torch.arrays import entry_count, new_compressed, unmarked_view
from ..._torch.state import is_autocasting, is_tracked
from ..table import serves
from .kernels import stock_kernel
from .storage import fits_int32, is_dense, is_packed_matrix, packed_values

_SOURCE = "cuda/SparseBlasImpl.cpp, cuda/SparseCUDATensorMath.cu"

# Stock's COO products use an algorithm that launches one block for every 16 dense columns, along an
# axis that holds 65,535. Past that, cuSPARSE before CUDA 13.2 may silently give zeros.
_MAX_COO_COLUMNS = 65_535 * 16


def _is_played_by_cpu(a: Tensor) -> bool:
    """Return True if stock's CPU kernels, which lack some products, stand in for its CUDA ones."""
    return a.is_cpu and has_gpu_routes(a)


def _has_kernel(a: Tensor, dense: Tensor, columns: int) -> bool:
    """Return True if stock multiplies the sparse matrix `a` and a dense factor of this width."""
    dtype, count = a.dtype, entry_count(a)
    if dense.dtype is not dtype or not is_dense(dense) or a.dim() != 2:
        return False
    if not (count and columns):  # stock's shortcuts for these keep NaN with ``beta=0``
        return False
    values, layout = packed_values(a), a.layout
    if values is None:
        return False
    if layout is COO:
        is_served = dtype in BLAS_DTYPES and columns <= _MAX_COO_COLUMNS
        return is_served and values.dim() == 1 and fits_int32(a)
    if layout is CSR or layout is CSC:
        is_served = dtype in BLAS_DTYPES or (dtype in HALVES and has_half_products(values))
        return is_served and values.dim() == 1 and count <= a.numel()
    is_served = dtype in BLAS_DTYPES or (dtype in HALVES and not _is_played_by_cpu(a))
    is_square = values.dim() == 3 and values.size(1) == values.size(2) > 1
    return is_served and is_square and fits_int32(a)


def _sparse_dense(a: Tensor, b: Tensor, on_the_right: tuple[Any, ...]) -> bool:
    """Return True for ``a @ b`` with one sparse matrix, of these layouts if it is `b`."""
    left, right = a.shape, b.shape
    if len(left) != 2 or len(right) != 2 or left[1] != right[0]:
        return False
    layout = a.layout
    if layout in SPARSE:
        return layout is not BSC and _has_kernel(a, b, right[1])
    return b.layout in on_the_right and _has_kernel(b, a, left[0])


def _sparse_sparse(a: Tensor, b: Tensor, right_layouts: tuple[Any, ...]) -> bool:
    """Return True for two COO matrices, or for CSR or CSC times one of `right_layouts`."""
    layouts = (COO,) if a.layout is COO else right_layouts if a.layout in (CSR, CSC) else ()
    return (
        b.layout in layouts
        and not lacks_cpu_library(a)  # MKL leaves the columns unsorted
        and a.dtype is b.dtype
        and a.dtype in BLAS_DTYPES
        and all(is_packed_matrix(x) and 0 < entry_count(x) <= x.numel() for x in (a, b))
        and a.size(1) == b.size(0)
        and fits_int32(a)
        and fits_int32(b)
    )


def _writes(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Return True if stock writes ``a @ b`` into `out`, which it does not resize."""
    is_ready = is_dense(out) and out.is_contiguous() and out.dtype is b.dtype and out is not b
    return is_ready and a.layout in (COO, CSR) and out.shape == (a.size(0), *b.shape[1:])


def _adds(c: Tensor, a: Tensor, b: Tensor, out: Tensor | None, scalars: dict[str, Any]) -> bool:
    """Return True if stock adds `c` to a product that it has."""
    if not is_dense(c) or c.dtype is not a.dtype or scalars.get("alpha", 1) == 0:
        return False
    return out is None or _writes(out, a, b)


_ADDMM, _ADDMV = stock_kernel("addmm.out"), stock_kernel("addmv.out")


def _product(a: Tensor, b: Tensor, *, out: None = None) -> Tensor:
    """Multiply a COO or CSR matrix and a dense matrix or vector, as stock's `mm` and `mv` do."""
    is_vector = b.dim() == 1
    if is_vector and a.layout is COO:
        return unmarked_view(_product(a, b.unsqueeze(1)), (-1,))  # type: ignore[no-any-return]
    result = b.new_zeros(a.size(0)) if is_vector else b.new_zeros(a.size(0), b.size(1))
    return (_ADDMV if is_vector else _ADDMM)(a, result, a, b, beta=0, alpha=1, out=result)


_PRODUCTS, _WITH_A_VECTOR = "Products of floating-point matrices", "Such a matrix times a vector"


@serves("mm", _PRODUCTS, _SOURCE, gpu_only=True, through=_product)
def _mm_by_rows(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    return out is None and (a.layout is CSR or a.layout is COO) and _sparse_dense(a, b, ())


@serves("mv", _WITH_A_VECTOR, _SOURCE, gpu_only=True, through=_product)
def _mv_by_rows(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    is_served = out is None and (a.layout is CSR or a.layout is COO) and b.dim() == 1
    return is_served and _has_kernel(a, b, 1) and a.size(1) == b.size(0)


@serves("mm sparse_sparse_matmul", _PRODUCTS, _SOURCE, gpu_only=True)
def _mm(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    if a.layout in SPARSE and b.layout in SPARSE:
        return out is None and _sparse_sparse(a, b, (CSR, CSC))
    return _sparse_dense(a, b, (COO, CSR, CSC, BSC)) and (out is None or _writes(out, a, b))


@serves("mv", _WITH_A_VECTOR, _SOURCE, gpu_only=True)
def _mv(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    layout = a.layout
    if layout not in SPARSE or layout is BSC or (layout is BSR and a.dtype in HALVES):
        return False
    is_written = out is None or (layout is CSR and _writes(out, a, b))
    return is_written and b.shape == a.shape[1:] and _has_kernel(a, b, 1)


def _added_product(c: Tensor, a: Tensor, b: Tensor, *, out: None, **scalars: Any) -> Tensor:
    return _ADDMM(a, c, a, b, **scalars, out=b.new_empty(a.size(0), b.size(1)))


_ADDED = "`addmm` with one sparse factor, and `F.linear`"


@serves("addmm", _ADDED, _SOURCE, gpu_only=True, through=_added_product)
def _csr_addmm(c: Tensor, a: Tensor, b: Tensor, *, out: Tensor | None, **scalars: Any) -> bool:
    return out is None and a.layout is CSR and _addmm(c, a, b, out=None, **scalars)


@serves("addmm", _ADDED, _SOURCE, gpu_only=True)
def _addmm(c: Tensor, a: Tensor, b: Tensor, *, out: Tensor | None, **scalars: Any) -> bool:
    return _sparse_dense(a, b, (CSR, CSC, BSC)) and _adds(c, a, b, out, scalars)


@serves("addmv", "`addmv` with CSR, CSC or BSR", "cuda/SparseBlas.cpp", gpu_only=True)
def _addmv(c: Tensor, a: Tensor, b: Tensor, *, out: Tensor | None, **scalars: Any) -> bool:
    return a.layout is not COO and _mv(a, b, out=out) and _adds(c, a, b, out, scalars)


def _is_constant(*tensors: Tensor) -> bool:
    """Return False where stock would form a sparse factor's gradient, which it makes dense first.

    Its formulas fail under autocast too.
    """
    for x in tensors:
        if x.requires_grad and x.layout in SPARSE and is_tracked(x):
            return False
    return not is_autocasting()


def _recorded_product(a: Tensor, b: Tensor, reduce: None = None, *, out: None) -> Tensor:
    """Multiply by `torch.mm` if `b` needs a gradient. Its formula for `b` is the same one."""
    return torch.mm(a, b) if is_tracked(b) else _product(a, b)


_SPARSE_MM = "`torch.sparse.mm` with constant sparse factors"


@serves("sparse_mm", _SPARSE_MM, _SOURCE, gpu_only=True, through=_recorded_product)
def _sparse_mm_by_rows(a: Tensor, b: Tensor, reduce: str | None = None, *, out: None) -> bool:
    is_served = reduce is None and _mm_by_rows(a, b, out=None)
    return is_served and _is_constant(a) and _has_gradient(a, b)


@serves("sparse_mm", _SPARSE_MM, _SOURCE, gpu_only=True)
def _sparse_mm(a: Tensor, b: Tensor, reduce: str | None = None, *, out: None) -> bool:
    if reduce is not None or not _is_constant(a, b):
        return False
    if a.layout in SPARSE and b.layout in SPARSE:
        return _sparse_sparse(a, b, (CSR,))
    return _has_gradient(a, b) and _sparse_dense(a, b, (COO, CSR, CSC, BSC))


@serves("sparse_addmm", "`torch.sparse.addmm` with a constant matrix", _SOURCE, gpu_only=True)
def _sparse_addmm(c: Tensor, a: Tensor, b: Tensor, **options: Any) -> bool:
    is_served = a.layout in SPARSE and _is_constant(a) and _has_gradient(a, b)
    return is_served and _addmm(c, a, b, **options)


def _has_gradient(a: Tensor, b: Tensor) -> bool:
    """Return False if stock's formula would have to conjugate a compressed factor."""
    sparse, dense = (a, b) if a.layout in SPARSE else (b, a)
    return sparse.layout is COO or not (sparse.is_complex() and is_tracked(dense))


def _are_batches(a: Tensor, b: Tensor) -> bool:
    """Return True for a batch of sparse matrices and one of dense ones that it can multiply."""
    is_dense_batch = is_dense(b) and b.dim() == 3 and b.dtype is a.dtype and b.numel() > 0
    return is_dense_batch and a.dim() == 3 and a.shape[::2] == b.shape[:2]


@serves(
    "bmm",
    "`bmm` of real COO and two or more dense columns",
    "cuda/SparseCUDATensorMath.cu",
    gpu_only=True,
)
def _coo_bmm(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    """With one column, cuSPARSE reads and writes each batch's slices at misaligned addresses."""
    return (
        a.layout is COO
        and out is None
        and a.dtype in (torch.float32, torch.float64)
        and _are_batches(a, b)
        and 1 < b.size(2) <= _MAX_COO_COLUMNS
        and a.dense_dim() == 0
        and packed_values(a) is not None
        and fits_int32(a)
    )


@serves(
    "bmm", "`bmm` of one CSR matrix that all batches share", "cuda/SparseBlas.cpp", gpu_only=True
)
def _shared_csr_bmm(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    """Stock takes one matrix's arrays under a batched shape. It asserts on batched arrays."""
    if a.layout is not CSR or a.dtype not in BLAS_DTYPES or not _are_batches(a, b):
        return False
    values = packed_values(a)
    is_written = out is None or (is_dense(out) and out.shape == (*a.shape[:2], b.size(2)))
    return values is not None and values.dim() == 1 and is_written and not _is_played_by_cpu(a)


def _block_diagonal_product(a: Tensor, b: Tensor, *, out: None) -> Tensor:
    """Multiply batches in one call, with the sparse ones along the diagonal of one CSR matrix."""
    (batches, rows, cols), (pointers, indices, values) = a.shape, compressed_arrays(a)
    dtype = indices.dtype if max(values.numel(), batches * cols) <= INT32_MAX else torch.int64
    steps = torch.arange(batches, dtype=dtype, device=b.device)[:, None]
    ends = torch.add(pointers[:, 1:], steps, alpha=values.size(1))
    pointers = torch.nn.functional.pad(ends.flatten(), (1, 0))
    arrays = pointers, torch.add(indices, steps, alpha=cols).flatten(), values.flatten()
    matrix = new_compressed(*arrays, (batches * rows, batches * cols), CSR)
    return unmarked_view(_product(matrix, b.flatten(0, 1)), (batches, rows, b.size(2)))  # type: ignore[no-any-return]


@serves(
    "bmm",
    "`bmm` of batched CSR, as one block-diagonal matrix",
    "../../cuda/CUDASparseDescriptors.cpp",
    gpu_only=True,
    through=_block_diagonal_product,
)
def _csr_bmm(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    if out is not None or a.layout is not CSR or not _are_batches(a, b):
        return False
    if not (a.dtype in BLAS_DTYPES or (a.dtype in HALVES and has_half_products(b))):
        return False
    values = packed_values(a)
    return values is not None and values.dim() == 2 and 0 < values.numel() <= a.numel()
