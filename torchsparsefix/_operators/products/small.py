"""The fast paths of the plain spellings: a native product, and dense calls on a small result.

Each takes ATen's arguments, and returns None to send the call through the gate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._primitives import fast_paths

Result = Tensor | None

# Up to this many elements, a second pass over the result costs less than the gate.
_SMALL_RESULT = 1 << 16
_FLOATS = (torch.float32, torch.float64)


def reduced_mm(a: Tensor, b: Tensor, reduce: str = "sum") -> Result:
    """Run ``torch.sparse.mm`` with any reduction."""
    if reduce == "sum":
        return fast_paths.mm(a, b)  # type: ignore[no-any-return]
    if reduce in ("amax", "amin"):
        return fast_paths.extreme(a, b, reduce == "amin")  # type: ignore[no-any-return]
    return fast_paths.mean(a, b) if reduce == "mean" else None


def _is_small(a: Tensor, b: Tensor) -> bool:
    return a.dim() == 2 and a.shape[0] * (b.shape[1] if b.dim() > 1 else 1) <= _SMALL_RESULT


def _is_alike(x: Tensor, b: Tensor) -> bool:
    return x.layout is torch.strided and x.dtype is b.dtype and x.is_cpu


def added(multiply: Callable[..., Result]) -> Callable[..., Result]:
    """Make the fast path of ``beta * c + alpha * multiply(a, b)``."""

    def fast_path(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Result:
        are_real = type(beta) in (int, float) and type(alpha) in (int, float)
        if not (are_real and b.dtype in _FLOATS and _is_alike(c, b) and _is_small(a, b)):
            return None
        if (out := multiply(a, b)) is None:
            return None
        if out.layout is not torch.strided and (out := fast_paths.to_dense(out)) is None:
            return None
        if alpha != 1:
            out.mul_(alpha) if alpha else out.zero_()  # which annihilates NaN
        if beta:
            return out.add_(c, alpha=beta)
        c.expand(out.shape)  # only its shape counts, since ``beta=0`` ignores NaN
        return out

    return fast_path


def written(compute: Callable[..., Result]) -> Callable[..., Result]:
    """Make a fast path that copies what `compute` gives into `out`, or into its first operand."""

    def fast_path(*args: Tensor, out: Tensor | None = None, **scalars: Any) -> Result:
        out = args[0] if out is None else out
        if not (_is_alike(out, args[-1]) and _is_small(*args[-2:])):
            return None
        result = compute(*args, **scalars)
        fits = result is not None and result.layout is out.layout and result.shape == out.shape
        return out.copy_(result) if fits else None  # type: ignore[arg-type]

    return fast_path
