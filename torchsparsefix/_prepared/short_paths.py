"""The usual products with a prepared matrix on the CPU, without the gate.

Each gives what its operator gives, or None to send the call through the gate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from .._operators.products.sparse_dense import tiled_linear
from .._primitives import calls, fused
from .._torch.state import is_autocasting, is_symbolic, is_tracked
from .matrix import Prepared, outline, parts_of

_PLAIN = (Tensor, torch.nn.Parameter)


def _is_like(x: Any, values: Tensor) -> bool:
    return type(x) in _PLAIN and x.dtype is values.dtype and x.layout is torch.strided and x.is_cpu


def _is_usual(values: Tensor, x: Any, bias: Any = None) -> bool:
    return (
        _is_like(x, values)
        and (bias is None or _is_like(bias, values))
        and fused.serves(values)
        and not (is_autocasting() or is_symbolic() or x.is_nested)
    )


def _product(*dims: int) -> Callable[..., Any]:
    """For a spelling whose dense factor may have these numbers of dimensions."""

    def product(p: Any, x: Any, reduce: Any = "sum") -> Any:
        if reduce != "sum" or type(p) is not Prepared or not _is_usual(p._entries, x):
            return None
        shape, q = x.shape, p._pattern
        if len(shape) not in dims or shape[0] != p._shape[1] or p._entries.dim() > 1:
            return None
        if len(shape) == 2:
            values = parts_of(p).values if is_tracked(p) else p._entries
            return calls.spmm(q, values, x, transpose=p._is_flipped)
        if is_tracked(x) or is_tracked(p):
            return None
        return fused.spmv(q.pointers, q.indices, q.shape, p._entries, x, p._is_flipped, q.facts)

    return product


def _linear(x: Any, p: Any, bias: Any = None) -> Any:
    is_usual = type(p) is Prepared and _is_usual(p._entries, x, bias)
    return tiled_linear(x, parts_of(p), bias) if is_usual else None


def layer(x: Any, p: Prepared, values: Any, bias: Any) -> Any:
    """``F.linear(x, p.with_values(values), bias)``, where no mode is there to see that call."""
    if type(values) not in _PLAIN or has_torch_function_unary(x) or not _is_usual(values, x, bias):
        return None
    own = p._entries
    fits = own.is_cpu and values.layout is torch.strided and values.shape == own.shape
    return tiled_linear(x, outline(p, values), bias) if fits else None


# By the name of a record.
SHORT_PATHS: dict[str, Callable[..., Any]] = {
    "matmul": _product(1, 2),
    "spmm": _product(1, 2),
    "mm": _product(2),
    "sparse_mm": _product(2),
    "mv": _product(1),
    "linear": _linear,
}
