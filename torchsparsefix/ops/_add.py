"""``a + alpha * b``: the union of two sparse operands, and dense for any other pair."""

import math

import torch
from torch import Tensor

from .._layouts.autograd import unwrap, wrap
from .._layouts.convert import convert
from .._layouts.elements import broadcast, broadcast_shapes, elements
from .._layouts.parts import COO, CSR, HALVES, Parts, from_coordinates, is_sparse
from .._primitives import calls
from .._primitives.recording import is_tracked
from ._merge import is_alike, merged
from ._operands import Number, promoted_dtype, result_format, shape_of, without_autocast
from ._to_dense import to_dense

# Uncoalesced operands are concatenated unless one has over this many times the other's entries.
_LOPSIDED = 4


def sum_dtype(a: Tensor | Number, b: Tensor | Number, alpha: Number) -> torch.dtype:
    """Also refuses an `alpha` that dense addition refuses."""
    dtype = promoted_dtype(a, b)
    kind = type(alpha)
    is_modest = kind in (int, float) and dtype.is_floating_point and abs(alpha) < 2**15
    if not (is_modest or (kind is int and alpha == 1)):
        sample = torch.zeros(1, dtype=dtype, device="cpu")
        torch.add(sample, sample, alpha=alpha)
    return dtype


def negated(a: Tensor | Number, b: Tensor | Number, alpha: Number) -> Number:
    """The `alpha` that makes an addition of a subtraction."""
    for x in (a, b, alpha):
        if x.dtype is torch.bool if isinstance(x, Tensor) else isinstance(x, bool):
            raise RuntimeError("Subtraction, the `-` operator, with a bool is not supported")
    return -alpha


def add(a: Tensor | Number, b: Tensor | Number, alpha: Number = 1) -> Tensor:
    dtype = sum_dtype(a, b, alpha)
    if is_sparse(a) and is_sparse(b):
        return wrap(_add_sparse(a, b, alpha, dtype))
    shape = broadcast_shapes(shape_of(a), shape_of(b))
    sparse, dense, scale = (a, b, 1) if is_sparse(a) else (b, a, alpha)
    if (
        is_sparse(sparse)
        and isinstance(dense, Tensor)
        and scale == alpha
        and sparse.shape == dense.shape == shape
        and not (is_tracked(sparse) or is_tracked(dense))
        and dense.device == sparse.device
    ):
        out = dense.to(dtype, copy=True, memory_format=torch.contiguous_format)
        add_into(out, sparse, alpha, dtype)
        return out
    a, b = (to_dense(x) if is_sparse(x) else x for x in (a, b))
    return torch.add(a, b, alpha=alpha)


def _add_sparse(a: Tensor, b: Tensor, alpha: Number, dtype: torch.dtype) -> Parts:
    stack = (
        a.layout is COO
        and b.layout is COO
        and not (a.is_coalesced() or b.is_coalesced())
        and _may_concatenate(a, b)
    )
    left = unwrap(a, keep_entries=stack).to(dtype)
    right = unwrap(b, keep_entries=stack).to(dtype)
    if stack:
        with without_autocast():
            coords = torch.cat([left.pattern.indices, right.pattern.indices], 1)
            values = torch.cat([left.values, _scaled(right, alpha).values])
        calls.check(None, coords, left.pattern.shape)
        return from_coordinates(coords, values, left.pattern.shape)
    if dtype in HALVES and alpha not in (1, -1):  # round once
        total = union(left.to(torch.float32), _scaled(right.to(torch.float32), alpha))
        return total.to(dtype)
    return union(left, _scaled(right, alpha))


def _may_concatenate(a: Tensor, b: Tensor) -> bool:
    if torch.bool in (a.dtype, b.dtype) or a.shape != b.shape or a.sparse_dim() != b.sparse_dim():
        return False
    fewer, more = sorted((a._nnz(), b._nnz()))
    return more <= _LOPSIDED * fewer and fewer + more <= math.prod(a.shape[: a.sparse_dim()])


def _scaled(parts: Parts, factor: Number) -> Parts:
    """`factor` must not promote the values' dtype, except that it may be an integer for bool."""
    if factor == 1:
        return parts
    is_bool = parts.values.dtype is torch.bool
    return parts.with_values(parts.values * (bool(factor) if is_bool else factor))


def union(a: Parts, b: Parts) -> Parts:
    """The canonical sum, in new arrays. The operands share a dtype."""
    if not is_alike(a, b):
        shape, target = broadcast_shapes(a.shape, b.shape), result_format(a, b)
        a, b = convert(broadcast(a, shape), target), convert(broadcast(b, shape), target)
    return merged(a, b, intersect=False)


def add_into(out: Tensor, b: Tensor, alpha: Number, dtype: torch.dtype) -> None:
    """``out += alpha * b``, formed in `dtype`, touching only what `b` stores. No gradient."""
    parts = broadcast(unwrap(b).to(dtype), out.shape)
    if out.dtype is dtype and dtype.is_floating_point and out.is_contiguous() and not out.is_neg():
        parts = parts if parts.layout in (COO, CSR) else elements(parts)
        target = out.view((*parts.pattern.shape, *parts.values.shape[1:]))
        calls.scatter_add(target, *parts.pattern, parts.values, alpha)
    elif parts.values.shape[0]:
        _, _, (_, coords, _), values, _ = elements(parts).canonical()
        # The extra dimension gives a tensor without sparse dimensions something to index.
        where = (coords.new_zeros(coords.shape[1]), *coords.clone())
        total = torch.add(out[None][where].to(dtype), values, alpha=alpha)
        out[None][where] = total.to(out.dtype)
