"""``a + alpha * b``: the union of two sparse operands, and dense for any other pair."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.destinations import Destination
from ..._dispatch.promotion import Array, Number, Operand, promoted, shape_of
from ..._dispatch.record import Function, operator
from ..._layouts.convert import convert
from ..._layouts.dense import densify, require_room_for_gradient
from ..._layouts.elements import broadcast, broadcast_shapes, elements
from ..._layouts.merge import accumulated, union, widest_index_dtype
from ..._layouts.parts import COO, CSR, HALVES, Parts
from ..._primitives import calls, fast_paths
from ..._primitives.backends import is_gpu
from ..._primitives.facts import FLAGGED, VALID
from ..._primitives.pattern import Pattern, packed_copy
from ..._stock import formulas
from ..._torch.state import is_tracked

# On the CPU, uncoalesced operands are concatenated unless one has over this many times the
# other's entries.
_LOPSIDED = 4


def _is_modest(alpha: Any) -> bool:
    """Return True for a coefficient that every floating-point dtype holds."""
    return type(alpha) in (float, int) and -(2**15) < alpha < 2**15


def _require_alpha(alpha: Number, dtype: torch.dtype) -> None:
    """Refuse an `alpha` that dense addition refuses."""
    if not ((type(alpha) is int and alpha == 1) or (dtype.is_floating_point and _is_modest(alpha))):
        sample = torch.zeros(1, dtype=dtype, device="cpu")
        torch.add(sample, sample, alpha=alpha)


def _negated(a: Operand, b: Operand, alpha: Number) -> Number:
    """Return the `alpha` that makes an addition of a subtraction."""
    for x in (a, b):
        if x.dtype is torch.bool if isinstance(x, Array) else isinstance(x, bool):
            raise RuntimeError("Subtraction, the `-` operator, with a bool is not supported")
    return alpha if isinstance(alpha, bool) else -alpha  # addition refuses a Boolean one


def _scaled(parts: Parts, factor: Number) -> Parts:
    """Scale by a factor that does not promote the dtype, or by an integer if that is bool."""
    if factor == 1:
        return parts
    return parts.with_values(parts.values * (bool(factor) if parts.dtype is torch.bool else factor))


def _scatter(out: Tensor, b: Parts, alpha: Number, dtype: torch.dtype) -> None:
    """Do ``out += alpha * b`` in `dtype`, outside autograd, touching only what `b` stores."""
    parts = broadcast(b.to(dtype), tuple(out.shape))
    if out.dtype is dtype and out.is_contiguous() and not (out.is_neg() or out.is_conj()):
        if not dtype.is_floating_point:
            parts, alpha = _scaled(parts, alpha), 1
        parts = parts if parts.layout in (COO, CSR) else elements(parts)
        if parts.layout is CSR and parts.batch:
            out = out.view((*parts.pattern.shape, *parts.values.shape[1:]))
        calls.scatter_add(out, parts.pattern, parts.values, alpha=alpha)
    elif parts.validated().count:
        parts = elements(parts).canonical()
        # The extra dimension gives a tensor without sparse dimensions something to index.
        coords = parts.pattern.indices
        where = (coords.new_zeros(parts.count), *coords.clone())
        total = torch.add(out[None][where].to(dtype), parts.values, alpha=alpha)
        out[None][where] = total.to(out.dtype)


def _add_into(
    out: Destination, a: Operand, b: Operand, *, alpha: Number = 1, dtype: torch.dtype
) -> bool:
    """Add a sparse tensor into a dense one, or an empty one into a sparse one, in place."""
    if not isinstance(b, Parts):
        return False
    if isinstance(a, Parts):
        is_idle = not b.count and out.is_(a) and dtype is a.dtype and _is_spare(b.validated(), a)
        if is_idle:
            _require_alpha(alpha, dtype)
            out.release_indices(a)
        return is_idle
    if not out.is_same_view(a):
        return False
    _require_alpha(alpha, dtype)
    out.require_fit((out.tensor,), broadcast_shapes(out.tensor.shape, b.shape), dtype)
    _scatter(out.tensor, b, alpha, dtype)
    return True


def _may_concatenate(a: Parts, b: Parts) -> bool:
    """Return True if the sum of two COO tensors may just list the entries of both.

    A GPU would have to wait for a canonical sum, so it concatenates whenever it may.
    """
    p, q = a.pattern, b.pattern
    if p.facts & q.facts & FLAGGED or (a.shape, p.shape) != (b.shape, q.shape):
        return False
    if torch.bool in (a.values.dtype, b.values.dtype):
        return False
    fewer, more = sorted((a.values.size(0), b.values.size(0)))
    fits = fewer + more <= math.prod(p.shape)
    if is_gpu(a.values):
        return fits or (a.values.is_cuda and torch.cuda.is_current_stream_capturing())
    return fits and more <= _LOPSIDED * fewer and not (p.facts | q.facts) & FLAGGED


def _concatenated(a: Parts, b: Parts) -> Parts:
    coords = torch.cat([a.pattern.indices, b.pattern.indices], 1)
    pattern = Pattern(
        None, coords, a.pattern.shape, a.pattern.facts & b.pattern.facts & VALID, True
    )
    return a.with_entries(pattern, torch.cat([a.values, b.values]))


def _is_spare(empty: Parts, other: Parts) -> bool:
    """Return True if `empty` adds nothing to `other`, not even a format or a gradient."""
    return (
        empty.count == 0
        and (empty.layout, empty.shape) == (other.layout, other.shape)
        and (empty.layout is COO or empty.format[:3] == other.format[:3])
        and not is_tracked(empty.values)
    )


def _add_sparse(
    a: Parts, b: Parts, alpha: Number, dtype: torch.dtype, keeps_entries: bool
) -> Parts:
    """Add two sparse operands. With `keeps_entries`, an empty one leaves the other's order."""
    has_empty = not (a.values.size(0) and b.values.size(0))
    for empty, other, factor in ((b, a, 1), (a, b, alpha)) if has_empty else ():
        if _is_spare(empty.validated(), other):
            kept = convert(
                other.to(dtype), other.format._replace(index_dtype=widest_index_dtype(a, b))
            )
            kept = kept if keeps_entries else kept.canonical()
            return (
                kept.with_values(packed_copy(kept.values)) if factor == 1 else _scaled(kept, factor)
            )
    is_concatenated = a.layout is COO is b.layout and _may_concatenate(a, b)
    if a.values.dtype is not b.values.dtype or a.values.dtype is not dtype:
        a, b = a.to(dtype), b.to(dtype)
    if is_concatenated:
        return _concatenated(a, _scaled(b, alpha))
    if dtype in HALVES and alpha not in (1, -1):  # round once
        return union(a.to(torch.float32), _scaled(b.to(torch.float32), alpha)).to(dtype)
    return union(a, _scaled(b, alpha))


