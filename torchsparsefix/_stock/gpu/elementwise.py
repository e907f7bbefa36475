"""The sums, scalings and unary functions that a GPU leaves to stock."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._layouts.parts import COO, CSR, HALVES, SPARSE, is_sparse
from ..._layouts.tensors import compressed_arrays
from ..._primitives.backends import lacks_cpu_library
from ..._primitives.vendor import BLAS_DTYPES, is_ascending
from ..._torch.arrays import coo_indices, coo_values, entry_count, new_compressed, new_coo
from ..table import serves
from .kernels import stock_kernel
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


_ADD = stock_kernel("add.out")


def coo_sum(a: Tensor, b: Tensor, *, alpha: Any = 1, out: Tensor | None) -> Tensor:
    """Add a COO tensor to a dense or COO one, as stock's `add` and `add_` do."""
    return _ADD(b, a, b, alpha=alpha, out=a.new_empty(0) if out is None else out)


@serves(
    "add", "Dense + COO, and sums of uncoalesced COO", _COO_SOURCE, gpu_only=True, through=coo_sum
)
def _sum(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None) -> bool:
    if not ((out is None or out is a) and _are_alike(a, b, alpha) and b.layout is COO):
        return False
    if a.layout is not COO:
        return is_dense(a) and a.is_contiguous() and adds_into_dense(b)
    return (
        not (a.is_coalesced() and b.is_coalesced())
        and a.dtype is not torch.bool
        and not (a.dtype is torch.float16 and a.is_cpu)
        and a.sparse_dim() == b.sparse_dim()
        and entry_count(a) + entry_count(b) <= math.prod(a.shape[: a.sparse_dim()])
        and packed_values(a) is not None
        and packed_values(b) is not None
    )


def _coo_difference(a: Tensor, b: Tensor, *, alpha: Any = 1, out: Tensor | None) -> Tensor:
    return coo_sum(a, b, alpha=-alpha, out=out)


@serves("sub", "Such differences", "SparseTensorMath.cpp", gpu_only=True, through=_coo_difference)
def _difference(a: Any, b: Any, **options: Any) -> bool:
    return _sum(a, b, **options) and b.dtype.is_signed


@serves("add", "Dense + CSR", "cuda/SparseCsrTensorMath.cu", gpu_only=True)
def _dense_and_csr(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None) -> bool:
    if not ((out is None or out is a) and _are_alike(a, b, alpha) and b.layout is CSR):
        return False
    return is_dense(a) and a.is_contiguous() and b.dtype is not torch.bool and is_packed_matrix(b)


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


def _scaled(a: Tensor, number: complex, *, out: None) -> Tensor:
    """Scale by the calls that stock makes. Its kernel would need the number put into a tensor."""
    if a.layout is COO:
        return new_coo(coo_indices(a).clone(), coo_values(a) * number, a.shape, a.is_coalesced())
    pointers, indices, values = compressed_arrays(a)
    return new_compressed(pointers.clone(), indices.clone(), values * number, a.shape, CSR)


_SCALING = "Scaling of COO and CSR, and COO * dense of its shape"
_SCALING_SOURCE = "SparseTensorMath.cpp, SparseCsrTensorMath.cpp"


@serves("mul", _SCALING, _SCALING_SOURCE, gpu_only=True, through=_scaled)
def _by_a_number(a: Any, b: Any, *, out: Tensor | None) -> bool:
    if out is not None or isinstance(b, Tensor) or (a.layout is not COO and a.layout is not CSR):
        return False
    is_kept = type(b) is not complex and a.dtype.is_floating_point
    return is_kept or torch.result_type(a, b) is a.dtype


@serves("mul", _SCALING, _SCALING_SOURCE, gpu_only=True)
def _scaling(a: Any, b: Any, *, out: Tensor | None) -> bool:
    if not isinstance(a, Tensor):
        return _by_a_number(b, a, out=out)
    if out is not None or not isinstance(b, Tensor):
        return False
    if not is_sparse(a):
        a, b = b, a
    if a.layout is not COO and a.layout is not CSR:
        return False
    if not is_dense(b) or torch.result_type(a, b) is not a.dtype or not a.dim():
        return False
    if b.dim() == 0:
        return True
    if lacks_cpu_library(a):  # stock's gradient for `b` is sparse, which few formulas take
        return False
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
