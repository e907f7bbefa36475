"""The union and the intersection of two sparse operands of one dtype, in any formats."""

import torch

from .._primitives import calls, rows
from .._primitives.backends import is_gpu
from .._primitives.facts import UNIQUE, VALID
from .._primitives.indexing import ranges, ravel
from .convert import convert
from .elements import broadcast, broadcast_shapes, elements, with_dims
from .parts import COO, Format, Parts, Shape, from_coordinates


def widest_index_dtype(*operands: object) -> torch.dtype:
    """Return int64 if any sparse operand's indices have it, and otherwise int32."""
    dtypes = {x.pattern.indices.dtype for x in operands if isinstance(x, Parts)}
    return torch.int64 if torch.int64 in dtypes else torch.int32


def _result_format(a: Parts, b: Parts) -> Format:
    """Return the first operand's format, with the wider index dtype."""
    if not a.shape and b.layout is COO:
        return b.format  # a 0-dimensional tensor is a scalar, and has no say
    return a.format._replace(index_dtype=widest_index_dtype(a, b))


def _is_alike(a: Parts, b: Parts) -> bool:
    """Return True if the two have the same shape and format."""
    return (
        a.layout is b.layout
        and a.shape == b.shape
        and a.pattern.shape == b.pattern.shape
        and a.pattern.indices.dtype is b.pattern.indices.dtype
        and (dims := a.values.dim()) == b.values.dim()
        and (dims == 1 or a.values.shape[1:] == b.values.shape[1:])
    )


def _merged(a: Parts, b: Parts, *, intersect: bool) -> Parts:
    merged = calls.merge(a.pattern, a.values, b.pattern, b.values, intersect=intersect)
    return a.with_entries(*merged)


def union(a: Parts, b: Parts) -> Parts:
    """Return the sum, sorted and without duplicates, in new arrays."""
    if not _is_alike(a, b):
        shape, target = broadcast_shapes(a.shape, b.shape), _result_format(a, b)
        a, b = convert(broadcast(a, shape), target), convert(broadcast(b, shape), target)
    return _merged(a, b, intersect=False)


def aligned(a: Parts, b: Parts) -> tuple[Parts, Parts] | None:
    """Return two matrices on the union of their patterns, if the CPU has a kernel for that."""
    p, q = a.pattern, b.pattern
    if not (a.is_matrix and _is_alike(a, b) and rows.serves(p) and rows.serves(q)):
        return None
    if p is q and p.facts & UNIQUE:  # as two prepared matrices may be
        return a, b
    found = rows.align(p, a.values, q, b.values)
    return found and (a.with_entries(found[0], found[1]), a.with_entries(found[0], found[2]))


def accumulated(a: Parts, b: Parts) -> Parts:
    """Add two gradients. If both list a compressed operand's entries in its order, keep that."""
    is_comparable = a.layout is not COO and _is_alike(a, b) and not is_gpu(a.values)
    if is_comparable and a.pattern.has_arrays_of(b.pattern):
        return a.with_values(a.values + b.values)
    return union(a, b)


def _emptied(a: Parts) -> Parts:
    pattern = a.validated().pattern
    return a.with_entries(pattern.like(None, pattern.indices[:, :0]), a.values[:0])


def intersection(a: Parts, b: Parts) -> Parts:
    """Return the elementwise product, sorted and without duplicates, in new arrays."""
    if _is_alike(a, b):
        if a.layout is COO and not (a.count and b.count):  # nothing to sort
            a, b = (_emptied(x) for x in (a, b))
        return _merged(a, b, intersect=True)
    shape, target = broadcast_shapes(a.shape, b.shape), _result_format(a, b)
    if a.shape == b.shape and (a.block, a.dense_dim) == (b.block, b.dense_dim):
        return _merged(convert(a, target), convert(b, target), intersect=True)
    # Element by element, since a zero that fills out a block would not annihilate a NaN.
    dense_dim = min(a.dense_dim, b.dense_dim)
    a, b = (elements(broadcast(x, with_dims(x.shape, len(shape))), dense_dim) for x in (a, b))
    product = _merged(a, b, intersect=True) if a.shape == b.shape else _join(a, b, shape)
    return convert(product, target).canonical()


def _join(a: Parts, b: Parts, shape: Shape) -> Parts:
    """Multiply the entries that agree on every dimension that neither side broadcasts."""
    a, b = a.canonical(), b.canonical()
    sizes = a.pattern.shape
    shared = [dim for dim, size in enumerate(sizes) if size == b.pattern.shape[dim]]
    a_keys, b_keys = (ravel(x.pattern.indices, sizes, shared).contiguous() for x in (a, b))
    b_keys, order = b_keys.sort(stable=True)
    first = torch.searchsorted(b_keys, a_keys)
    left, right = ranges(first, torch.searchsorted(b_keys, a_keys, right=True) - first)
    right = order[right]
    coords = torch.maximum(a.pattern.indices[:, left], b.pattern.indices[:, right])
    values = calls.gather(a.values, left) * calls.gather(b.values, right)
    return from_coordinates(coords.contiguous(), values, shape[: len(sizes)], VALID)
