"""The calls that a GPU leaves to stock: those that it gets right, until ours is measured faster.

A row says for which arguments stock is right if it runs at all. Where it refuses them, the gate
goes on to ours. The sources are PyTorch's files under aten/src/ATen/native/sparse.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import BSR, COO, CSC, CSR, HALVES, is_sparse
from .._layouts.tensors import compressed_arrays
from .._primitives.vendor import BLAS_DTYPES
from .._torch.arrays import coo_indices, coo_values, entry_count
from .._torch.state import is_autocasting, is_tracked
from .table import ROWS, Row, Test


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _is_packed(a: Tensor) -> bool:
    """Stock's kernels ignore the strides and sign bits of a sparse tensor's arrays."""
    if a.layout is COO:
        *indices, values = coo_indices(a), coo_values(a)
    else:
        *indices, values = compressed_arrays(a)
    return (
        _is_dense(values)
        and values.is_contiguous()
        and all(x.is_contiguous() and x.dtype is indices[0].dtype for x in indices)
    )


def _is_matrix(a: Tensor, *layouts: torch.layout) -> bool:
    return a.layout in layouts and a.dim() == 2 and a.dense_dim() == 0 and _is_packed(a)


def _takes(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether stock writes ``a @ b`` into `out`. It resizes none, and COO takes no vector."""
    is_plain = _is_dense(out) and out.is_contiguous() and out.dtype is b.dtype and out is not b
    has_kernel = a.layout is CSR or (a.layout is COO and b.dim() == 2)
    return is_plain and has_kernel and out.shape == (a.shape[0], *b.shape[1:])