def _sum(
    input: Operand, other: Operand, *, alpha: Number = 1, dtype: torch.dtype, keeps_entries: bool
) -> Array:
    """Add any two operands. The sum is dense unless both are sparse."""
    _require_alpha(alpha, dtype)
    if isinstance(input, Parts) and isinstance(other, Parts):
        return _add_sparse(input, other, alpha, dtype, keeps_entries)
    shape = broadcast_shapes(shape_of(input), shape_of(other))
    sparse, dense, scale = (input, other, 1) if isinstance(input, Parts) else (other, input, alpha)
    if (
        isinstance(sparse, Parts)
        and isinstance(dense, Tensor)
        and scale == alpha
        and sparse.shape == dense.shape == shape
        and not (is_tracked(sparse.values) or is_tracked(dense))
        and dense.device == sparse.device
    ):
        out = dense.to(dtype, copy=True, memory_format=torch.contiguous_format)
        _scatter(out, sparse, alpha, dtype)
        return out
    a, b = (densify(x) if isinstance(x, Parts) else x for x in (input, other))
    return torch.add(a, b, alpha=alpha)


def _sum_of_gradients(
    input: Operand, other: Operand, *, alpha: Number = 1, dtype: torch.dtype
) -> Array:
    """Add as `add` does, but keep the entry order that two compressed gradients share.

    That is their operand's order, and programs pair its values with its gradient's. A formula's
    ``1 + a`` and the sum with a broadcast gradient are dense, and may be too large to form.
    """
    a, b = input, other
    if not (isinstance(a, Parts) and isinstance(b, Parts)):
        sparse: Any = a if isinstance(a, Parts) else b
        require_room_for_gradient(broadcast_shapes(shape_of(a), shape_of(b)), dtype, sparse.device)
    elif a.dtype is b.dtype and alpha == 1 and a.layout is not COO and a.count and b.count:
        return accumulated(a, b)
    return add(a, b, alpha=alpha, dtype=dtype)


