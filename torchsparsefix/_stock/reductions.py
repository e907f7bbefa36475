"""The reductions that stock serves. The sources are under aten/src/ATen/native/sparse.

On the CPU, stock's sum of many values changes with the number of threads, and its sums of CSR rows
drift and trust the pointers. So it keeps the small totals, and the sums of whole COO entries.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import COO, CSR, is_inexact, is_sparse
from .._primitives.backends import is_gpu
from .._torch.arrays import entry_count
from .._torch.state import is_tracked
from .gpu.storage import packed_values
from .indexing import is_canonical
from .table import serves

# PyTorch reduces fewer elements than this on one thread.
SERIAL_ELEMENTS = 1 << 15


def _is_serial(a: Tensor) -> bool:
    """Return True if `a` has few enough values that stock reduces them on one thread."""
    if a.layout is CSR or a.layout is COO:
        sparse_dim = 2 if a.layout is CSR else a.sparse_dim()
        if a.dim() == sparse_dim:
            return entry_count(a) < SERIAL_ELEMENTS  # type: ignore[no-any-return]
    return math.prod(a.shape) < SERIAL_ELEMENTS


def _has_no_duplicates(a: Tensor) -> bool:
    """A GPU takes the flag at its word, as stock does."""
    return a.layout is COO and a.is_coalesced() and (is_gpu(a) or bool(is_canonical(a)))


def _is_linear(a: Tensor, dtype: torch.dtype | None) -> bool:
    """Return True if a sum may cast duplicates one by one, as stock does."""
    own = a.dtype
    if dtype is None or dtype is own:
        return is_inexact(own) or own is torch.int64 or own is torch.int32
    return own is torch.float32 and dtype is torch.float64


def _loses_dtype(a: Tensor, dim: Any, dtype: torch.dtype) -> bool:
    """Return True if stock sums narrow integers over a dense dimension, which makes them int64."""
    if is_inexact(dtype) or dtype is torch.int64 or not a.dense_dim():
        return False
    return any(x % a.dim() >= a.sparse_dim() for x in dim)


@serves("sum", "`sum()` of all elements, on the CPU of a few", "SparseTensorMath.cpp")
def _total(a: Tensor, *how: Any, dtype: Any = None, out: None) -> bool:
    if how:  # `dim` and `keepdim`, for the overload that has them
        return False
    if not is_gpu(a):
        return _is_serial(a) and (_is_linear(a, dtype) or _has_no_duplicates(a))
    return a.layout is not COO or _is_linear(a, dtype) or a.is_coalesced()


@serves("sum", "`sum(dim)` of COO, but along one dimension of a CPU matrix", "SparseTensorMath.cpp")
def _coo_sums(a: Tensor, dim: Any = None, *keepdim: bool, dtype: Any = None, out: None) -> bool:
    if a.layout is not COO or not dim or not a.dim() or (dtype and _loses_dtype(a, dim, dtype)):
        return False
    if is_gpu(a):
        return True
    if len(dim) == a.dim():
        return _is_serial(a) and _is_linear(a, dtype)
    return a.dim() > 2 or a.dense_dim() > 0


@serves("sum", "Row sums of CSR with `keepdim`", "cuda/SparseCsrTensorMath.cu", gpu_only=True)
def _row_sums(a: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> bool:
    """Stock's column sums cost columns x entries there."""
    if not (a.layout is CSR and a.dim() == 2 and dim and keepdim and a.dtype is not torch.bool):
        return False
    return is_gpu(a) and any(x % 2 for x in dim) and packed_values(a) is not None


@serves("sparse_sum", "`torch.sparse.sum` of constant COO", "SparseTensorMath.cpp")
def _sparse_sums(a: Tensor, *dim: Any, dtype: Any = None, out: None) -> bool:
    """Its formula for `dim` refuses a dense gradient. Along `dim` it keeps an integer dtype."""
    if a.layout is not COO:
        return not is_sparse(a)
    if dim and (is_tracked(a) or _loses_dtype(a, dim[0], dtype or a.dtype)):
        return False
    if is_gpu(a) or (dim and not is_inexact(a.dtype)):
        return True
    return _coo_sums(a, *dim, dtype=dtype, out=out) if dim else not is_tracked(a) and _is_serial(a)


@serves("any", "`any()` of all elements of COO without duplicates", "SparseTensorMath.cpp")
def _any(a: Tensor, *dims: Any, out: None) -> bool:
    return not dims and ((a.layout is COO and a.dtype is torch.bool) or _has_no_duplicates(a))


@serves("norm", "`norm` of all elements of COO", "SparseTensorMath.cpp", gpu_only=True)
def _norm(
    a: Tensor, p: Any, dim: Any, keepdim: bool = False, *, dtype: Any = None, out: None
) -> bool:
    is_total = len(dim) in (0, a.dim()) and not keepdim
    return is_gpu(a) and a.layout is COO and is_total and dtype is None and (p is None or p >= 0)
