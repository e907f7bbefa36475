"""The sums, scalings and unary functions that a GPU leaves to stock."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._layouts.parts import COO, CSR, HALVES, SPARSE, is_sparse
from ..._layouts.tensors import compressed_arrays
from ..._primitives.backends import lacks_cpu_library
from ..._primitives.vendor import BLAS_DTYPES, is_ascending
from ..._torch.arrays import entry_count
from ..table import serves
from .storage import fits_int32, is_dense, is_packed_matrix, packed_values, sums_repeats

_COO_SOURCE = "cuda/SparseCUDATensorMath.cu"


def adds_into_dense(a: Tensor) -> bool:
    """Return True if stock can add a COO tensor into a dense one.

    It adds repeats one by one in their own dtype, which loses most of a half-precision sum.
    """
    is_accurate = a.is_coalesced() or not (a.dtype in HALVES or a.dtype is torch.bool)
    return is_accurate and sums_repeats(a)


def _are_alike(a: Any, b: Any, alpha: Any) -> bool:
    """Return True for a tensor and a sparse one of its shape and dtype, which holds `alpha`.

    Stock's sums on the CPU miss a view's offset and leak memory, so they are never used.
    """
    if not (isinstance(a, Tensor) and is_sparse(b) and a.dtype is b.dtype and a.shape == b.shape):
        return False
    if lacks_cpu_library(b):
        return False
    kind, dtype = type(alpha), a.dtype
    if kind is int and alpha == 1:
        return True
    return kind in (int, float) and (dtype.is_floating_point or dtype.is_complex)


@serves(
    "add",
    "Dense + COO or CSR, and sums of uncoalesced COO",
    f"{_COO_SOURCE}, cuda/SparseCsrTensorMath.cu",
    gpu_only=True,
)
def _sum(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None) -> bool:
    if not ((out is None or out is a) and _are_alike(a, b, alpha)):
        return False
    if a.layout not in SPARSE:
        if not (is_dense(a) and a.is_contiguous()):
            return False
        if b.layout is COO:
            return adds_into_dense(b)
        return b.layout is CSR and b.dtype is not torch.bool and is_packed_matrix(b)
    return (
        a.layout is COO
        and b.layout is COO
        and not (a.is_coalesced() and b.is_coalesced())
        and a.dtype is not torch.bool
        and not (a.dtype is torch.float16 and a.is_cpu)
        and a.sparse_dim() == b.sparse_dim()
        and entry_count(a) + entry_count(b) <= math.prod(a.shape[: a.sparse_dim()])
        and packed_values(a) is not None
        and packed_values(b) is not None
    )


@serves("sub", "Such differences, with COO", "SparseTensorMath.cpp", gpu_only=True)
def _difference(a: Any, b: Any, **options: Any) -> bool:
    is_signed = is_sparse(b) and b.layout is COO and b.dtype.is_signed
    return is_signed and _sum(a, b, **options)


@serves("add", "CSR + CSR with sorted columns", "cuda/SparseBlasImpl.cpp", gpu_only=True)
def _csr_sum(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None) -> bool:
    """Wait for the device to learn the order, without which cuSPARSE's sum is wrong."""
    if not (out is None and _are_alike(a, b, alpha) and a.layout is CSR and b.layout is CSR):
        return False
    if a.dtype not in BLAS_DTYPES or not all(
        is_packed_matrix(x) and entry_count(x) and fits_int32(x) for x in (a, b)
    ):
        return False
    first, second = (is_ascending(*compressed_arrays(x)[:2], x.shape) for x in (a, b))
    return bool(first & second)


@serves(
    "mul",
    "Scaling of COO and CSR, and COO * dense of its shape",
    "SparseTensorMath.cpp, SparseCsrTensorMath.cpp",
    gpu_only=True,
)
def _scaling(a: Any, b: Any, *, out: Tensor | None) -> bool:
    if out is not None:
        return False
    if not is_sparse(a):
        a, b = b, a
    if a.layout is not COO and a.layout is not CSR:
        return False
    if not isinstance(b, Tensor):
        is_kept = type(b) is not complex and a.dtype.is_floating_point
        return is_kept or torch.result_type(a, b) is a.dtype
    if not is_dense(b) or torch.result_type(a, b) is not a.dtype or not a.dim():
        return False
    if b.dim() == 0:
        return True
    return a.layout is COO and b.shape == a.shape and packed_values(a) is not None


@serves(
    "unary",
    "Unary functions that stock has",
    "SparseUnaryOps.cpp, SparseCsrTensorMath.cpp",
    gpu_only=True,
)
def _unary(a: Tensor, *, out: Tensor | None) -> bool:
    if a.layout not in SPARSE:
        return False
    if out is None:
        return a.layout is not COO or a.is_coalesced() or sums_repeats(a)
    return out is a and (a.layout is not COO or a.is_coalesced()) and packed_values(a) is not None