def _fast_paths(name: str, sign: int) -> dict[str, Function]:
    """Return the fast paths of ``a + sign * alpha * b``, and of its in-place form."""

    def new(a: Any, b: Any, alpha: Any = None) -> Any:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return None
        if alpha is None and sign == 1:
            return fast_paths.add(a, b, 1)
        alpha = 1 if alpha is None else alpha
        is_usual = a.layout is torch.strided and _is_modest(alpha)
        return fast_paths.add(a, b, sign * alpha) if is_usual else None

    def in_place(a: Tensor, b: Any, alpha: Any = 1) -> Tensor | None:
        is_usual = a.layout is torch.strided and isinstance(b, Tensor) and _is_modest(alpha)
        return a if is_usual and fast_paths.add_(a, b, sign * alpha) else None

    return {f"{name}.Tensor": new, f"{name}_.Tensor": in_place}


@operator(
    "add",
    aten=["add.Tensor"],
    in_place=["add_.Tensor"],
    out=["add.out"],
    fast=_fast_paths("add", 1),
    mode=["add", "__add__", "__radd__"],
    schemas=[
        "add(Tensor a, Tensor b, *, Scalar alpha=1)",
        "add.Scalar(Tensor a, Scalar b, *, Scalar alpha=1)",
    ],
    direct=functools.partial(_sum, keeps_entries=False),
    promotion=promoted,
    into=_add_into,
    in_formulas={formulas.ANY: _sum_of_gradients},
    title="`add`, `+`",
)
def add(input: Operand, other: Operand, *, alpha: Number = 1, dtype: torch.dtype) -> Array:
    return _sum(input, other, alpha=alpha, dtype=dtype, keeps_entries=True)


def _sub_into(out: Destination, a: Operand, b: Operand, *, alpha: Number = 1, **dtype: Any) -> bool:
    return _add_into(out, a, b, alpha=_negated(a, b, alpha), **dtype)


@operator(
    "sub",
    aten=["sub.Tensor"],
    in_place=["sub_.Tensor"],
    out=["sub.out"],
    fast=_fast_paths("sub", -1),
    mode=["sub", "subtract", "__sub__"],
    promotion=promoted,
    into=_sub_into,
    title="`sub`, `-`",
)
def sub(input: Operand, other: Operand, *, alpha: Number = 1, dtype: torch.dtype) -> Array:
    return add(input, other, alpha=_negated(input, other, alpha), dtype=dtype)


@operator(
    "rsub",
    aten=["rsub.Tensor"],
    mode=["rsub", "__rsub__"],
    promotion=promoted,
    title="`rsub`",
)
def rsub(input: Operand, other: Operand, *, alpha: Number = 1, dtype: torch.dtype) -> Array:
    return sub(other, input, alpha=alpha, dtype=dtype)
