"""Lists any layout as coordinates, and makes the changes of shape that are simple in that form."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.facts import VALID
from .._primitives.indexing import ravel, unravel
from .._primitives.pattern import COALESCED, Pattern
from .._torch.arrays import expand_pointers
from .parts import BLOCKED, BY_COLUMNS, COO, CSR, TRANSPOSED, Parts, Shape, from_coordinates


def elements(parts: Parts, dense_dim: int | None = None) -> Parts:
    """Check the indices, and list every stored element as COO, duplicates too, in the same order.

    A smaller `dense_dim` lists the elements of dense dimensions as well. A larger one groups
    entries, fills with zeros and sorts.
    """
    parts = parts.validated()
    if parts.pattern.pointers is not None:
        parts = _decompress(parts, parts.pattern.pointers)
    if dense_dim is None or dense_dim == parts.dense_dim:
        return parts
    change = dense_dim - parts.dense_dim
    return fold(parts, change) if change > 0 else _unfold(parts, -change)


def _decompress(parts: Parts, pointers: Tensor) -> Parts:
    indices, batch_dim = parts.pattern.indices, len(parts.batch)
    sparse_shape = tuple(parts.shape[: batch_dim + 2])
    block = parts.block or (1, 1)
    side = parts.layout in BY_COLUMNS
    arrays = pointers.contiguous(), indices.contiguous()
    coords = expand_pointers(*arrays, transpose=side)
    if batch_dim:
        sizes = (*parts.batch, sparse_shape[batch_dim + side] // block[side])
        lines = unravel(coords[int(side)], sizes)
        coords[int(side)] = lines[-1]
        coords = torch.cat([lines[:-1], coords])
    values = parts.values
    if parts.block:
        coords = coords[:, :, None, None].repeat(1, 1, *block)
        steps = torch.arange(max(block), device=coords.device)
        coords[-2].mul_(block[0]).add_(steps[: block[0], None])
        coords[-1].mul_(block[1]).add_(steps[: block[1]])
        coords, values = coords.flatten(1), values.flatten(0, 2)
    facts = parts.order_facts if parts.layout is CSR else VALID
    return Parts(COO, parts.shape, Pattern(None, coords, sparse_shape, facts, True), values)


def _unfold(parts: Parts, dims: int) -> Parts:
    coords, sparse_shape = parts.pattern.indices, parts.pattern.shape
    count, sizes = coords.shape[1], parts.values.shape[1 : 1 + dims]
    width = math.prod(sizes) if count else 0
    inner = unravel(torch.arange(width, device=coords.device), sizes)
    both = [coords[:, :, None].expand(-1, -1, width), inner[:, None].expand(-1, count, -1)]
    values = parts.values.flatten(0, dims)
    return from_coordinates(
        torch.cat(both).flatten(1), values, (*sparse_shape, *sizes), parts.order_facts
    )


def fold(parts: Parts, dims: int) -> Parts:
    """Make the last `dims` sparse dimensions of valid COO parts dense. The result is canonical."""
    coords, sparse_shape = parts.pattern.indices, parts.pattern.shape
    outer = Pattern(None, coords[:-dims], sparse_shape[:-dims], VALID)
    groups = calls.sort(outer)[0]
    inner = torch.cat([calls.locate(groups, query=outer)[None], coords[-dims:]])
    within = Pattern(None, inner, (groups.count, *sparse_shape[-dims:]), VALID)
    return from_coordinates(
        groups.indices, calls.to_dense(within, parts.values), outer.shape, COALESCED
    )


def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    if len(a) == len(b) and a == b:  # lengths first, so that a symbolic size gets no guard
        return tuple(a)
    dims = max(len(a), len(b))
    pairs = list(zip(with_dims(a, dims), with_dims(b, dims), strict=True))
    for dim, (left, right) in enumerate(pairs):
        if left != right and 1 not in (left, right):
            raise RuntimeError(
                f"shapes {tuple(a)} and {tuple(b)} do not broadcast: "
                f"size {left} must match size {right} at dimension {dim}"
            )
    return tuple(right if left == 1 else left for left, right in pairs)


def with_dims(shape: Shape, dims: int) -> tuple[int, ...]:
    return (1,) * (dims - len(shape)) + tuple(shape)


def broadcast(parts: Parts, shape: Shape) -> Parts:
    """Repeat the entries to fill `shape`, in COO parts. Parts of that shape come back unchanged."""
    if parts.shape == shape:
        return parts
    parts = elements(parts)
    sparse_dim = len(shape) - parts.dense_dim
    coords, count = parts.pattern.indices, parts.values.shape[0]
    coords = torch.cat([coords.new_zeros(sparse_dim - coords.shape[0], count), coords])
    before = with_dims(parts.pattern.shape, sparse_dim)
    growth = [new if new != old else 1 for old, new in zip(before, shape, strict=False)]
    copies = math.prod(growth) if count else 0
    shifts = unravel(torch.arange(copies, device=coords.device), growth)
    coords = (coords[:, None, :] + shifts[:, :, None]).flatten(1)
    values = parts.values.expand(copies, count, *shape[sparse_dim:]).flatten(0, 1)
    facts = parts.order_facts if copies <= 1 else VALID
    return from_coordinates(coords, values, tuple(shape[:sparse_dim]), facts)


def regroup(parts: Parts, groups: Sequence[Sequence[int]]) -> Parts:
    """Merge each group of dimensions into one, in row-major order, and return COO parts.

    An empty group is a new dimension of size 1. A dimension in no group must have size 1.
    """
    parts = elements(parts, 0)
    coords = parts.pattern.indices
    shape = [math.prod(parts.shape[dim] for dim in group) for group in groups]
    merged = coords.new_empty(len(groups), coords.shape[1])
    for row, group in zip(merged, groups, strict=True):
        row.copy_(ravel(coords, parts.shape, group))
    kept = [dim for group in groups for dim in group]
    facts = parts.order_facts if kept == sorted(kept) else VALID
    return from_coordinates(merged, parts.values, tuple(shape), facts)


def transposed(parts: Parts) -> Parts:
    """Swap the last two dimensions. A compressed layout keeps its arrays."""
    *batch, rows, cols = parts.shape
    if parts.layout is COO and len(parts.pattern.shape) == len(parts.shape) == 2:
        flipped = parts.pattern.indices.flip(0)
        return from_coordinates(flipped, parts.values, (cols, rows), parts.pattern.facts & VALID)
    if parts.layout is COO or parts.dense_dim:
        dims = len(batch)
        return regroup(parts, [[dim] for dim in (*range(dims), dims + 1, dims)])
    values = parts.values.mT if parts.layout in BLOCKED else parts.values
    layout = TRANSPOSED[parts.layout]
    return Parts(layout, (*batch, cols, rows), parts.pattern, values)
