"""The overrides' short paths: ATen's arguments, handed to a native call if they are the usual ones.

Each returns the result, or None to send the call through the gate.
"""

from typing import Any

import torch
from torch import Tensor

from .._primitives import fast_paths

Result = Tensor | None


def _is_modest(number: Any) -> bool:
    """Whether every floating-point dtype takes it as a coefficient."""
    return type(number) in (float, int) and -(2**15) < number < 2**15


def add(a: Any, b: Any, alpha: Any = None) -> Result:
    if alpha is not None or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return None
    return fast_paths.add(a, b)


def add_(a: Tensor, b: Any, alpha: Any = 1) -> Result:
    is_usual = a.layout is torch.strided and isinstance(b, Tensor) and _is_modest(alpha)
    return a if is_usual and fast_paths.add_(a, b, alpha) else None


def sub_(a: Tensor, b: Any, alpha: Any = 1) -> Result:
    return add_(a, b, -alpha) if _is_modest(alpha) else None


def mul(a: Any, b: Any) -> Result:
    if not isinstance(a, Tensor):
        return None
    if type(b) is float or _is_modest(b):
        return fast_paths.scale(a, b)
    return fast_paths.mul(a, b) if isinstance(b, Tensor) else None


def mm_out(a: Tensor, b: Tensor, out: Tensor) -> Result:
    return out if fast_paths.mm_out(out, a, b) else None


def addmm(c: Tensor, a: Tensor, b: Tensor, **scalars: Any) -> Result:
    return None if scalars else fast_paths.addmm(c, a, b)


def addmm_(c: Tensor, a: Tensor, b: Tensor, **scalars: Any) -> Result:
    return c if not scalars and fast_paths.addmm_(c, a, b) else None


def reduced_mm(a: Tensor, b: Tensor, reduce: str) -> Result:
    if reduce == "sum":
        return fast_paths.mm(a, b)
    return fast_paths.mean(a, b) if reduce == "mean" else None


def to_dense(a: Tensor, dtype: Any = None, masked_grad: Any = None) -> Result:
    return fast_paths.to_dense(a) if dtype is None else None


def to_sparse(a: Tensor, layout: Any = None, **others: Any) -> Result:
    if others or a.layout is torch.strided:
        return None
    if layout is torch.sparse_csr:
        return fast_paths.to_csr(a)
    return fast_paths.to_coo(a) if layout in (None, torch.sparse_coo) else None


def to_sparse_csr(a: Tensor, dense_dim: int | None = None) -> Result:
    return to_sparse(a, torch.sparse_csr) if dense_dim is None else None


def sum_along(a: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Result:
    is_usual = dim and len(dim) == 1 and not keepdim and dtype is None
    return fast_paths.sum_along(a, dim[0]) if is_usual else None


def index(a: Tensor, indices: Any) -> Result:
    is_usual = indices and indices[-1] is not None and all(x is None for x in indices[:-1])
    return fast_paths.take(a, len(indices) - 1, indices[-1]) if is_usual else None
