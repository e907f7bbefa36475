"""``a * b``, stored only where every sparse operand stores something."""

import torch
from torch import Tensor

from .._layouts.autograd import unwrap, wrap
from .._layouts.convert import convert
from .._layouts.elements import broadcast, broadcast_shapes, elements, with_dims
from .._layouts.parts import COO, HALVES, Parts, from_coordinates, is_sparse
from .._layouts.sampling import sample_dense
from .._primitives import calls
from .._primitives.indexing import ranges, ravel
from ._merge import is_alike, merged
from ._operands import Number, promoted_dtype, result_format, shape_of


def mul(a: Tensor | Number, b: Tensor | Number) -> Tensor:
    dtype = promoted_dtype(a, b)
    if not is_sparse(a):
        a, b = b, a
        if not is_sparse(a):
            return torch.mul(b, a)
    elif is_sparse(b):
        left, right = unwrap(a), unwrap(b)
        if dtype in HALVES and not (a.shape and b.shape):  # a scalar keeps its precision
            left, right = ((x.to(dtype) if x.shape else x).to(torch.float32) for x in (left, right))
            return wrap(_intersection(left, right).to(dtype))
        return wrap(_intersection(left.to(dtype), right.to(dtype)))
    return wrap(_scale(a, b, dtype))


def _scale(a: Tensor, factor: Tensor | Number, dtype: torch.dtype) -> Parts:
    factor_shape = shape_of(factor)
    shape = broadcast_shapes(a.shape, factor_shape) if factor_shape else a.shape
    enlarged = shape != a.shape
    keeps_order = a.layout is COO and not enlarged
    parts = unwrap(a, keep_entries=keeps_order).to(dtype)
    if enlarged:
        parts = convert(broadcast(parts, shape), parts.format)
    parts = parts.validated() if keeps_order else parts.canonical()
    if isinstance(factor, Tensor) and factor_shape:
        factor = sample_dense(factor, parts).to(dtype)
    values = parts.values * factor
    if values.dtype is not dtype or not values.is_contiguous():
        values = values.to(dtype).contiguous()
    is_canonical = parts.is_canonical and (not keeps_order or a.is_coalesced())
    return Parts(parts.layout, shape, parts.pattern.copy(), values, is_canonical)


def _intersection(a: Parts, b: Parts) -> Parts:
    if is_alike(a, b):
        return merged(a, b, intersect=True)
    shape, target = broadcast_shapes(a.shape, b.shape), result_format(a, b)
    if a.shape == b.shape and (a.block, a.dense_dim) == (b.block, b.dense_dim):
        return merged(convert(a, target), convert(b, target), intersect=True)
    # Element by element, since a zero that fills out a block would not annihilate a NaN.
    dense_dim = min(a.dense_dim, b.dense_dim)
    a, b = (elements(broadcast(x, with_dims(x.shape, len(shape))), dense_dim) for x in (a, b))
    product = merged(a, b, intersect=True) if a.shape == b.shape else _join(a, b, shape)
    return convert(product, target).canonical()


def _join(a: Parts, b: Parts, shape: tuple[int, ...]) -> Parts:
    """Pairs the entries that agree on every dimension that neither side broadcasts."""
    a, b = a.canonical(), b.canonical()
    sizes = a.pattern.shape
    shared = [dim for dim, size in enumerate(sizes) if size == b.pattern.shape[dim]]
    a_keys, b_keys = (
        ravel(x.pattern.indices[shared], [sizes[dim] for dim in shared]).contiguous()
        for x in (a, b)
    )
    b_keys, order = b_keys.sort(stable=True)
    first = torch.searchsorted(b_keys, a_keys)
    left, right = ranges(first, torch.searchsorted(b_keys, a_keys, right=True) - first)
    right = order[right]
    coords = torch.maximum(a.pattern.indices[:, left], b.pattern.indices[:, right])
    values = calls.gather(a.values, left) * calls.gather(b.values, right)
    return from_coordinates(coords.contiguous(), values, shape[: len(sizes)])