def _product(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    if is_sparse(a) and is_sparse(b):
        is_alike = a.layout is b.layout and a.dtype in BLAS_DTYPES and out is None
        return is_alike and _is_matrix(a, COO, CSR) and _is_matrix(b, COO, CSR)
    sparse, dense = (a, b) if is_sparse(a) else (b, a)
    return (
        is_sparse(sparse)
        and _is_matrix(sparse, COO, CSR, CSC, BSR)
        and _is_dense(dense)
        and (
            sparse.dtype in BLAS_DTYPES
            or (out is None and sparse.dtype in HALVES and sparse.layout is not COO)
        )
        and entry_count(sparse) > 0  # or ``beta=0`` would keep NaN
        and (out is None or _takes(out, a, b))
    )


def _added_product(c: Tensor, a: Tensor, b: Tensor, *, out: Tensor | None, **scalars: Any) -> bool:
    is_dense = _is_dense(c) and not (is_sparse(a) and is_sparse(b))
    return is_dense and scalars.get("alpha", 1) != 0 and _product(a, b, out=out)


def _is_constant(*tensors: Tensor) -> bool:
    """Stock's gradient of a sparse factor is dense on the way, and fails under autocast."""
    return not (is_autocasting() or any(is_sparse(x) and is_tracked(x) for x in tensors))


def _sparse_mm(a: Tensor, b: Tensor, reduce: str | None = None, *, out: None) -> bool:
    return reduce is None and _is_constant(a, b) and _product(a, b, out=out)


def _sparse_addmm(c: Tensor, a: Tensor, b: Tensor, **options: Any) -> bool:
    return _is_constant(a, b) and _added_product(c, a, b, **options)


def _batch_product(a: Tensor, b: Tensor, *, out: Tensor | None) -> bool:
    is_plain = a.layout is COO and a.dense_dim() == 0 and _is_packed(a) and _is_dense(b)
    return is_plain and a.dtype in BLAS_DTYPES and out is None


def _sums_accurately(a: Tensor) -> bool:
    """Stock adds repeats into a dense tensor one by one, in their own dtype."""
    return a.layout is not COO or a.is_coalesced() or a.dtype not in HALVES


def _sum(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None) -> bool:
    if not (isinstance(a, Tensor) and is_sparse(b) and a.shape == b.shape and a.dtype is b.dtype):
        return False
    if not is_sparse(a):
        is_stored_well = _is_packed(b) if b.layout is COO else _is_matrix(b, CSR)
        is_stored_well &= b.dtype is not torch.bool or (b.layout is COO and b.is_coalesced())
        is_whole = _is_dense(a) and a.is_contiguous() and (out is None or out is a)
        return is_stored_well and is_whole and _sums_accurately(b)
    if a.layout is not COO or b.layout is not COO:
        return False
    return (
        not (a.is_coalesced() and b.is_coalesced())
        and a.dtype is not torch.bool
        and a.sparse_dim() == b.sparse_dim()
        and (out is None or out is a)
        and entry_count(a) + entry_count(b) <= math.prod(a.shape[: a.sparse_dim()])
    )


def _difference(a: Any, b: Any, **options: Any) -> bool:
    return _sum(a, b, **options) and b.layout is COO


def _csr_sum(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None) -> bool:
    is_csr = all(is_sparse(x) and _is_matrix(x, CSR) for x in (a, b))
    return is_csr and out is None and a.dtype is b.dtype and a.dtype in BLAS_DTYPES


def _scaling(a: Any, b: Any, *, out: Tensor | None) -> bool:
    if isinstance(b, list):  # the `view` of a gradient, which stock lacks
        return False
    a, b = (a, b) if is_sparse(a) else (b, a)
    if out is not None or is_sparse(b) or torch.result_type(a, b) is not a.dtype:
        return False
    return not isinstance(b, Tensor) or b.dim() == 0 or (a.layout is COO and b.shape == a.shape)


def _to_dense(a: Tensor, dtype: Any = None, masked_grad: Any = None, *, out: None) -> bool:
    if a.layout is COO:
        return dtype is None and _is_packed(a) and _sums_accurately(a)
    return dtype is None and not is_tracked(a) and _is_matrix(a, CSR, CSC)


def _sums_in_float32(a: Tensor) -> bool:
    return a.dtype in (torch.float32, torch.complex64) and not a.is_coalesced()


def _coalesce(a: Tensor, *, out: None) -> bool:
    return a.layout is COO and (a.is_coalesced() or _is_packed(a)) and not _sums_in_float32(a)


def _float32_coalesce(a: Tensor, *, out: None) -> bool:
    return a.layout is COO and _is_packed(a) and _sums_in_float32(a)


def _unary(a: Tensor, *others: Any, out: Tensor | None) -> bool:
    """Not the kernel of a derivative, which pairs two tensors' values by position."""
    is_alone = not any(isinstance(x, Tensor) for x in others)
    return is_alone and (out is None or a.layout is not COO or a.is_coalesced())


def _conversion(a: Tensor, *args: Any, **options: Any) -> bool:
    return not is_tracked(a) and _is_matrix(a, COO, CSR, CSC, BSR)


_COO_MATH, _CSR_MATH = "cuda/SparseCUDATensorMath.cu", "cuda/SparseCsrTensorMath.cu"
_BLAS = f"cuda/SparseBlasImpl.cpp, {_COO_MATH}"
_CONVERSIONS = "to_sparse to_sparse_dims to_sparse_csr to_sparse_csc to_sparse_bsr to_sparse_bsc"


def _row(operators: str, test: Test, calls: str, source: str, ours_first: str = "") -> Row:
    return Row(operators, test, calls, source, gpu_only=True, ours_first=ours_first)


ROWS += [
    _row("mm mv sparse_sparse_matmul", _product, "Products of floating-point matrices", _BLAS),
    _row("addmm addmv", _added_product, "Such a product, added to a dense tensor", _BLAS),
    _row("sparse_mm", _sparse_mm, "torch.sparse.mm with a constant matrix", _BLAS),
    _row("sparse_addmm", _sparse_addmm, "torch.sparse.addmm with a constant matrix", _BLAS),
    _row("bmm", _batch_product, "bmm of COO and dense", _COO_MATH),
    _row(
        "add", _sum, "Dense + COO or CSR, and sums of uncoalesced COO", f"{_COO_MATH}, {_CSR_MATH}"
    ),
    _row("sub", _difference, "Such differences, with COO", "SparseTensorMath.cpp"),
    _row(
        "add", _csr_sum, "CSR + CSR", _BLAS, "cuSPARSE's sum needs sorted columns without repeats"
    ),
    _row(
        "mul", _scaling, "Scaling, and COO * dense", "SparseTensorMath.cpp, SparseCsrTensorMath.cpp"
    ),
    _row("to_dense", _to_dense, "to_dense of COO, CSR and CSC", "../TensorConversions.cpp"),
    _row("coalesce coalesce_kernel", _coalesce, "coalesce of COO", "cuda/SparseCUDATensor.cu"),
    _row(
        "coalesce coalesce_kernel",
        _float32_coalesce,
        "coalesce of float32 COO",
        "cuda/SparseCUDAApplyUtils.cuh",
        "stock sums in float32, which drifts over many repeats",
    ),
    _row(
        "unary",
        _unary,
        "Unary functions that stock has",
        "SparseUnaryOps.cpp, SparseCsrTensorMath.cpp",
    ),
    _row(_CONVERSIONS, _conversion, "Conversions between layouts", "../TensorConversions.cpp"),
]
